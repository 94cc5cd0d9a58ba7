"""`Start` and `pure_rollout`: a scan over `step`, with the five arrays that are varied most in one object."""

import dataclasses
import numbers
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rigidformer_jax.dynamics.step import reset, step
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.quaternions import rotate, rotation_matrix
from rigidformer_jax.networks.model import Model
from rigidformer_jax.physics.flight import orientation_after
from rigidformer_jax.scene.checks import MAX_FRAMES, check_limit
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.world import PROPERTIES, State, Values, World, checked, replaced

_VARIED = ("velocities", "angular_velocities", *PROPERTIES)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """A scene at its last frame. Vary the five arrays with `replace`.

    Velocities (m/s and rad/s, in the world frame) are those of each mesh's origin, as means over the last step.
    For `hybrid` they are those of the instant.
    """

    velocities: Float[Array, "bodies 3"]
    angular_velocities: Float[Array, "bodies 3"]
    mass: Float[Array, " bodies"]
    friction: Float[Array, " bodies"]
    restitution: Float[Array, " bodies"]
    world: World = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)

    @classmethod
    def of(cls, model: Model, scene: Scene) -> Self:
        world, state = reset(model, scene)
        velocities = state.velocities - _centre_velocities(world, state.quaternions, state.angular_velocities)
        return cls(velocities, state.angular_velocities, world.mass, world.friction, world.restitution, world, state)

    def replace(self, **values: Values) -> Self:
        """The start with other values. They are checked as a scene's are, unless JAX is tracing them."""
        bodies, limits = self.world.mass.shape[-1], self.world.made_for.limits
        return dataclasses.replace(self, **replaced("start", _VARIED, values, bodies, limits))


@jax.jit
def _centre_velocities(world: World, quaternions: Array, angular_velocities: Array) -> Float[Array, "bodies 3"]:
    """Of each centre of mass, relative to its mesh's origin."""
    seconds, centre = world.time_step[..., None], world.packing.centre
    if world.made_for.limits.solver:
        return jnp.cross(angular_velocities, rotate(centre, quaternions))
    before = orientation_after(quaternions, angular_velocities, -seconds)
    return (rotate(centre, quaternions) - rotate(centre, before)) / seconds


class Poses(NamedTuple):
    """Each body's pose after each step. A point `x` of the body's own frame is at `rotations @ x + positions`."""

    positions: Float[Array, "steps bodies 3"]
    rotations: Float[Array, "steps bodies 3 3"]


def pure_rollout(model: Model, start: Start, num_steps: int) -> Poses:
    """Steps on from `start`, under `jax.grad`, `jax.jit` and `jax.vmap` too.

    Args:
        num_steps: static under `jax.jit`.

    Returns:
        `positions` [steps, bodies, 3] in m, and `rotations` [steps, bodies, 3, 3].
    """
    if not (isinstance(num_steps, numbers.Integral) and num_steps >= 0):
        raise InputError("num_steps must be a whole number that is not negative, and static under jax.jit.")
    check_limit(num_steps, MAX_FRAMES, "steps")
    world, state = start.world, start.state
    velocities, spins, *properties = (
        checked(name, getattr(start, name), len(world.mass), world.made_for.limits, batched=False) for name in _VARIED
    )
    world = dataclasses.replace(world, **dict(zip(PROPERTIES, properties, strict=True)))
    velocities += _centre_velocities(world, state.quaternions, spins)

    def body(state: State, _: None) -> tuple[State, Poses]:
        state = step(model, world, state)
        return state, Poses(state.positions, rotation_matrix(state.quaternions))

    return jax.lax.scan(body, state.replace(velocities=velocities, angular_velocities=spins), length=num_steps)[1]
