"""Steps rigid bodies: free flight, and the impulses of their contacts. Any consistent units will do."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rigidformer_jax.geometry.arrays import dot, rotated
from rigidformer_jax.geometry.quaternions import conjugate, normalised, product, rotation_matrix
from rigidformer_jax.physics.collision import MARGIN, find_contacts
from rigidformer_jax.physics.flight import compensated_sum, displacement, spun
from rigidformer_jax.physics.impulses import Changes, Correction, Sides, contact_changes
from rigidformer_jax.physics.islands import find_islands
from rigidformer_jax.physics.loops import bounded_while
from rigidformer_jax.physics.substeps import Clock, moves
from rigidformer_jax.physics.system import Bodies, Budget, Excess, Motion, Setting, group_max


def simulate(
    setting: Setting, motion: Motion, seconds: Float[Array, " O"], budget: Budget, correction: Correction | None = None
) -> Motion:
    """The motion `seconds` later. A scene that passes a limit becomes NaN, with the cause in `excess`."""
    # Where JAX has float64 enabled, all of the loop computes in that.
    setting, motion, seconds = jax.tree.map(_in_default_float, (setting, motion, seconds))
    bodies = setting.bodies
    is_sound = _is_finite(*motion[:4], bodies.acceleration, bodies.torque, bodies.friction, bodies.restitution)
    is_sound = group_max(~(is_sound & (bodies.mass > 0)), bodies.scene) == 0
    excess = jnp.where(is_sound[:, None], 0.0, jnp.where(motion.excess > 0, motion.excess, Excess.NOT_FINITE))
    # Values that are not finite are kept out of the step, where they could reach other scenes.
    bodies, motion = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.ones_like(x)), (bodies, motion))
    setting, motion = setting._replace(bodies=bodies), motion._replace(excess=excess)

    def substep(carry: tuple[Motion, Clock]) -> tuple[Motion, Clock]:
        return _substep(setting, *carry, budget, correction)

    clock = Clock.start(jnp.where((bodies.scene >= 0) & is_sound, jax.lax.stop_gradient(seconds), 0))
    motion, clock = bounded_while(
        lambda carry: (carry[1].left > 0).any(), substep, (motion, clock), most=budget.substeps
    )
    excess = jnp.where(group_max(clock.left, bodies.scene)[:, None] > 0, Excess.SPEED, motion.excess)
    stopped = {name: jnp.where(excess > 0, jnp.nan, getattr(motion, name)) for name in Motion._fields[:4]}
    return motion._replace(**stopped, excess=jax.lax.stop_gradient(excess))


def _in_default_float(values: Array) -> Array:
    return jnp.asarray(values, float) if jnp.issubdtype(jnp.result_type(values), jnp.floating) else values


def _is_finite(*arrays: Float[Array, "O ..."]) -> Bool[Array, " O"]:
    return jnp.isfinite(jnp.column_stack(arrays)).all(axis=1)


def _substep(
    setting: Setting, motion: Motion, clock: Clock, budget: Budget, correction: Correction | None
) -> tuple[Motion, Clock]:
    bodies, sides = setting.bodies, _sides(setting, motion)
    fixed = jax.lax.stop_gradient(sides)
    ahead = clock.ahead(bodies, fixed)
    with jax.named_scope("contacts"):
        is_present = (ahead > 0) | (~moves(bodies, fixed) & (group_max(ahead, bodies.scene) > 0))
        contacts, dropped = find_contacts(setting, motion, ahead, is_present, budget)
        near = jax.lax.stop_gradient(contacts)
        closing = -dot(near.relative(fixed.velocity, fixed.spin), near.normal[:, None])
        h, clock = clock.tick(bodies, fixed, near, closing, ahead)

    with jax.named_scope("islands"):
        own, free = h[near.owner(bodies.free)][:, None], jnp.append(bodies.free, False)[near.bodies]
        falling = -dot(near.relative(fixed.acceleration, fixed.spin_rate), near.normal[:, None])
        least = near.gaps - own * (jnp.maximum(closing, 0) + jnp.maximum(falling, 0) * own / 2)
        real = near.real & (least < MARGIN * (free * bodies.size[near.bodies]).max(axis=1, keepdims=True))
        pressing = (real & (least <= 1e-3 * near.size[:, None])).any(axis=1)
        islands = find_islands(near.bodies, free & real.any(axis=1, keepdims=True), pressing, len(h), budget.batches)
    with jax.named_scope("solver"):
        changes = contact_changes(contacts._replace(real=real), sides, own[:, 0], islands, budget.batches, correction)

    moved = _moved(bodies, motion, sides, changes, h[:, None])
    causes = {
        Excess.NOT_FINITE: ~_is_finite(*moved[:4]),
        Excess.CONTACTS: dropped,
        Excess.ISLAND: islands.too_large,
        Excess.LOAD: changes.crushed,
    }
    excess = group_max(jnp.select(list(causes.values()), [float(cause) for cause in causes]), bodies.scene)
    motion = jax.tree.map(lambda *both: jnp.where(h[:, None] > 0, *both), moved, motion)
    clock = clock._replace(left=clock.left * (excess == 0), stop=clock.stop * (excess == 0))
    return motion._replace(excess=jnp.maximum(motion.excess, excess[:, None])), clock


def _sides(setting: Setting, motion: Motion) -> Sides:
    bodies = setting.bodies
    lightness = bodies.free * jax.lax.rsqrt(bodies.mass)
    axes = rotation_matrix(product(motion.quaternions, bodies.axes))
    agility = axes * (lightness[:, None] * jax.lax.rsqrt(bodies.moments))[:, None]
    spin_rate = rotated(rotated(bodies.torque, agility.mT), agility)
    moving = motion.velocities, motion.angular_velocities, bodies.free[:, None] * bodies.acceleration, spin_rate
    own = Sides(*moving, lightness, agility, bodies.friction, bodies.restitution)
    floor = Sides(*(jnp.zeros_like(values[0]) for values in own))
    floor = floor._replace(friction=setting.floor_friction, restitution=setting.floor_restitution)
    return jax.tree.map(lambda values, last: jnp.concatenate([values, last[None]]), own, floor)


def _moved(bodies: Bodies, motion: Motion, sides: Sides, changes: Changes, h: Float[Array, "O 1"]) -> Motion:
    _, spin, acceleration, spin_rate, lightness, agility, *_ = (values[:-1] for values in sides)
    linear = displacement(motion.velocities, acceleration, h) + h * lightness[:, None] * changes.mean[:, :3]
    added = jnp.hstack([linear, acceleration * h + lightness[:, None] * changes.end[:, :3]])
    sums, remainder = compensated_sum(jnp.hstack([motion.centres, motion.velocities]), motion.remainder, added)

    moments, before = jnp.where(bodies.free[:, None], bodies.moments, 1), product(motion.quaternions, bodies.axes)
    halfway = spin + spin_rate * h / 2 + rotated(changes.mean[:, 3:], agility)
    spins = jnp.stack([halfway, spin + spin_rate * h + rotated(changes.end[:, 3:], agility)])
    # These are the angular momenta, over the mass.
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
