"""One update, as a pure function that any number of devices can share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rigidformer_jax.model.mode import Mode
from rigidformer_jax.model.network import Network, Tensors
from rigidformer_jax.model.precision import Precision
from rigidformer_jax.scene.packed import Bodies

Metrics = dict[str, Float[Array, ""]]


class Windows(Protocol):
    def unpack(self) -> tuple[Bodies, Float[Array, "frames K P 3"]]: ...


class Optimizer(Protocol):
    def rate(self, count: ArrayLike) -> Float[Array, ""]: ...

    def transformation(self) -> optax.GradientTransformation: ...


class State(NamedTuple):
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
    ema_decay: float
    precision: Precision
    dropout_rate: float
    seed: int

    def _parameters(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.kind(self.network_config).tensors(nnx.Param)}

    def start(self, weights: Tensors) -> State:
        optimizer = self.optimizer.transformation().init(self._parameters(weights))
        return State(jnp.int32(0), weights, jax.tree.map(jnp.copy, weights), optimizer, jnp.bool(True))

    @functools.cached_property
    def state_shapes(self) -> State:
        return jax.eval_shape(self.start, self.kind(self.network_config).tensors())

    def gradients(self, state: State, windows: Windows, axis: str | None = None) -> tuple[Tensors, Metrics, Tensors]:
        """The global batch's gradients and losses, and the weights with their statistics moved on."""
        bodies, frames = windows.unpack()
        device = 0 if axis is None else jax.lax.axis_index(axis)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), state.updates), device)
        seed = jax.random.bits(key, (2,), jnp.uint32)

        def objective(parameters: Tensors) -> tuple[Array, tuple[Metrics, Tensors]]:
            mode = Mode(self.precision, True, axis, self.dropout_rate, seed)
            network = self.kind.of(self.network_config, state.weights | parameters)
            acceleration = network(bodies, network.context(bodies, mode), frames[:-2], frames[1:-1], mode)
            losses = self.losses(acceleration, bodies, frames, mode)
            return losses["loss"], (losses, network.tensors(nnx.BatchStat))

        gradients, (losses, statistics) = jax.grad(objective, has_aux=True)(self._parameters(state.weights))
        if axis is not None:
            gradients, losses = jax.lax.psum((gradients, losses), axis)
        return gradients, losses, state.weights | statistics

    def update(self, state: State, windows: Windows, axis: str | None = None) -> tuple[State, Metrics]:
        gradients, losses, weights = self.gradients(state, windows, axis)
        parameters = self._parameters(weights)
        changes, optimizer = self.optimizer.transformation().update(gradients, state.optimizer, parameters)
        weights = weights | optax.apply_updates(parameters, changes)  # type: ignore[operator]
        updates = state.updates + 1
        # The average covers the statistics too, and its decay ramps up so that the starting weights soon fade.
        share = jnp.maximum(1 - self.ema_decay, 9 / (10 + updates))
        ema = jax.tree.map(lambda old, new: old + share * (new - old), state.ema, weights)

        norm = optax.tree.norm(gradients)
        healthy = state.healthy & jnp.isfinite(losses["loss"]) & jnp.isfinite(norm)
        moved = State(updates, weights, ema, optimizer, healthy)
        kept = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), moved, state)
        metrics = losses | {"gradient_norm": norm, "learning_rate": self.optimizer.rate(state.updates)}
        return kept._replace(healthy=healthy), metrics
