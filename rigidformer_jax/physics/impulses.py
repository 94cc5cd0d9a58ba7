"""What contacts do to the bodies in one substep: Newton's restitution and Coulomb's friction.

There are two solves. One gives the mean velocities, which move the bodies and remove overlap (Stewart and Trinkle
1996). The other gives the velocities at the end, so that overlap makes no speed (Moreau 1988).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import dot, length, matmul_f32, tangents
from rigidformer_jax.physics.islands import Batch, BatchShape, Islands, most_batches
from rigidformer_jax.physics.loops import batch_max, bounded_while
from rigidformer_jax.physics.solver import Problem, solve

# Of sqrt(gravity * size). What gravity adds in a substep is no impact, or bodies would never come to rest.
IMPACT = 0.1
_TOUCH = 1e-3  # of a contact's size


class Sides(NamedTuple):
    """What a contact needs to know of a body, in the world frame. The last row is the floor's."""

    velocity: Float[Array, "... 3"]
    spin: Float[Array, "... 3"]
    acceleration: Float[Array, "... 3"]  # with no contact
    spin_rate: Float[Array, "... 3"]
    # Square roots of the inverse mass and inertia. They are zero for a body that impulses do not move.
    lightness: Float[Array, "..."]
    agility: Float[Array, "... 3 3"]
    friction: Float[Array, "..."]
    restitution: Float[Array, "..."]


class Contacts(NamedTuple):
    """Manifolds between bodies."""

    bodies: Int[Array, "*M 2"]
    normal: Float[Array, "*M 3"]  # from the first body to the second
    arms: Float[Array, "*M 4 2 3"]  # from each body's centre of mass
    gaps: Float[Array, "*M 4"]
    real: Bool[Array, "*M 4"]
    size: Float[Array, "*M"]  # of the smaller body

    def owner(self, free: Bool[Array, " O"]) -> Int[Array, " M"]:
        """One of each manifold's bodies that is free."""
        return jnp.where(free[self.bodies[:, 1]], self.bodies[:, 1], self.bodies[:, 0])

    def relative(self, linear: Float[Array, "O 3"], angular: Float[Array, "O 3"]) -> Float[Array, "M 4 3"]:
        """The second body's velocity or acceleration at each point, less the first's."""
        both = linear[self.bodies][:, None] + jnp.cross(angular[self.bodies][:, None], self.arms)
        return both[:, :, 1] - both[:, :, 0]


class Materials(NamedTuple):
    """The law of each contact point."""

    friction: Float[Array, "C 4"]
    restitution: Float[Array, "C 4"]
    gaps: Float[Array, "C 4"]
    shift: Float[Array, "C 4 3"]  # of the point at which the impulse acts, as by a corner that is round or soft


# Gets the contacts, all bodies and the contacts' materials, and gives other materials.
Correction = Callable[[Contacts, Sides, Materials], Materials]


class Changes(NamedTuple):
    """Each body's change of velocity and of spin, over `Sides.lightness` and `Sides.agility`."""

    mean: Float[Array, "O 6"]
    end: Float[Array, "O 6"]
    crushed: Bool[Array, " O"]  # whether its island's contacts gave way


def contact_changes(
    contacts: Contacts,
    sides: Sides,
    seconds: Float[Array, " M"],
    islands: Islands,
    shapes: Sequence[BatchShape],
    correction: Correction | None,
) -> Changes:
    bodies = len(islands.members)

    def solve_batch(shape: BatchShape, first: Array, changes: Changes) -> tuple[Array, Changes]:
        batch = islands.batch(first, shape)
        own, h = jax.tree.map(lambda values: values[batch.manifolds], (contacts, seconds))
        found = _batch_changes(own, sides, h[:, None], batch, shape, correction)
        return batch.end, jax.tree.map(lambda old, new: old.at[batch.bodies].set(new, mode="drop"), changes, found)

    def solve_next(carry: tuple[Array, Changes]) -> tuple[Array, Changes]:
        index = batch_max(jnp.where(carry[0] < islands.solved, islands.shape[carry[0]], 0))
        return jax.lax.switch(index, [functools.partial(solve_batch, shape) for shape in shapes], *carry)

    start = jnp.array(0), Changes(jnp.zeros((bodies, 6)), jnp.zeros((bodies, 6)), jnp.zeros(bodies, bool))
    most = most_batches(shapes, bodies, len(seconds))
    return bounded_while(lambda carry: carry[0] < islands.solved, solve_next, start, most=most)[1]


def _batch_changes(
    contacts: Contacts,
    sides: Sides,
    h: Float[Array, "C 1"],
    batch: Batch,
    shape: BatchShape,
    correction: Correction | None,
) -> Changes:
    real = contacts.real & (batch.island < shape.islands)[:, None]
    both, size = jax.tree.map(lambda values: values[contacts.bodies], sides), contacts.size[:, None]
    h, ones = jnp.where(h > 0, h, 1), np.ones(4, np.float32)
    friction, restitution = (x[:, :1] * x[:, 1:] * ones for x in (both.friction, both.restitution))
    materials = Materials(friction, restitution, contacts.gaps, jnp.zeros((*real.shape, 3)))
    friction, restitution, gaps, shift = correction(contacts, sides, materials) if correction else materials
    contacts = contacts._replace(arms=contacts.arms + shift[:, :, None])
    velocity = contacts.relative(sides.velocity, sides.spin)

    frame = jnp.concatenate([contacts.normal[:, None], tangents(contacts.normal)], axis=1)[:, None]
    u, a = (dot(frame, x[:, :, None]) for x in (velocity, contacts.relative(sides.acceleration, sides.spin_rate)))
    pull = jax.lax.stop_gradient(length(both.acceleration).max(axis=1, keepdims=True))
    problem = Problem(
        _jacobian(frame, contacts, both), u, friction, real, batch.places, batch.island, jnp.zeros(shape.islands)
    )
    problem = problem._replace(scale=problem.island_max(jax.lax.stop_gradient(jnp.maximum(pull, length(a)) * h)))

    weight = abs(dot(both.acceleration, contacts.normal[:, None])).max(axis=1, keepdims=True)
    impact = _impacts(
        problem, gaps, restitution, u[..., 0], a[..., 0], h, size, IMPACT**2 * (weight + 0.01 * pull) * size
    )
    rebound = restitution * impact.speed
    end_gap = impact.hits * jnp.maximum(rebound * impact.left + a[..., 0] * impact.left**2 / 2, 0)
    end_speed = impact.hits * jnp.maximum(rebound + a[..., 0] * impact.left, 0)
    h3, normal = h[..., None], np.eye(3, dtype=np.float32)[0]
    # Friction has no hold on the way before an impact.
    held = jnp.where(impact.hits[..., None] & (normal == 0), (impact.left / h)[..., None], 1)
    mean = (u + a * h3 / 2) * held + ((gaps - end_gap) / h)[..., None] * normal
    end = u + a * h3 - end_speed[..., None] * normal

    def solve_one(real: Array, free_velocity: Array) -> tuple[Array, tuple]:
        own = problem._replace(free_velocity=free_velocity, real=real)
        solution = solve(own, bodies=shape.bodies)
        left = (own.velocities(solution.change) + free_velocity)[..., 0]
        touches = (left * h < _TOUCH * size) & ~impact.is_coming
        return real & (touches | impact.hits), (solution, jnp.where(real, -left, 0))

    _, ((changes, impulses), yields) = jax.lax.scan(solve_one, real, jnp.stack([mean, end]))
    at_impact = u + a * (h - impact.hits * impact.left)[..., None]
    guard = _energy_guard(problem, changes[1], impulses[1], at_impact, problem.island_max(end_speed) > 0)
    fastest = problem.spread(problem.island_max(-end[..., 0]))
    gives_way = (yields[0] * h > 0.05 * size) | (yields[1] > 0.2 * jnp.maximum(jnp.sqrt(pull * size), fastest))
    crushed = problem.island_max(gives_way)
    return Changes(changes[0], changes[1] * jnp.repeat(guard, shape.bodies)[:, None], jnp.repeat(crushed, shape.bodies))


def _jacobian(frame: Float[Array, "C 1 3 3"], contacts: Contacts, both: Sides) -> Float[Array, "C 4 3 12"]:
    blocks = []
    for side, sign in enumerate((-1, 1)):
        levers = jnp.cross(contacts.arms[:, :, side, None], frame)
        linear = jnp.broadcast_to(frame * both.lightness[:, side, None, None, None], levers.shape)
        blocks += [sign * linear, sign * matmul_f32(levers, both.agility[:, side, None])]
    return jnp.concatenate(blocks, axis=-1)


class _Impacts(NamedTuple):
    hits: Bool[Array, "C 4"]
    is_coming: Bool[Array, "C 4"]  # Its impact is left to the next substep: it is not there yet, or another sends it.
    speed: Float[Array, "C 4"]  # at the impact
    left: Float[Array, "C 4"]  # of the substep, after it


def _impacts(
    problem: Problem, gaps: Array, restitution: Array, u: Array, a: Array, h: Array, size: Array, slowest: Array
) -> _Impacts:
    """Each point's time of impact in free flight, so that a bounce does not depend on where in a substep it falls."""
    gaps = jnp.where(gaps > -_TOUCH * size, gaps, -_TOUCH * size)
    squared = u**2 - 2 * a * jnp.maximum(gaps, 0)
    is_fast, end_gap = (u < 0) & (squared > slowest) & (squared > 1e-20), gaps + u * h + a * h**2 / 2
    # Points that arrive together but for rounding, as a flat box's corners do, must bounce together.
    has_impact = problem.spread(problem.island_max(is_fast & (end_gap <= 0)))
    hits = is_fast & has_impact & (end_gap < 0.1 * _TOUCH * size)
    speed = jnp.sqrt(jnp.where(hits, squared, 1))
    time = 2 * gaps / jnp.where(hits, speed - u, 1)
    # A gap that is negative by rounding still tells how the time of impact moves.
    time -= jax.lax.stop_gradient(time - jnp.clip(time, 0, h))
    # If an impact drives a body into a third, they meet in the next substep if they would bounce, or stick now.
    bounces_later = (is_fast & (end_gap < _TOUCH * size)) | ((restitution > 0.5) & (gaps > 5 * _TOUCH * size))
    return _Impacts(hits, ~hits & jnp.where(has_impact, bounces_later, is_fast), speed, h - time)


def _energy_guard(
    problem: Problem, change: Array, impulses: Array, velocity: Array, bounces: Array
) -> Float[Array, " islands"]:
    """Scales an impact's impulses so that they do no positive work, as Newton's law with friction can (Kane 1984)."""
    work = jnp.zeros(len(bounces)).at[problem.island].add((impulses * velocity).sum(axis=(1, 2)), mode="drop")
    kinetic = (change**2).reshape(len(bounces), -1).sum(axis=1) / 2
    gains = bounces & (work < 0) & (work + kinetic > 2e-3 * kinetic)
    return jax.lax.stop_gradient(jnp.where(gains, -work / jnp.where(gains, kinetic, 1), 1))
