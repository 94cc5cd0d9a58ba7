"""The losses, and one update, as a pure function that runs on any number of devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rigidformer_jax.backend import Precision
from rigidformer_jax.data.sampling.packing import PackedWindows
from rigidformer_jax.data.sampling.surfaces import SurfaceBatch
from rigidformer_jax.dynamics.advance import Step, advance, context_of, unroll
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.completion.network import Completion, chamfer_terms
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.network import Mode, Network, Tensors
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.training.optimizer import Optimizer, Standard, global_norm
from rigidformer_jax.world.packed import PackedState, PackedWorld, Scale
from rigidformer_jax.world.world import MadeFor, State, World

Metrics = dict[str, Float[Array, ""]]
# From all weights to the losses, and the network whose statistics have moved on.
Objective = Callable[[Tensors, Mode], tuple[Metrics, Network]]

_SMOOTHING = 0.002


def _anchor_mean(values: Float[Array, "T O 4"], world: PackedWorld, mode: Mode) -> Float[Array, ""]:
    """This device's part of the mean over the real anchors of the global batch."""
    real = world.layout.real
    return jnp.where(real[:, None], values, 0).sum() / mode.sum_over_devices(len(values) * ANCHORS * real.sum())


def huber_losses(step: Step, truth: PackedState, world: PackedWorld, mode: Mode) -> Metrics:
    """The author's four terms, before and after the rigid fit, and their weighted sum. None sees the floor.

    The author divides the position's error by the stride's square, which makes it the acceleration's.
    """
    errors = ((predicted - world.anchor_steps(truth)) / world.stride**2 for predicted in (step.free, step.rigid))
    free, rigid = (_anchor_mean(optax.huber_loss(error).sum(axis=-1), world, mode) for error in errors)
    terms = {"position_free": free, "position_rigid": rigid, "acceleration_free": free, "acceleration_rigid": rigid}
    return terms | {"loss": (10 + 1) * (free + rigid)}


def distance_losses(step: Step, truth: PackedState, world: PackedWorld, mode: Mode, *, squared: float = 0.0) -> Metrics:
    """The length d of each anchor's error, in centimetres per frame of the stride, plus `squared` times d².

    Under d alone, the rare hit which two frames cannot foretell does not drown out all the others. A network that
    can seldom tell the very frame of a hit needs d² too, or it would never predict one.
    """
    square = jnp.sum(((step.free - world.anchor_steps(truth)) / (0.01 * world.stride)) ** 2, axis=-1)
    return {"loss": _anchor_mean(jnp.sqrt(square + _SMOOTHING**2) - _SMOOTHING + squared * square, world, mode)}


def chamfer_losses(predicted: Float[Array, "B m 3"], batch: SurfaceBatch, mode: Mode) -> Metrics:
    """The completion network's: the mean distances to the true surface and from it, in metres, and their sum."""
    real = batch.real[:, 0]
    terms = chamfer_terms(predicted, batch.pose(batch.on_mesh))
    there, back = (jnp.where(real, term, 0).sum() / mode.sum_over_devices(real.sum()) for term in terms)
    return {"to_surface": there, "from_surface": back, "loss": there + back}


@dataclasses.dataclass(frozen=True)
class CustomLoss:
    """A user's `function(model, world, states)`, which gives its mean over one device's windows."""

    function: Callable[[Model, World, State], Array | Metrics]
    strides: tuple[int, ...]
    frame_rate: float

    def __call__(self, network: Network, world: PackedWorld, states: PackedState, mode: Mode) -> Metrics:
        model = Model(network, self.strides, self.frame_rate, "training", mode.precision, mode=mode)
        made_for = MadeFor(network.kind, self.strides, self.frame_rate, network.limits)
        result = self.function(model, *World.of_windows(world, states, made_for))
        losses = result if isinstance(result, dict) else {"loss": result}
        if "loss" not in losses or any(value is None or jnp.shape(value) for value in losses.values()):
            raise InputError('a loss must return one number, or a dict of numbers that has the key "loss".')
        bodies = world.layout.real.sum()
        return {name: jnp.where(bodies, x * bodies / mode.sum_over_devices(bodies), 0) for name, x in losses.items()}


class TrainState(NamedTuple):
    """All that a run needs to continue. Random draws follow from the seed and `updates`."""

    updates: Int[Array, ""]
    weights: Tensors  # parameters, BatchNorm statistics and constants
    ema: Tensors
    optimizer: optax.OptState
    healthy: Bool[Array, ""]  # false once a loss or gradient was not finite; nothing changes after that
    # The peak. It is data, so that runs which differ in it share a compiled program. Checkpoints do not hold it.
    learning_rate: Float[ArrayLike, ""] = 0.0


@dataclasses.dataclass(frozen=True)
class Trainer:
    kind: type[Network]
    network_config: Any
    losses: Callable[..., Metrics]
    optimizer: Optimizer
    parametrisation: Standard
    teacher_forcing: bool
    freeze_statistics: bool
    ema_decay: float
    precision: Precision
    dropout_rate: float
    seed: int
    scale: Scale | None = None

    def network(self, weights: Tensors) -> Network:
        return self.kind.of(self.network_config, weights).at_scale(self.scale)

    @property
    def learning_rate(self) -> np.float32:
        return np.float32(self.optimizer.learning_rate)

    def _parameters(self, weights: Tensors) -> Tensors:
        return {name: weights[name] for name in self.kind.blank(self.network_config).tensors(nnx.Param)}

    def start(self, weights: Tensors, learning_rate: ArrayLike) -> TrainState:
        optimizer = self.optimizer.transformation().init(self._parameters(weights))
        return TrainState(
            jnp.int32(0), weights, jax.tree.map(jnp.copy, weights), optimizer, jnp.bool(True), learning_rate
        )

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self.start, self.kind.blank(self.network_config).tensors(), self.learning_rate)

    def gradients(
        self, state: TrainState, windows: PackedWindows, axis: str | None = None
    ) -> tuple[Tensors, Metrics, Tensors]:
        """The global batch's gradients and losses, and the weights with their statistics moved on."""
        losses_at = self._objective(state.weights, windows)
        device = 0 if axis is None else jax.lax.axis_index(axis)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), state.updates), device)
        seed = jax.random.bits(key, (2,), jnp.uint32)

        def objective(parameters: Tensors) -> tuple[Array, tuple[Metrics, Tensors]]:
            mode = Mode(self.precision, not self.freeze_statistics, axis, self.dropout_rate, seed)
            losses, network = losses_at(state.weights | parameters, mode)
            return losses["loss"], (losses, network.tensors(nnx.BatchStat))

        gradients, (losses, statistics) = jax.grad(objective, has_aux=True)(self._parameters(state.weights))
        if axis is not None:
            gradients, losses = jax.lax.psum((gradients, losses), axis)
        return gradients, losses, state.weights | statistics

    def _objective(self, start: Tensors, windows: Any) -> Objective:
        world, states = windows.unpack()
        inputs, truth = states.at(slice(-1)), states.at(slice(1, None))
        if not self.teacher_forcing:
            inputs = self._rolled_out(start, world, inputs)

        def losses_at(weights: Tensors, mode: Mode) -> tuple[Metrics, Network]:
            network = self.network(weights)
            step = advance(network, world, context_of(network, world, mode), inputs, mode)
            chex.assert_trees_all_equal_shapes(step.state, truth)
            if isinstance(self.losses, CustomLoss):
                # Of the step above, only the running statistics are kept, and the compiler drops the rest.
                return self.losses(self.network(weights), world, states, mode), network
            step = step if self.teacher_forcing else _with_earlier_gradients(step, world)
            return self.losses(step, truth, world, mode), network

        return losses_at

    def _rolled_out(self, weights: Tensors, world: PackedWorld, states: PackedState) -> PackedState:
        """The first of these states, and the network's own in place of the others."""
        network, first = self.network(weights), states.at(slice(1))
        _, steps = unroll(network, world, first, steps=len(states.centres) - 1, precision=self.precision)
        return jax.tree.map(lambda *both: jnp.concatenate(both), first, steps.state)

    def update(self, state: TrainState, windows: PackedWindows, axis: str | None = None) -> tuple[TrainState, Metrics]:
        return self.apply(state, *self.gradients(state, windows, axis))

    def apply(
        self, state: TrainState, gradients: Tensors, losses: Metrics, weights: Tensors
    ) -> tuple[TrainState, Metrics]:
        """The optimizer's step, on what `gradients` gave."""
        parameters = self._parameters(weights)
        # The optimizer works on each weight over its scale, which by the chain rule multiplies the gradient.
        scales = self.parametrisation.scales(parameters)
        gradients, scaled = _scaled(gradients, scales), _scaled(parameters, {name: 1 / x for name, x in scales.items()})
        recipe = dataclasses.replace(self.optimizer, learning_rate=cast(float, state.learning_rate))
        changes, optimizer = recipe.transformation().update(gradients, state.optimizer, scaled)
        weights = weights | optax.apply_updates(parameters, _scaled(changes, scales))  # type: ignore[operator, arg-type]
        updates = state.updates + 1
        # The average covers the statistics too, and its decay ramps up so that the starting weights soon fade.
        weight = jnp.maximum(1 - self.ema_decay, 9 / (10 + updates))
        ema = jax.tree.map(functools.partial(_blended, weight), state.ema, weights)

        norm = global_norm(gradients)
        healthy = state.healthy & jnp.isfinite(losses["loss"]) & jnp.isfinite(norm)
        moved = TrainState(updates, weights, ema, optimizer, healthy, state.learning_rate)
        kept = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), moved, state)
        metrics = losses | {"gradient_norm": norm, "learning_rate": recipe.learning_rate_at(state.updates)}
        return kept._replace(healthy=healthy), metrics


class CompletionTrainer(Trainer):
    def _objective(self, start: Tensors, windows: SurfaceBatch) -> Objective:
        def losses_at(weights: Tensors, mode: Mode) -> tuple[Metrics, Network]:
            network = cast(Completion, self.network(weights))
            return self.losses(network.surface(*windows[:3], mode), windows, mode), network

        return losses_at


@jax.jit
def _blended(weight: Float[Array, ""], old: Array, new: Array) -> Array:
    return old + weight * (new - old)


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
