"""The error of rollouts against recordings, as a function that can be differentiated through all their steps."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rigidformer_jax.data.sampling.rollouts import Rollouts
from rigidformer_jax.dynamics.advance import unroll
from rigidformer_jax.geometry.arrays import dot
from rigidformer_jax.geometry.quaternions import conjugate, product
from rigidformer_jax.networks.network import Mode, Network, Tensors
from rigidformer_jax.physics.flight import mean_velocities
from rigidformer_jax.training.update import Metrics, Objective, Trainer, TrainState
from rigidformer_jax.world.packed import PackedState, PackedWorld

# Errors are in % of a body's size, and in degrees. Under this one, the loss is their square.
_SMOOTHING = 0.3
# The most that the loss may depend on one body's state, over how much it would if the body only drifted.
_STEEPEST = 1.5


def residuals(
    network: Network, world: PackedWorld, states: PackedState, batch: Rollouts, mode: Mode
) -> tuple[Float[Array, "steps O 2 3"], Bool[Array, "steps O"]]:
    """Rolls out from the first of `states`, and compares with the others.

    Returns:
        The error of each centre in % of its body's size, and of each rotation in about degrees: as a chord, which is
        shorter for large angles. Then where these count, which is until a recording ends or a solver passes a limit.
    """
    steering = None
    if batch.kinematic is not None:
        recorded = jnp.stack(mean_velocities(states.centres, states.quaternions, world.time_step), axis=2)
        steering = jnp.where(batch.kinematic[:, None, None] > 0, recorded, jnp.nan)

    def body(state: PackedState, inputs: tuple) -> tuple[PackedState, PackedState]:
        (controls, steered), needed = jax.tree.map(lambda x: x[None], inputs[:2]), inputs[2]
        state = _limited(state, batch.size[:, None], batch.weight[:, None], world.time_step, needed)
        driven = {"controls": controls, "steering": steered, "needed": needed if network.limits.solver else None}
        state = unroll(network, world, state, steps=1, precision=mode.precision, **driven)[0]
        return state, state.at(0)

    # A solver computes its steps again by itself.
    step = body if network.limits.solver else jax.checkpoint(body, prevent_cse=False)
    _, predicted = jax.lax.scan(step, states.at(slice(1)), (batch.controls, steering, batch.left))
    truth = states.at(slice(1, None))
    counts = (batch.left > 0) & jnp.isfinite(predicted.centres[..., :1] + predicted.quaternions[..., :1])
    centres, quaternions = (jnp.where(counts, *both) for both in zip(predicted[:2], truth[:2], strict=True))
    turn = product(quaternions, conjugate(truth.quaternions))
    chord = jnp.degrees(jnp.where(turn[..., :1] < 0, -2, 2) * turn[..., 1:])
    return jnp.stack([100 * (centres - truth.centres) / batch.size[:, None], chord], axis=2), counts[..., 0]


@jax.custom_vjp
def _limited(state: PackedState, *scales: Array) -> PackedState:
    """The same state, whose gradient is clipped for each body.

    Impacts are chaotic, so now and then one window's gradient would be a thousand times that of all the others.
    """
    return state


def _limit(scales: tuple[Array, ...], gradient: PackedState) -> tuple:
    size, weight, time_step, left = scales
    left = jnp.maximum(left, 1)
    # A body that drifts makes the summed error depend on its pose in proportion to the steps left, and on its velocity
    # in proportion to their square.
    pose, drift = 100 * left * weight + 1e-6, 50 * left**2 * time_step * weight + 1e-6
    units = pose / size, pose, drift / size, drift
    norm = jnp.sqrt(sum(dot(x / unit, x / unit) for x, unit in zip(gradient[:4], units, strict=True)))[..., None]
    clipped = jax.tree.map(lambda x: jnp.where(jnp.isfinite(norm), x / jnp.maximum(norm / _STEEPEST, 1), 0), gradient)
    return clipped, *[None] * len(scales)


_limited.defvjp(lambda state, *scales: (state, scales), _limit)


def rollout_losses(errors: Float[Array, "steps O 2 3"], weight: Float[Array, "steps O"]) -> Metrics:
    """Sums over all frames of the two errors' lengths, and of both."""
    position, rotation = (weight[..., None] * jnp.sqrt(dot(errors, errors) + _SMOOTHING**2)).sum(axis=(0, 1))
    return {"position_percent": position, "rotation_deg": rotation, "loss": position + rotation}


class RolloutTrainer(Trainer):
    def _objective(self, start: Tensors, windows: Rollouts) -> Objective:
        world, states = windows.unpack()

        def losses_at(weights: Tensors, mode: Mode) -> tuple[Metrics, Network]:
            network = self.network(weights)
            errors, counts = residuals(network, world, states, windows, mode)
            weight = counts * windows.weight
            return self.losses(errors, weight) | {"frames": weight.sum()}, network

        return losses_at

    def apply(
        self, state: TrainState, gradients: Tensors, losses: Metrics, weights: Tensors
    ) -> tuple[TrainState, Metrics]:
        """Sums are differentiated, and means applied. A batch in which a solver's derivative fails has none."""
        frames = losses["frames"]
        is_finite = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in gradients.values()))
        gradients = {name: jnp.where(is_finite, x / frames, 0) for name, x in gradients.items()}
        means = {name: x / frames for name, x in losses.items() if name != "frames"}
        return super().apply(state, gradients, means, weights)
