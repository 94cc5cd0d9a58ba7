"""Our side of the comparison."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np
import optax

from porting.keys import to_theirs
from porting.parity.results import LOSSES, ROLLOUT_STEPS, UPDATES, WARMUP_FRAMES, Arrays, Results, Updates
from porting.parity.scenes import Fields
from porting.parity.ties import Choices
from porting.stages import GivenWindows, padded_points, teacher_forced
from rigidformer_jax import presets
from rigidformer_jax.dynamics.advance import Step
from rigidformer_jax.dynamics.chunks import run_chunks
from rigidformer_jax.dynamics.rollout import by_scene
from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.networks.model import Model, settings_of
from rigidformer_jax.networks.network import Mode, Prediction
from rigidformer_jax.networks.rigidformer.network import Context, RigidFormer
from rigidformer_jax.networks.rigidformer.points import Points, point_inputs
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.training.optimizer import AdamWRecipe
from rigidformer_jax.training.recipe import make_trainer
from rigidformer_jax.training.update import Metrics, Trainer, huber_losses
from rigidformer_jax.world.packed import PackedState, PackedWorld, pack


def run_ours(network: RigidFormer, fields: Fields) -> tuple[Results, Choices, Choices]:
    """The results, and the obstacles chosen from the true frames and during the rollout."""
    batch = as_batch(fields)
    stages = teacher_forced(network, fields)
    forced = Choices.of(fields["obj_positions"][:, 1:-1], stages["features"][..., :3], batch.point_mask)
    rollout, free = _rollout(network, batch)
    return Results(stages, rollout, _updates(network, batch)), forced, free


class _Watched(RigidFormer):
    """Reports its choices from inside the scan. Searching again afterwards could decide a tie the other way."""

    seen: ClassVar[list[np.ndarray]] = []

    def __call__(self, world: PackedWorld[Points], context: Context, state: PackedState, mode: Mode) -> Prediction:
        vectors, *_, points = point_inputs(world, state)
        jax.debug.callback(lambda *both: _Watched.seen.append(np.concatenate(both, -1)), points, vectors, ordered=True)
        return super().__call__(world, context, state, mode)


def _rollout(network: RigidFormer, batch: Batch) -> tuple[Arrays, Choices]:
    warmup = min(WARMUP_FRAMES, batch.scenes[0].num_frames)
    world, state, placement = pack(batch.scenes, Points, slice(warmup - 2, warmup))
    model = Model(_Watched.of(network.config, network.tensors()), (), 0, "parity", "highest")
    _Watched.seen.clear()
    path = run_chunks(model, world, state, steps=ROLLOUT_STEPS)
    jax.effects_barrier()
    seen = padded_points(np.concatenate(_Watched.seen[:ROLLOUT_STEPS]), batch, placement)
    trajectory = Trajectory(batch, warmup, list(by_scene(path, placement)))
    result = {"accel": trajectory.anchor_accelerations, "positions": trajectory.obj_positions[:, warmup:]}
    return result, Choices.of(seen[..., :3], seen[..., 3:], batch.point_mask)


class _KeepingGradient(AdamWRecipe):
    """Leaves the last gradient in the optimizer's state, which saves compiling a second program for it."""

    def transformation(self) -> optax.GradientTransformation:
        return optax.chain(optax.trace(decay=0.0), super().transformation())


def _losses_on_given_points(step: Step, truth: PackedState, world: PackedWorld, mode: Mode) -> Metrics:
    """Our loss, with the rounding that the author's gets from adding small steps to positions in float32."""
    anchors = world.shapes.tiles.at_anchors(world.shapes.frames)
    free = world.stride**2 * step.prediction.acceleration + 2 * anchors[1:-1] - anchors[:-2]
    difference = jax.lax.stop_gradient((free - anchors[2:]) - (step.free - world.anchor_steps(truth)))
    limit = 8 * np.finfo(np.float32).eps * abs(anchors).max()  # Anything larger would be a fault of ours.
    rounding = difference.clip(-limit, limit)
    return huber_losses(step._replace(free=step.free + rounding, rigid=step.rigid + rounding), truth, world, mode)


_update = jax.jit(Trainer.update, static_argnums=0)


def _updates(network: RigidFormer, batch: Batch) -> Updates:
    config = presets.movi_a()
    config.training.update(precision="highest", dropout=0.0)
    config.model.update(settings_of(network))
    trainer = make_trainer(config, updates_per_epoch=1)
    trainer = dataclasses.replace(
        trainer, losses=_losses_on_given_points, optimizer=_KeepingGradient(**vars(trainer.optimizer))
    )
    windows, start = GivenWindows.of(batch)[0], jax.jit(trainer.start)(network.tensors(), trainer.learning_rate)
    state, metrics = _update(trainer, start, windows)
    gradient, history = state.optimizer[0].trace, [metrics]
    for _ in range(UPDATES - 1):
        state, metrics = _update(trainer, state, windows)
        history.append(metrics)
    weights, ema = (
        to_theirs({name: np.asarray(tensors[name]) - np.asarray(first) for name, first in start.weights.items()})
        for tensors in (state.weights, state.ema)
    )
    return Updates(
        np.array([[metrics[name] for name in LOSSES] for metrics in history]),
        np.array([metrics["gradient_norm"] for metrics in history]),
        np.array([metrics["learning_rate"] for metrics in history]),
        to_theirs(gradient),
        weights,
        ema,
    )
