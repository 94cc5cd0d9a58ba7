"""One update, as a pure function that any number of devices can share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rigidformer_jax.dynamics.step import place_points
from rigidformer_jax.dynamics.unroll import scan
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.network import Network, Tensors
from rigidformer_jax.networks.precision import Precision
from rigidformer_jax.training.parametrisation import Standard
from rigidformer_jax.world.packed import Bodies

Metrics = dict[str, Float[Array, ""]]


class Windows(Protocol):
    def unpack(self) -> tuple[Bodies, Float[Array, "frames K P 3"]]: ...


class Optimizer(Protocol):
    def rate(self, count: ArrayLike) -> Float[Array, ""]: ...

    def transformation(self) -> optax.GradientTransformation: ...


class TrainState(NamedTuple):
    """All that a run needs to continue. Random draws follow from the seed and `updates`."""

    updates: Int[Array, ""]
    weights: Tensors  # parameters, BatchNorm statistics and constants
    ema: Tensors
    optimizer: optax.OptState
    healthy: Bool[Array, ""]  # false once a loss or gradient was not finite; nothing changes after that


@dataclasses.dataclass(frozen=True)
class Trainer:
    kind: type[Network]
    network_config: Any
    losses: Callable[[Array, Bodies, Array, Mode], Metrics]
    optimizer: Optimizer
    parametrisation: Standard
    teacher_forcing: bool
    freeze_statistics: bool
    ema_decay: float
    precision: Precision
    dropout_rate: float
    seed: int

    def _parameters(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.kind(self.network_config).tensors(nnx.Param)}

    def start(self, weights: Tensors) -> TrainState:
        optimizer = self.optimizer.transformation().init(self._parameters(weights))
        return TrainState(jnp.int32(0), weights, jax.tree.map(jnp.copy, weights), optimizer, jnp.bool(True))

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self.start, self.kind(self.network_config).tensors())

    def gradients(
        self, state: TrainState, windows: Windows, axis: str | None = None
    ) -> tuple[Tensors, Metrics, Tensors]:
        """The global batch's gradients and losses, and the weights with their statistics moved on."""
        bodies, frames = windows.unpack()
        device = 0 if axis is None else jax.lax.axis_index(axis)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), state.updates), device)
        seed = jax.random.bits(key, (2,), jnp.uint32)
        inputs = frames[:-1] if self.teacher_forcing else self._rolled_out(state.weights, bodies, frames)

        def objective(parameters: Tensors) -> tuple[Array, tuple[Metrics, Tensors]]:
            mode = Mode(self.precision, not self.freeze_statistics, axis, self.dropout_rate, seed)
            network = self.kind.of(self.network_config, state.weights | parameters)
            acceleration = network(bodies, network.context(bodies, mode), inputs[:-1], inputs[1:], mode)
            if not self.teacher_forcing:
                acceleration += _carried_error(acceleration, bodies, inputs - frames[:-1])
            losses = self.losses(acceleration, bodies, frames, mode)
            return losses["loss"], (losses, network.tensors(nnx.BatchStat))

        gradients, (losses, statistics) = jax.grad(objective, has_aux=True)(self._parameters(state.weights))
        if axis is not None:
            gradients, losses = jax.lax.psum((gradients, losses), axis)
        return gradients, losses, state.weights | statistics

    def _rolled_out(
        self, weights: Tensors, bodies: Bodies, frames: Float[Array, "T+2 K P 3"]
    ) -> Float[Array, "T+1 K P 3"]:
        """The first two frames, and the network's own after them."""
        network = self.kind.of(self.network_config, weights)
        _, path = scan(network, bodies, frames[:2], steps=len(frames) - 3, precision=self.precision)
        return jnp.concatenate([frames[:2], place_points(bodies, path.pose)])

    def update(self, state: TrainState, windows: Windows, axis: str | None = None) -> tuple[TrainState, Metrics]:
        gradients, losses, weights = self.gradients(state, windows, axis)
        parameters = self._parameters(weights)
        # The optimizer works on each weight over its scale, which by the chain rule multiplies the gradient.
        scales = self.parametrisation.scales(parameters)
        gradients, scaled = _times(gradients, scales), _times(parameters, {name: 1 / x for name, x in scales.items()})
        changes, optimizer = self.optimizer.transformation().update(gradients, state.optimizer, scaled)
        weights = weights | optax.apply_updates(parameters, _times(changes, scales))  # type: ignore[operator, arg-type]
        updates = state.updates + 1
        # The average covers the statistics too, and its decay ramps up so that the starting weights soon fade.
        share = jnp.maximum(1 - self.ema_decay, 9 / (10 + updates))
        ema = jax.tree.map(lambda old, new: old + share * (new - old), state.ema, weights)

        norm = optax.tree.norm(gradients)
        healthy = state.healthy & jnp.isfinite(losses["loss"]) & jnp.isfinite(norm)
        moved = TrainState(updates, weights, ema, optimizer, healthy)
        kept = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), moved, state)
        metrics = losses | {"gradient_norm": norm, "learning_rate": self.optimizer.rate(state.updates)}
        return kept._replace(healthy=healthy), metrics


def _times(tensors: Tensors, factors: Mapping[str, ArrayLike]) -> Tensors:
    return tensors | {name: tensors[name] * factor for name, factor in factors.items()}


def _carried_error(
    acceleration: Float[Array, "T O 4 3"], bodies: Bodies, drift: Float[Array, "T+1 K P 3"]
) -> Float[Array, "T O 4 3"]:
    """The velocity error that each step of a rollout begins with, as an acceleration over one step.

    A loss then judges the velocity that the step ends with. The gradient reaches all earlier steps through their sum,
    but not through the network's inputs, so all steps are still differentiated at once.
    """
    error = jnp.diff(bodies.layout.at_anchors(drift), axis=0) / bodies.layout.body_stride[:, None, None] ** 2
    earlier = jnp.cumsum(acceleration, axis=0) - acceleration
    return error + (earlier - jax.lax.stop_gradient(earlier))
