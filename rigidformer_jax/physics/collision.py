"""Finds the contacts of all bodies: the broad phase, and then the narrow phase on what that leaves."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import UP, length, rotated, unit
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.physics import narrow_phase
from rigidformer_jax.physics.broad_phase import Boxes, find_pairs
from rigidformer_jax.physics.convex import Convex
from rigidformer_jax.physics.impulses import Contacts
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
    offsets = rotated(parts.centre, rotations[body])
    turn = (bodies.reach * length(motion.angular_velocities) * ahead)[body]
    room = parts.scale * setting.hulls.ball[parts.hull] + turn + MARGIN * bodies.size[body]
    half_extents = rotated(parts.half_extents, abs(rotations[body])) + room[:, None]
    scene = jnp.where((parts.body >= 0) & is_present[body], bodies.scene[body], -1)
    travel, group = (motion.velocities * ahead[:, None])[body], jnp.where(bodies.free[body], body, -1)
    boxes = jax.lax.stop_gradient(Boxes(motion.centres[body] + offsets, half_extents, travel, scene, group))

    def posed(part: Array, centre: Float[Array, "3"], size: Array) -> Convex:
        own = (centre + offsets[part]) / size, parts.scale[part] / size
        return Convex(setting.hulls, parts.hull[part], rotations[body[part]], *own)

    def found(both: Array, manifold: narrow_phase.Manifold, centres: Float[Array, "2 3"], size: Array) -> Contacts:
        normal, points, gaps, real = manifold
        arms = size * jnp.stack([points - gaps[:, None] * normal, points], axis=1) - centres
        return Contacts(both, normal, arms, size * gaps, real, size)

    def on_floor(part: Array) -> Contacts:
        own, size = body[part], bodies.size[body[part]]
        centre = (motion.centres[own] + rounded[own]) * UP
        return found(jnp.stack([floor, own]), narrow_phase.on_floor(posed(part, centre, size)), centre, size)

    def between(pair: Int[Array, "2"]) -> Contacts:
        # Coordinates begin at the smaller part, where float32 resolves the contact best.
        pair = jnp.where(parts.scale[pair[0]] < parts.scale[pair[1]], pair[::-1], pair)
        both, size = body[pair], bodies.size[body[pair]].min()
        centres = (motion.centres[both] - motion.centres[both[1]]) + (rounded[both] - rounded[both[1]])
        centres -= jax.lax.stop_gradient(offsets[pair[1]])
        first, second = (posed(pair[side], centres[side], size) for side in range(2))
        relative = (boxes.travel[pair[1]] - boxes.travel[pair[0]]) / size
        return found(both, narrow_phase.between(first, second, relative, unit(setting.gravity)), centres, size)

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
    contacts = jax.tree.map(lambda *both: jnp.concatenate(both), contacts, of_first(pairs.count, between, pairs.parts))
    return contacts, jnp.zeros(floor, bool).at[body].max(pairs.dropped)
