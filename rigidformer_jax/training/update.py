"""One update, as a pure function that any number of devices can share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rigidformer_jax.backend import Precision
from rigidformer_jax.data.sampling.packing import PackedWindows
from rigidformer_jax.dynamics.advance import Step, advance, unroll
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.network import Network, Tensors
from rigidformer_jax.training.loss import Metrics
from rigidformer_jax.training.parametrisation import Standard
from rigidformer_jax.world.packed import PackedState, PackedWorld


class Optimizer(Protocol):
    def learning_rate_at(self, count: ArrayLike) -> Float[Array, ""]: ...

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
    losses: Callable[[Step, PackedState, PackedWorld, Mode], Metrics]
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
        self, state: TrainState, windows: PackedWindows, axis: str | None = None
    ) -> tuple[Tensors, Metrics, Tensors]:
        """The global batch's gradients and losses, and the weights with their statistics moved on."""
        world, states = windows.unpack()
        inputs, truth = states.at(slice(-1)), states.at(slice(1, None))
        device = 0 if axis is None else jax.lax.axis_index(axis)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), state.updates), device)
        seed = jax.random.bits(key, (2,), jnp.uint32)
        if not self.teacher_forcing:
            inputs = self._rolled_out(state.weights, world, inputs)

        def objective(parameters: Tensors) -> tuple[Array, tuple[Metrics, Tensors]]:
            mode = Mode(self.precision, not self.freeze_statistics, axis, self.dropout_rate, seed)
            network = self.kind.of(self.network_config, state.weights | parameters)
            step = advance(network, world, network.context(world.layout, world.shapes, mode), inputs, mode)
            chex.assert_trees_all_equal_shapes(step.state, truth)
            losses = self.losses(
                step if self.teacher_forcing else _with_earlier_gradients(step, world), truth, world, mode
            )
            chex.assert_rank(list(losses.values()), 0)
            return losses["loss"], (losses, network.tensors(nnx.BatchStat))

        gradients, (losses, statistics) = jax.grad(objective, has_aux=True)(self._parameters(state.weights))
        if axis is not None:
            gradients, losses = jax.lax.psum((gradients, losses), axis)
        return gradients, losses, state.weights | statistics

    def _rolled_out(self, weights: Tensors, world: PackedWorld, states: PackedState) -> PackedState:
        """The first of these states, and the network's own in place of the others."""
        network, first = self.kind.of(self.network_config, weights), states.at(slice(1))
        _, steps = unroll(network, world, first, steps=len(states.centres) - 1, precision=self.precision)
        return jax.tree.map(lambda *both: jnp.concatenate(both), first, steps.state)

    def update(self, state: TrainState, windows: PackedWindows, axis: str | None = None) -> tuple[TrainState, Metrics]:
        gradients, losses, weights = self.gradients(state, windows, axis)
        parameters = self._parameters(weights)
        # The optimizer works on each weight over its scale, which by the chain rule multiplies the gradient.
        scales = self.parametrisation.scales(parameters)
        gradients, scaled = _scaled(gradients, scales), _scaled(parameters, {name: 1 / x for name, x in scales.items()})
        changes, optimizer = self.optimizer.transformation().update(gradients, state.optimizer, scaled)
        weights = weights | optax.apply_updates(parameters, _scaled(changes, scales))  # type: ignore[operator, arg-type]
        updates = state.updates + 1
        # The average covers the statistics too, and its decay ramps up so that the starting weights soon fade.
        weight = jnp.maximum(1 - self.ema_decay, 9 / (10 + updates))
        ema = jax.tree.map(lambda old, new: old + weight * (new - old), state.ema, weights)

        norm = optax.tree.norm(gradients)
        healthy = state.healthy & jnp.isfinite(losses["loss"]) & jnp.isfinite(norm)
        moved = TrainState(updates, weights, ema, optimizer, healthy)
        kept = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), moved, state)
        metrics = losses | {"gradient_norm": norm, "learning_rate": self.optimizer.learning_rate_at(state.updates)}
        return kept._replace(healthy=healthy), metrics


def _scaled(tensors: Tensors, factors: Mapping[str, ArrayLike]) -> Tensors:
    return tensors | {name: tensors[name] * factor for name, factor in factors.items()}


def _with_earlier_gradients(step: Step, world: PackedWorld) -> Step:
    """In a rollout, a step's displacement is the sum of all accelerations so far, and its gradient reaches them all.

    It does not go through the network's inputs, so all steps are still differentiated at once.
    """
    change = world.stride**2 * step.prediction.acceleration
    earlier = jnp.cumsum(change, axis=0) - change
    zero = earlier - jax.lax.stop_gradient(earlier)
    return step._replace(free=step.free + zero, rigid=step.rigid + zero)
