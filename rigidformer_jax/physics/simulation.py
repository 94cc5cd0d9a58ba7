"""Steps rigid bodies: free flight, and the impulses of their contacts. Any consistent units will do.

A step is split into substeps, which each scene chooses for itself as it goes. O counts the bodies of all scenes.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import UP, dot, length, rotated, unit
from rigidformer_jax.geometry.quaternions import conjugate, normalised, product, rotation_matrix
from rigidformer_jax.physics import narrow_phase
from rigidformer_jax.physics.broad_phase import Boxes, find_pairs
from rigidformer_jax.physics.convex import Convex, Hulls, Parts
from rigidformer_jax.physics.flight import compensated_sum, displacement, spun
from rigidformer_jax.physics.impulses import Changes, Contacts, Correction, Sides, contact_changes
from rigidformer_jax.physics.islands import BatchShape, find_islands
from rigidformer_jax.physics.loops import bounded_while, map_first

MAX_SUBSTEPS = 1024
# The most that a substep may do. Lengths are in units of the smaller body's size.
_FALL = 0.005  # from rest
_TURN = 0.3  # radians
_PASS = 0.5  # along a body that is touched
_AFTER_IMPACT = 0.1  # of the way that an impact cuts short
_GLANCE = 0.02  # across the normal, on the way to an impact
# So impacts can bring about no contact that was further apart than this.
_MARGIN = 0.12


class Excess(enum.IntEnum):
    """The limits that a scene can pass. It stops at the first."""

    SPEED = 1
    CONTACTS = 2
    ISLAND = 3
    LOAD = 4
    NOT_FINITE = 5


_CAUSES = {
    Excess.SPEED: f"it moves too fast for {MAX_SUBSTEPS:,} substeps. Take a shorter time step",
    Excess.CONTACTS: "more of its parts are near each other than the solver has room for",
    Excess.ISLAND: "one pile in it has more bodies or contacts than the solver has room for",
    Excess.LOAD: "a body in it is crushed, by a kinematic body or by one of over a thousand times its mass",
    Excess.NOT_FINITE: "a value in it is not finite, or a mass is not positive",
}


def cause_of(excess: float) -> str:
    return f"has passed a limit of the solver: {_CAUSES[Excess(int(excess))]}."


def check_excess(excess: Float[np.ndarray, "... bodies"]) -> None:
    if excess.any():
        first = tuple(np.argwhere(excess)[0])
        raise InputError(f"the scene of body {first[-1]} {cause_of(excess[first])}")


class Budget(NamedTuple):
    """The static sizes of a step."""

    pairs: int  # of parts that are near each other
    chunk: int  # how many of them are examined together
    batches: tuple[BatchShape, ...]


class Bodies(NamedTuple):
    """What stays the same for a step."""

    scene: Int[Array, " O"]  # any number under O that a scene's bodies share, and -1 for a spare body
    free: Bool[Array, " O"]  # the others keep their velocities
    mass: Float[Array, " O"]
    moments: Float[Array, "O 3"]  # the principal moments of inertia over the mass, from the least up
    axes: Float[Array, "O 4"]  # the rotation from those axes to the body's frame
    size: Float[Array, " O"]
    reach: Float[Array, " O"]  # how far a rotation of one radian moves its surface, which is 0 for a ball
    friction: Float[Array, " O"]
    restitution: Float[Array, " O"]
    acceleration: Float[Array, "O 3"]  # by gravity and forces
    torque: Float[Array, "O 3"]

    def over_scene(
        self, values: Float[Array, " n"], owners: Int[Array, " n"] | slice = slice(None)
    ) -> Float[Array, " O"]:
        """The largest of the values, and of 0, in each body's scene."""
        own = self.scene[owners]
        return jnp.zeros(len(self.scene)).at[own].max(jnp.where(own >= 0, values, 0.0))[self.scene] * (self.scene >= 0)


class Setting(NamedTuple):
    bodies: Bodies
    parts: Parts
    hulls: Hulls
    gravity: Float[Array, "3"]
    has_floor: Bool[Array, ""]  # at z = 0
    floor_friction: Float[Array, ""]
    floor_restitution: Float[Array, ""]


class Motion(NamedTuple):
    """The state of an instant, in the world frame."""

    centres: Float[Array, "O 3"]  # of mass
    quaternions: Float[Array, "O 4"]
    velocities: Float[Array, "O 3"]
    angular_velocities: Float[Array, "O 3"]
    remainder: Float[Array, "O 6"]  # what rounding has taken from the centres and the velocities
    excess: Float[Array, "O 1"]  # its scene's `Excess`, or 0


def simulate(
    setting: Setting, motion: Motion, seconds: Float[Array, " O"], budget: Budget, correction: Correction | None = None
) -> Motion:
    """The motion `seconds` later. A scene that passes a limit becomes NaN, with the cause in `excess`."""
    # Values that are not finite are kept out of the step, where they could reach other scenes.
    bodies = setting.bodies
    is_sound = _is_finite(*motion[:4], bodies.acceleration, bodies.torque, bodies.friction, bodies.restitution)
    is_sound = bodies.over_scene(~(is_sound & (bodies.mass > 0))) == 0
    excess = jnp.where(is_sound[:, None], 0.0, jnp.where(motion.excess > 0, motion.excess, Excess.NOT_FINITE))
    motion = jax.tree.map(
        lambda values: jnp.where(is_sound[:, None] & jnp.isfinite(values), values, 1), motion
    )._replace(excess=excess)
    setting = setting._replace(
        bodies=jax.tree.map(lambda values: jnp.where(jnp.isfinite(values), values, jnp.ones_like(values)), bodies)
    )

    def substep(carry: tuple[Motion, Array]) -> tuple[Motion, Array]:
        return _substep(setting, *carry, budget, correction)

    left = jnp.where((bodies.scene >= 0) & is_sound, jax.lax.stop_gradient(seconds), 0)
    motion, left = bounded_while(lambda carry: (carry[1] > 0).any(), substep, (motion, left), most=MAX_SUBSTEPS)
    excess = jax.lax.stop_gradient(jnp.where(left[:, None] > 0, Excess.SPEED, motion.excess))
    return Motion(*(jnp.where(excess > 0, jnp.nan, values) for values in motion[:4]), motion.remainder, excess)


def _is_finite(*arrays: Float[Array, "O ..."]) -> Bool[Array, " O"]:
    return jnp.isfinite(jnp.column_stack(arrays)).all(axis=1)


def _substep(
    setting: Setting, motion: Motion, left: Float[Array, " O"], budget: Budget, correction: Correction | None
) -> tuple[Motion, Float[Array, " O"]]:
    bodies, count = setting.bodies, len(left)
    sides = _sides(setting, motion)
    fixed = jax.lax.stop_gradient(sides)
    linear = length(fixed.acceleration[:-1]) / (2 * _FALL * bodies.size) + length(fixed.spin_rate[:-1]) / (2 * _FALL)
    rate = jnp.maximum(jnp.sqrt(linear), (bodies.reach > 0) * length(fixed.spin[:-1]) / _TURN)
    ahead = left / jnp.maximum(jnp.ceil(left * bodies.over_scene(rate) - 0.05), 1)

    with jax.named_scope("contacts"):
        contacts, dropped = _contacts(setting, motion, ahead, budget)
        near, owner = jax.lax.stop_gradient(contacts), contacts.bodies[:, 1]
        closing = -dot(near.relative(fixed.velocity, fixed.spin), near.normal[:, None])
        rate = bodies.over_scene(_contact_rate(near, closing, fixed, bodies.reach), owner)
        h = jnp.where(ahead * rate > 1, jnp.minimum(1 / jnp.maximum(rate, 1e-30), 0.8 * ahead), ahead)

    with jax.named_scope("islands"):
        own = h[owner][:, None]
        falling = -dot(near.relative(fixed.acceleration, fixed.spin_rate), near.normal[:, None])
        least = near.gaps - own * (jnp.maximum(closing, 0) + jnp.maximum(falling, 0) * own / 2)
        real = near.real & (least < _MARGIN * near.size[:, None]) & (own > 0)
        free = jnp.append(bodies.free, False)[near.bodies] & real.any(axis=1, keepdims=True)
        pressing = (real & (least <= 1e-3 * near.size[:, None])).any(axis=1)
        islands = find_islands(near.bodies, free, pressing, count, budget.batches)
    with jax.named_scope("solver"):
        changes = contact_changes(contacts._replace(real=real), sides, own[:, 0], islands, budget.batches, correction)

    moved = _moved(bodies, motion, sides, changes, h[:, None])
    causes = {
        Excess.NOT_FINITE: ~_is_finite(*moved[:4]),
        Excess.CONTACTS: dropped,
        Excess.ISLAND: islands.too_large,
        Excess.LOAD: changes.crushed,
    }
    excess = bodies.over_scene(jnp.select(list(causes.values()), [float(cause) for cause in causes]))
    motion = jax.tree.map(
        lambda *both: jnp.where(left[:, None] > 0, *both), moved._replace(excess=excess[:, None]), motion
    )
    return motion, jnp.where((excess > 0) | (h >= left), 0, left - h)


def _sides(setting: Setting, motion: Motion) -> Sides:
    bodies = setting.bodies
    lightness = bodies.free * jax.lax.rsqrt(bodies.mass)
    axes = rotation_matrix(product(motion.quaternions, bodies.axes))
    agility = axes * (lightness[:, None] * jax.lax.rsqrt(bodies.moments))[:, None]
    spin_rate = rotated(rotated(bodies.torque, agility.mT), agility)
    moving = motion.velocities, motion.angular_velocities, bodies.free[:, None] * bodies.acceleration, spin_rate
    return Sides(
        *(jnp.concatenate([values, jnp.zeros_like(values[:1])]) for values in (*moving, lightness, agility)),
        jnp.append(bodies.friction, setting.floor_friction),
        jnp.append(bodies.restitution, setting.floor_restitution),
    )


def _contacts(
    setting: Setting, motion: Motion, ahead: Float[Array, " O"], budget: Budget
) -> tuple[Contacts, Bool[Array, " O"]]:
    """Those that may close in the time `ahead`, and the bodies for which one found no room."""
    bodies, parts, floor = setting.bodies, setting.parts, len(ahead)
    rotations, body, rounded = rotation_matrix(motion.quaternions), jnp.maximum(parts.body, 0), motion.remainder[:, :3]
    offsets = rotated(parts.centre, rotations[body])
    turn = (bodies.reach * length(motion.angular_velocities) * ahead)[body]
    room = parts.scale * setting.hulls.ball[parts.hull] + turn + _MARGIN * bodies.size[body]
    half_extents = rotated(parts.half_extents, abs(rotations[body])) + room[:, None]
    scene = jnp.where((parts.body >= 0) & (ahead[body] > 0), bodies.scene[body], -1)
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

    def of_first(count: Array, function: object, items: Array) -> Contacts:
        contacts: Contacts = map_first(count, function, items, chunk=budget.chunk)  # type: ignore[arg-type]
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


def _contact_rate(
    contacts: Contacts, closing: Float[Array, "M 4"], sides: Sides, reach: Float[Array, " O"]
) -> Float[Array, " M"]:
    """One over the longest substep for which each manifold's plane stands for its two shapes.

    Bodies advance no further than to a glancing impact, whose normal is then found again (Mirtich 1996).
    """
    size, gaps, normal = contacts.size[:, None], jnp.maximum(contacts.gaps, 0), contacts.normal
    both = sides.velocity[contacts.bodies]
    sliding = length(jnp.cross(both[:, 1] - both[:, 0], normal))[:, None]
    sliding *= contacts.bodies[:, :1] < len(reach)  # The floor has no end.
    # A turn brings other points of a rim or a hull forward than the manifold has.
    turning = (length(sides.spin) * jnp.append(reach, 0))[contacts.bodies].max(axis=1, keepdims=True)
    closing, across = jnp.maximum(closing, 0), sliding + turning
    rate = jnp.maximum(jnp.maximum(closing, turning) / (gaps + _AFTER_IMPACT * size), sliding / (gaps + _PASS * size))
    # The way to the impact is across * gap / closing. The substep ends with half of what is allowed still to go.
    allowed = closing * _GLANCE * size
    is_glancing = (across * gaps > allowed) & (gaps > 2e-3 * size)
    rate = jnp.maximum(rate, is_glancing * closing * across / jnp.where(is_glancing, across * gaps - allowed / 2, 1))
    # Points that arrive one after another get a substep each.
    arrival = jnp.where(contacts.real & (closing > 0), gaps / jnp.maximum(closing, 1e-30), jnp.inf)
    first = arrival.min(axis=1, keepdims=True)
    is_later = closing * first < gaps - _GLANCE * size / 2
    rate = jnp.maximum(rate, jnp.where(is_later, 1 / (0.9 * arrival + 0.1 * first), 0))
    return jnp.where(contacts.real, rate, 0).max(axis=1)


def _moved(bodies: Bodies, motion: Motion, sides: Sides, changes: Changes, h: Float[Array, "O 1"]) -> Motion:
    _, spin, acceleration, spin_rate, lightness, agility, *_ = (values[:-1] for values in sides)
    linear = displacement(motion.velocities, acceleration, h) + h * lightness[:, None] * changes.mean[:, :3]
    added = jnp.hstack([linear, acceleration * h + lightness[:, None] * changes.end[:, :3]])
    sums, remainder = compensated_sum(jnp.hstack([motion.centres, motion.velocities]), motion.remainder, added)

    moments, before = jnp.where(bodies.free[:, None], bodies.moments, 1), product(motion.quaternions, bodies.axes)
    spins = jnp.stack(
        [
            spin + spin_rate * h * part + rotated(z[:, 3:], agility)
            for part, z in ((0.5, changes.mean), (1, changes.end))
        ]
    )
    mean, end = rotated(moments * rotated(spins, rotation_matrix(before).mT), rotation_matrix(before))
    after = spun(before, mean, moments, h)
    axes = rotation_matrix(after)
    spin = jnp.where(bodies.free[:, None], rotated(rotated(end, axes.mT) / moments, axes), spin)
    return Motion(
        sums[:, :3],
        normalised(product(after, conjugate(bodies.axes))),
        sums[:, 3:],
        spin,
        jax.lax.stop_gradient(remainder),
        motion.excess,
    )
