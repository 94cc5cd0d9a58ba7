"""Finds the contacts of all bodies: the broad phase, and then the narrow phase on what that leaves."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import UP, dot, length, rotated, unit
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.physics import narrow_phase
from rigidformer_jax.physics.broad_phase import Boxes, find_pairs
from rigidformer_jax.physics.convex import Convex, Vector
from rigidformer_jax.physics.impulses import IMPACT, Contacts
from rigidformer_jax.physics.loops import map_first
from rigidformer_jax.physics.system import Budget, Motion, Setting

# Of a body's size. Substeps are so short that an impact brings about no contact that was further away.
MARGIN = 0.12


def find_contacts(
    setting: Setting, motion: Motion, ahead: Float[Array, " O"], is_present: Bool[Array, " O"], budget: Budget
) -> tuple[Contacts, Bool[Array, " O"]]:
    """Those that may close in the time `ahead`, and the bodies for which one found no room."""
    bodies, parts, floor = setting.bodies, setting.parts, len(ahead)
    rotations, body, rounded = rotation_matrix(motion.quaternions), jnp.maximum(parts.body, 0), motion.remainder[:, :3]
    gravity = length(setting.gravity)
    offsets = rotated(parts.centre, rotations[body])
    turn = (bodies.reach * length(motion.angular_velocities) * ahead)[body]
    room = parts.scale * setting.hulls.ball[parts.hull] + turn + MARGIN * bodies.size[body]
    half_extents = rotated(parts.half_extents, abs(rotations[body])) + room[:, None]
    scene = jnp.where((parts.body >= 0) & is_present[body], bodies.scene[body], -1)
    travel, group = (motion.velocities * ahead[:, None])[body], jnp.where(bodies.free[body], body, -1)
    boxes = jax.lax.stop_gradient(Boxes(motion.centres[body] + offsets, half_extents, travel, scene, group))

    def posed(part: Array, centre: Vector, size: Array) -> _Moving:
        own = body[part]
        convex = Convex(
            setting.hulls, parts.hull[part], rotations[own], (centre + offsets[part]) / size, parts.scale[part] / size
        )
        return _Moving(
            convex,
            centre / size,
            *jax.lax.stop_gradient((motion.velocities[own] / size, motion.angular_velocities[own])),
        )

    def on_floor(part: Array) -> Contacts:
        own, size = body[part], bodies.size[body[part]]
        moving = posed(part, (motion.centres[own] + rounded[own]) * UP, size)
        lowest = jax.lax.stop_gradient(narrow_phase.lowest(moving.convex))
        delay = _delay(narrow_phase.attached(moving.convex, lowest)[2], moving.velocity_at(lowest)[2], gravity / size)
        still, later = _Moving(moving.convex, *jnp.zeros((3, 3))), _later(moving, delay)
        return _contacts(jnp.stack([floor, own]), narrow_phase.on_floor(later.convex), still, later, delay, size)

    def between(pair: Int[Array, "2"]) -> Contacts:
        # Coordinates begin at the smaller part, where float32 resolves the contact best.
        pair = jnp.where(parts.scale[pair[0]] < parts.scale[pair[1]], pair[::-1], pair)
        both, size = body[pair], bodies.size[body[pair]].min()
        centres = (motion.centres[both] - motion.centres[both[1]]) + (rounded[both] - rounded[both[1]])
        centres -= jax.lax.stop_gradient(offsets[pair[1]])
        a, b = (posed(pair[side], centres[side], size) for side in range(2))
        travel = (boxes.travel[pair[1]] - boxes.travel[pair[0]]) / size
        found = narrow_phase.nearest(a.convex, b.convex, travel, unit(setting.gravity))
        own, other = found.witnesses
        gap = dot(narrow_phase.attached(b.convex, other) - narrow_phase.attached(a.convex, own), found.normal)
        delay = _delay(gap, dot(b.velocity_at(other) - a.velocity_at(own), found.normal), gravity / size)
        a, b = _later(a, delay), _later(b, delay)
        return _contacts(both, narrow_phase.between(a.convex, b.convex, found), a, b, delay, size)

    def of_first(count: Array, function: Callable[[Array], Contacts], items: Array) -> Contacts:
        contacts = map_first(count, function, items, chunk=budget.chunk)
        real = contacts.real & (np.arange(len(items)) < count)[:, None]
        return contacts._replace(real=real, size=jnp.where(contacts.size > 0, contacts.size, 1))

    is_low = (boxes.centre - boxes.half_extents + jnp.minimum(boxes.travel, 0))[:, 2] < 0
    is_low &= setting.has_floor & (scene >= 0) & (group >= 0)
    contacts = of_first(is_low.sum(), on_floor, jnp.nonzero(is_low, size=len(is_low))[0])
    if not budget.pairs:
        return contacts, jnp.zeros(floor, bool)
    pairs = find_pairs(boxes, capacity=budget.pairs)
    contacts = jax.tree.map(lambda *both: jnp.concatenate(both), contacts, of_first(pairs.found, between, pairs.parts))
    return contacts, jnp.zeros(floor, bool).at[body].max(pairs.dropped)


class _Moving(NamedTuple):
    """A part and its body, in the coordinates of one contact."""

    convex: Convex
    centre: Vector  # of mass
    velocity: Vector
    spin: Vector

    def velocity_at(self, points: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
        return self.velocity + jnp.cross(self.spin, points - jax.lax.stop_gradient(self.centre))


def _delay(gap: Float[Array, ""], opening: Float[Array, ""], gravity: Float[Array, ""]) -> Float[Array, ""]:
    """Zero, with the derivative of the time of impact.

    A change that makes an impact later also moves it to where the bodies are by then (Kong et al. 2024, the saltation
    matrix). A substep is too short for that to show in its values, but it is a large part of their derivatives.
    """
    is_impact = (opening < 0) & (opening**2 > IMPACT**2 * gravity + 1e-12)
    return is_impact * (jax.lax.stop_gradient(gap) - gap) / jnp.where(is_impact, opening, 1)


@jax.custom_jvp
def _later(moving: _Moving, delay: Float[Array, ""]) -> _Moving:
    return moving


@_later.defjvp
def _later_jvp(primals: tuple[_Moving, Array], changes: tuple[_Moving, Array]) -> tuple[_Moving, _Moving]:
    (moving, _), (change, delay) = primals, changes
    centre = change.convex.centre + delay * moving.velocity_at(moving.convex.centre)
    rotation = change.convex.rotation + delay * jnp.cross(moving.spin, moving.convex.rotation.T).T
    convex = change.convex._replace(centre=centre, rotation=rotation)
    return _later(*primals), change._replace(convex=convex, centre=change.centre + delay * moving.velocity)


def _contacts(
    bodies: Int[Array, "2"], manifold: narrow_phase.Manifold, first: _Moving, second: _Moving, delay: Array, size: Array
) -> Contacts:
    normal, points, gaps, real = manifold
    both = points - gaps[:, None] * normal, points
    opening = jax.lax.stop_gradient(dot(second.velocity_at(both[1]) - first.velocity_at(both[0]), normal))
    arms = jnp.stack([both[0] - first.centre, both[1] - second.centre], axis=1)
    # The gaps are those of the substep's start.
    return Contacts(bodies, normal, size * arms, size * (gaps - opening * delay), real, size)
