"""The one step behind rollouts, gradients and training: the network, and then the floor."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rigidformer_jax.backend import Precision
from rigidformer_jax.geometry.arrays import UP
from rigidformer_jax.networks.network import ContextT, Mode, Network, Prediction
from rigidformer_jax.scene.environment import ALLOWED_DEPTH, NO_CONTROL, Control
from rigidformer_jax.world.packed import PackedState, PackedWorld, ShapesT


class Step(NamedTuple):
    """The next state, and what losses need besides. The compiler drops whatever a caller does not read."""

    state: PackedState
    prediction: Prediction
    # The anchors' displacements before the floor acts: each by its own acceleration, and with its rigid body.
    free: Float[Array, "T O 4 3"]
    rigid: Float[Array, "T O 4 3"]


def advance(
    network: Network[ShapesT, ContextT], world: PackedWorld[ShapesT], context: ContextT, state: PackedState, mode: Mode
) -> Step:
    """One step from each of T states. `context_of` gives the context."""
    if (scale := network.scale) is None:
        return _advance(network, world, context, state, mode)
    following, (moved, acceleration), *anchors = _advance(
        network, world.scaled(scale), context, state.scaled(scale.length), mode
    )
    back = 1 / scale.length
    prediction = Prediction(moved.scaled(back), back * scale.stride**2 * acceleration)
    return Step(following.scaled(back), prediction, *(back * each for each in anchors))


def context_of(network: Network[ShapesT, ContextT], world: PackedWorld[ShapesT], mode: Mode) -> ContextT:
    """What no step changes. Of the world, it reads only the layout and the shapes."""
    world = world.scaled(network.scale) if network.scale else world
    return network.context(world.layout, world.shapes, mode)


def _advance(network: Network, world: PackedWorld, context: Any, state: PackedState, mode: Mode) -> Step:
    prediction = moved, acceleration = network(world, context, state, mode)
    # A solver, whose states tell of its limits, has the floor among its contacts.
    lifted = _lifted(world, moved) if moved.excess is None else moved
    following = jax.tree.map(
        lambda new, old: jnp.where(world.layout.real[:, None], new.astype(old.dtype), old), lifted, state
    )
    free = world.anchor_steps(state) + world.stride**2 * acceleration
    return Step(following, prediction, free, world.anchor_steps(moved))


@jax.named_scope("floor")
def _lifted(world: PackedWorld, state: PackedState) -> PackedState:
    """The lift becomes part of the next step's velocity, as it does in the author's rollout."""
    lift = jnp.maximum(0.0, -ALLOWED_DEPTH - world.shapes.lowest(state.pose))[..., None] * UP
    return state._replace(centres=state.centres + lift, velocities=state.velocities + lift / world.time_step)


def unroll(
    network: Network,
    world: PackedWorld,
    state: PackedState,
    *,
    steps: int,
    precision: Precision,
    controls: Control = NO_CONTROL,
    needed: Int[Array, "O 1"] | None = None,
    steering: Float[Array, "steps O 2 3"] | None = None,
) -> tuple[PackedState, Step]:
    """Steps on from a state with T = 1. Returns the last such state, and all steps along the time axis.

    Args:
        needed: how many of the steps a solver is to take, for each body. In the others no time passes, and they cost
            nothing.
        steering: as in a `Drive`.
    """
    context = context_of(network, world, Mode(precision))

    def body(state: PackedState, inputs: tuple[Control, Any, Any]) -> tuple[PackedState, Step]:
        control, index, steered = inputs
        frame_rate = world.frame_rate if needed is None else jnp.where(index < needed, world.frame_rate, jnp.inf)
        if steered is not None:
            own = jnp.stack([state.velocities, state.angular_velocities], axis=-2)
            own = jnp.where(jnp.isnan(steered), own, steered)
            state = state._replace(velocities=own[..., 0, :], angular_velocities=own[..., 1, :])
        step = advance(network, world._replace(control=control, frame_rate=frame_rate), context, state, Mode(precision))
        return step.state, jax.tree.map(lambda values: values[0], step)

    return jax.lax.scan(body, state, (controls, None if needed is None else jnp.arange(steps), steering), length=steps)
