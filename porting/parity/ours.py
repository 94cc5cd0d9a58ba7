"""Our side of the comparison."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jaxtyping import Array, ArrayLike

from porting.keys import to_theirs
from porting.parity.results import LOSSES, ROLLOUT_STEPS, UPDATES, WARMUP_FRAMES, Arrays, Results, Updates
from porting.parity.scenes import Fields
from porting.parity.ties import Choices
from porting.stages import padded_points, teacher_forced
from rigidformer_jax import presets
from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.dynamics.unroll import unroll
from rigidformer_jax.networks.folding import fold
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.model import settings_of
from rigidformer_jax.networks.rigidformer.features import point_features
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.training.recipe import make_trainer
from rigidformer_jax.training.update import Optimizer, Trainer
from rigidformer_jax.world.packed import Bodies, pack, slots_by_scene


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

    def __call__(self, bodies: Bodies, context: Any, previous: Array, current: Array, mode: Mode) -> Array:
        vectors = point_features(bodies, previous, current)[..., :3]
        jax.debug.callback(lambda *both: _Watched.seen.append(np.concatenate(both, -1)), current, vectors, ordered=True)
        return super().__call__(bodies, context, previous, current, mode)


def _rollout(network: RigidFormer, batch: Batch) -> tuple[Arrays, Choices]:
    warmup = min(WARMUP_FRAMES, batch.scenes[0].num_frames)
    start, placement = pack(batch.scenes, slice(warmup - 2, warmup))
    folded = fold(_Watched.of(network.config, network.tensors()), "highest")
    _Watched.seen.clear()
    path = unroll(folded, start, steps=ROLLOUT_STEPS, precision="highest")
    jax.effects_barrier()
    seen = padded_points(np.concatenate(_Watched.seen[:ROLLOUT_STEPS]), batch, placement)
    slots = slots_by_scene(batch.scenes, placement)
    trajectory = Trajectory(batch, warmup, [(path, own) for own in slots])
    result = {"accel": trajectory.anchor_accelerations, "positions": trajectory.obj_positions[:, warmup:]}
    return result, Choices.of(seen[..., :3], seen[..., 3:], batch.point_mask)


@dataclasses.dataclass(frozen=True)
class _KeepingGradient:
    """Leaves the last gradient in the optimizer's state, which saves compiling a second program for it."""

    optimizer: Optimizer

    def rate(self, count: ArrayLike) -> Array:
        return self.optimizer.rate(count)

    def transformation(self) -> optax.GradientTransformation:
        return optax.chain(optax.trace(decay=0.0), self.optimizer.transformation())


_update = jax.jit(Trainer.update, static_argnums=0)


def _updates(network: RigidFormer, batch: Batch) -> Updates:
    config = presets.movi_a()
    config.training.update(precision="highest", dropout=0.0)
    config.model.update(settings_of(network))
    trainer = make_trainer(config, updates_per_epoch=1)
    trainer = dataclasses.replace(trainer, optimizer=_KeepingGradient(trainer.optimizer))
    windows, start = pack(batch.scenes)[0], jax.jit(trainer.start)(network.tensors())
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
