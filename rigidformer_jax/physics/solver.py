"""The impulses of contacts with Coulomb friction, by a primal-dual interior-point method.

The unknown z is each body's change of velocity, times the square root of its mass or inertia. With the Jacobian J, a
contact's velocity is u = J z + b, normal first, and z = J^T (impulses). Each normal impulse and its u are not negative,
and their product is driven to zero along the central path (Nocedal and Wright 2006, chapter 19). Friction opposes
the slip with its full strength, and the slip's direction is a dual variable of its own (Chan, Golub and Mulet 1999).

An impulse is measured as a velocity, over its contact's effective mass, and velocities are in units of each island's
own scale. Letters in shapes: C manifolds, and B places for bodies, island after island.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import dot
from rigidformer_jax.physics.loops import kept

# A contact yields by its impulse over this. Much more, and float32 could not solve the equations.
_STIFFNESS = 1e4
_LAST_BARRIER = 1e-3
_BARRIER_RATIO = 0.15
_KEEP = 0.1  # the least that an iteration leaves of an impulse or a slack
# With much friction, Newton's method can circle, as there may be no solution (Painlevé's paradox). From the first of
# these iterations on, friction lags one behind the normal impulse. From the second it is held, which is convex.
_LAGGED, _HELD, _MOST_ITERATIONS = 16, 30, 48


class Problem(NamedTuple):
    jacobian: Float[Array, "C 4 3 6*sides"]
    free_velocity: Float[Array, "C 4 3"]  # b
    friction: Float[Array, "C 4"]
    real: Bool[Array, "C 4"]
    places: Int[Array, "C sides"]
    island: Int[Array, " C"]
    scale: Float[Array, " islands"]  # the smallest velocity that matters

    def velocities(self, change: Float[Array, "B 6"]) -> Float[Array, "C 4 3"]:
        both = change.at[self.places].get(mode="fill", fill_value=0)
        return dot(self.jacobian, both.reshape(len(both), 1, 1, -1))

    def island_max(self, values: Float[Array, "C 4"]) -> Float[Array, " islands"]:
        """Of the real contacts, and at least zero."""
        own = jnp.where(self.real, values, jnp.zeros_like(values)).max(axis=1)
        return jnp.zeros(len(self.scale), values.dtype).at[self.island].max(own, mode="drop")

    def spread(self, values: Float[Array, " islands"]) -> Float[Array, "C 1"]:
        """Each manifold's island's."""
        return values[self.island, None]


class Solution(NamedTuple):
    change: Float[Array, "B 6"]  # z
    impulses: Float[Array, "C 4 3"]  # in N s, with no derivative


class _Iterate(NamedTuple):
    change: Float[Array, "B 6"]
    impulse: Float[Array, "C 4"]
    slack: Float[Array, "C 4"]
    slip: Float[Array, "C 4 2"]  # within the unit disc
    bound: Float[Array, "C 4"]  # the most that friction can give


def solve(problem: Problem, *, bodies: int) -> Solution:
    """Each island iterates until it has converged, whatever the others do.

    Args:
        bodies: the places of one island.
    """
    if bodies == 1:  # Only one side of each contact is free, and the other's columns are zero.
        jacobian = problem.jacobian[..., :6] + problem.jacobian[..., 6:]
        problem = problem._replace(jacobian=jacobian, places=problem.places.min(axis=1, keepdims=True))
    fixed = jax.lax.stop_gradient(problem)
    worst = fixed.island_max(-fixed.free_velocity[..., 0])
    # Float32 resolves no more than this, beside the largest velocities.
    scale = jnp.maximum(
        fixed.scale, jnp.maximum(0.03 * worst, 3e-3 * fixed.island_max(abs(fixed.free_velocity).max(-1)))
    )
    scale = jnp.where(scale > 0, scale, 1)
    velocity = jnp.where(
        problem.real[..., None], problem.free_velocity / problem.spread(scale)[..., None], np.eye(3)[0]
    )
    scaled = problem._replace(free_velocity=velocity, scale=jnp.maximum(worst / scale, 1))
    change, end = _converged(scaled, bodies)
    impulses = (
        _joined(end.impulse, -end.bound[..., None] * end.slip)
        * (_effective_mass(fixed) * fixed.spread(scale))[..., None]
    )
    return Solution(change * jnp.repeat(scale, bodies)[:, None], jax.lax.stop_gradient(impulses))


def _converged_plainly(problem: Problem, bodies: int) -> tuple[Float[Array, "B 6"], _Iterate]:
    """Here `problem.scale` is each island's first barrier."""

    def iterate(carry: tuple[Array, Array, Array, _Iterate]) -> tuple[Array, Array, Array, _Iterate]:
        count, going, barrier, old = carry
        barrier = jnp.maximum(_BARRIER_RATIO * barrier, _LAST_BARRIER)
        bound = jnp.where(count < _HELD, problem.friction * old.impulse, old.bound)
        new, moved = _newton_step(problem, old._replace(bound=bound), problem.spread(barrier), bodies, count < _LAGGED)
        own = problem.spread(going)
        masks = jnp.repeat(going, bodies)[:, None], own, own, own[..., None], own
        new = _Iterate(*(jnp.where(*each) for each in zip(masks, new, old, strict=True)))
        return (
            count + 1,
            going & ((barrier > _LAST_BARRIER) | (problem.island_max(moved) > 3 * _LAST_BARRIER)),
            barrier,
            new,
        )

    first, islands = problem.spread(problem.scale), len(problem.scale)
    slack = jnp.maximum(problem.free_velocity[..., 0], 0) + first
    start = _Iterate(jnp.zeros((islands * bodies, 6)), first**2 / slack, slack, jnp.zeros((*slack.shape, 2)), 0 * slack)
    carry = jnp.array(0), problem.island_max(problem.real), problem.scale, start
    end = jax.lax.while_loop(lambda carry: carry[1].any() & (carry[0] < _MOST_ITERATIONS), iterate, carry)[3]
    return end.change, end


_converged = jax.custom_jvp(_converged_plainly, nondiff_argnums=(1,))


@_converged.defjvp
def _converged_jvp(bodies: int, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[tuple, tuple]:
    """At the solution, the derivative of one more Newton step is that of the implicit function."""
    # A gradient that computes its step again keeps these, and so does not iterate twice.
    change, end = jax.tree.map(kept, _converged(*primals, bodies))

    def step(problem: Problem) -> Array:
        return _newton_step(problem, end._replace(bound=problem.friction * end.impulse), _LAST_BARRIER, bodies, True)[
            0
        ].change

    _, tangent = jax.jvp(step, primals, tangents)
    return (change, end), (tangent, jax.tree.map(jnp.zeros_like, end))


def _effective_mass(problem: Problem) -> Float[Array, "C 4"]:
    rows = jax.lax.stop_gradient(problem.jacobian[:, :, 0])
    return problem.real / jnp.where(problem.real, dot(rows, rows), 1)


def _joined(normal: Float[Array, "..."], tangential: Float[Array, "... 2"]) -> Float[Array, "... 3"]:
    return jnp.concatenate([normal[..., None], tangential], axis=-1)


def _newton_step(
    problem: Problem, old: _Iterate, barrier: Array | float, bodies: int, coupled: Array | bool
) -> tuple[_Iterate, Float[Array, "C 4"]]:
    """The next iterate, and how far each contact's velocity and impulse are from having settled."""
    velocity, friction = problem.velocities(old.change) + problem.free_velocity, problem.friction
    normal, sliding = velocity[..., 0], velocity[..., 1:]

    # Each normal impulse, and its slope in the normal velocity, from impulse * slack = barrier ** 2.
    soft = old.slack + old.impulse / _STIFFNESS
    slope = old.impulse / soft
    impulse = old.impulse + (barrier**2 - old.impulse * (normal + old.impulse / _STIFFNESS)) / soft

    # The direction of the slip, smoothed near rest, and its slope.
    bound = old.bound
    speed = jnp.sqrt(dot(sliding, sliding) + jax.lax.stop_gradient(barrier + bound / _STIFFNESS) ** 2)[..., None]
    direction = sliding / speed
    outer = old.slip[..., :, None] * direction[..., None, :]
    turning = (np.eye(2, dtype=np.float32) - (outer + outer.mT) / 2) / speed[..., None]

    drag = coupled * friction[..., None] * old.slip
    forces = _joined(impulse, -bound[..., None] * direction - drag * (impulse - old.impulse)[..., None])
    rows = _joined(slope, 0 * drag)[..., None, :], _joined(-drag * slope[..., None], bound[..., None, None] * turning)
    mass = _effective_mass(problem)[..., None]
    step = _linear_step(problem, mass[..., None] * jnp.concatenate(rows, axis=-2), mass * forces, old.change, bodies)

    moved = problem.velocities(step)
    impulse -= slope * moved[..., 0]
    slack = normal + moved[..., 0] + impulse / _STIFFNESS
    slip = direction + dot(turning, moved[..., None, 1:])
    slip *= jax.lax.rsqrt(jnp.maximum(dot(slip, slip), 1))[..., None]
    new = _Iterate(
        old.change + step, jnp.maximum(impulse, _KEEP * old.impulse), jnp.maximum(slack, _KEEP * old.slack), slip, bound
    )
    unsettled = jnp.maximum(abs(moved).max(axis=-1), jnp.maximum(new.impulse - impulse, new.slack - slack))
    return new, jnp.maximum(unsettled, jnp.minimum(new.impulse, new.slack))


def _linear_step(
    problem: Problem, slopes: Float[Array, "C 4 3 3"], impulses: Float[Array, "C 4 3"], change: Array, bodies: int
) -> Float[Array, "B 6"]:
    """Solves (1 + J^T slopes J) step = J^T impulses - change, with a dense matrix for each island."""
    places, islands, sides = problem.places, len(problem.scale), problem.places.shape[1]
    jacobian, slopes = jax.lax.stop_gradient((problem.jacobian, slopes))
    # As sums of products, these take less time than so many tiny matrix multiplications.
    weighted = (slopes[..., None] * jacobian[..., None, :, :]).sum(axis=-2).reshape(len(places), -1, 1, sides, 1, 6)
    blocks = (jacobian.reshape(len(places), -1, sides, 1, 6, 1) * weighted).sum(axis=1)
    columns = jnp.where(places < len(change), places % bodies, bodies)
    matrix = jnp.zeros((len(change), bodies, 6, 6)).at[places[:, :, None], columns[:, None]].add(blocks, mode="drop")
    matrix = matrix.swapaxes(1, 2).reshape(islands, 6 * bodies, 6 * bodies) + jnp.eye(6 * bodies)
    pushes = (problem.jacobian * impulses[..., None]).sum(axis=(1, 2)).reshape(-1, sides, 6)
    residual = (-change).at[places].add(pushes, mode="drop")
    step = jax.lax.custom_linear_solve(
        lambda x: dot(matrix, x[:, None]),
        residual.reshape(islands, -1),
        solve=lambda _, right: _eliminated(matrix, right),
        transpose_solve=lambda _, right: _eliminated(matrix.mT, right),
    )
    return step.reshape(-1, 6)


def _eliminated(matrix: Float[Array, "islands n n"], right: Float[Array, "islands n"]) -> Float[Array, "islands n"]:
    """Gaussian elimination. As a further column, the right side is permuted and reduced along with the matrix.

    `jnp.linalg.solve` takes several times as long for small matrices, since it works out the permutation in a loop.
    """
    square = jnp.pad(jnp.concatenate([matrix, right[..., None]], axis=-1), [(0, 0), (0, 1), (0, 0)])
    upper = jax.lax.linalg.lu(square)[0][:, :-1]
    return jax.lax.linalg.triangular_solve(upper[..., :-1], upper[..., -1:], left_side=True)[..., 0]
