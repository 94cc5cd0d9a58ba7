"""Rolls out users' scenes: checks them, shards them over compiled programs, and gathers the result."""

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from rigidformer_jax.backend import Precision, resolve, rollout_options
from rigidformer_jax.dynamics.advance import unroll
from rigidformer_jax.dynamics.step import check_control, check_starts
from rigidformer_jax.dynamics.trajectory import Path, Trajectory
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.networks.model import Flat, Model
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.checks import MAX_ARRAY_BYTES, MAX_FRAMES, check_limit
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import Sizes
from rigidformer_jax.world.layout import Placement
from rigidformer_jax.world.packed import PackedState, PackedWorld, pack, sizes_of
from rigidformer_jax.world.segments import starts
from rigidformer_jax.world.world import Control

# Rollouts of every length run one compiled scan of this many steps, as often as they need.
CHUNK = 16
# What one program takes on, which keeps its memory to a few GB. A larger scene runs alone.
_MOST_TILES = 8192
_MOST_PAIRS = 2**21
_BYTES_PER_BODY_STEP = 96


class Diverged(InputError):
    """A rollout reached a value that is not finite."""


def rollout(
    model: Model,
    batch: Mapping[str, ArrayLike] | Scene | Sequence[Scene] | Batch,
    num_frames: int,
    warmup_frames: int | None = None,
    *,
    controls: Control | None = None,
) -> Trajectory:
    """Continues scenes, and brings the result to the host.

    Args:
        batch: a `Scene`, a list of them, or a dict of the author's batch fields.
        num_frames: in all, with the warm-up.
        warmup_frames: how many of each scene's first frames are given. All are, by default.
        controls: as for `step`, with a leading axis of steps.

    Returns:
        A mapping of NumPy arrays, such as `positions` [scenes, frames, bodies, 3] in m.

    Raises:
        InputError: if the weights were not trained for a scene or with forces, or the result is not finite.
    """
    batch, shapes = as_batch(batch), model.network.shapes_type
    check_control(controls)
    warmup_frames = _check(model, batch.scenes, num_frames, warmup_frames)
    last_two = slice(warmup_frames - 2, warmup_frames)
    check_starts(model, batch.scenes, last_two)
    steps, precision = num_frames - warmup_frames, resolve(model.precision)
    paths: dict[int, Path] = {}
    for indices in _shards(sizes_of(batch.scenes, paired=shapes.paired)):
        world, state, placement = pack([batch.scenes[index] for index in indices], shapes, last_two)
        network = model.folded(bodies=placement.num_slots)
        path = run_chunks(network, world, state, steps=steps, precision=precision, tuned=model.network.tuned)
        # A rotation that is not finite shows here too, through the floor's lift.
        if not np.isfinite(path.centres).all():
            frame = warmup_frames + np.argwhere(~np.isfinite(path.centres))[0, 0]
            raise Diverged(f"the rollout is not finite from frame {frame} on: the weights cannot handle this input.")
        paths.update(zip(indices, by_scene(path, placement), strict=True))
    return Trajectory(batch, warmup_frames, [paths[index] for index in range(len(paths))])


def _chunk(network: Flat, world: PackedWorld, state: PackedState, precision: Precision) -> tuple[PackedState, tuple]:
    state, steps = unroll(network.unflatten(), world, state, steps=CHUNK, precision=precision)
    return state, (steps.state.centres, steps.state.quaternions, steps.prediction.acceleration)


@functools.cache
def _compiled_chunk(**options: bool | str) -> jax.stages.Wrapped:
    return jax.jit(_chunk, static_argnums=3, compiler_options=options)


def run_chunks(
    network: Flat, world: PackedWorld, state: PackedState, *, steps: int, precision: Precision, tuned: bool = False
) -> Path:
    world, state = jax.device_put((world, state))
    chunk = _compiled_chunk(**rollout_options(precision, bodies=len(world.mass), tuned=tuned))
    chunks = []
    for _ in range(-(-steps // CHUNK)):
        state, arrays = chunk(network, world, state, precision)
        for array in arrays:
            array.copy_to_host_async()
        chunks.append(arrays)
    return Path(*(np.concatenate(arrays)[:steps] for arrays in zip(*chunks, strict=True)))


def by_scene(path: Path, placement: Placement) -> Iterator[Path]:
    counts = placement.sizes.bodies
    for first, count in zip(placement.slot[starts(counts)], counts, strict=True):
        yield Path(*(values[:, first : first + count] for values in path))


def _check(model: Model, scenes: Sequence[Scene], num_frames: int, warmup_frames: int | None) -> int:
    if warmup_frames is None:
        warmup_frames = scenes[0].num_frames
        if any(scene.num_frames != warmup_frames for scene in scenes):
            raise InputError("the scenes have different numbers of frames. Say how many to use, with warmup_frames.")
    if not (isinstance(num_frames, numbers.Integral) and isinstance(warmup_frames, numbers.Integral)):
        raise InputError("num_frames and warmup_frames must be whole numbers.")
    if warmup_frames < 2:
        raise InputError(f"a velocity needs at least 2 frames, but warmup_frames is {warmup_frames}.")
    if num_frames <= warmup_frames:
        raise InputError(f"the {num_frames} frames asked for include the {warmup_frames} given ones. Ask for more.")
    check_limit(num_frames, MAX_FRAMES, "frames")
    bodies = sum(len(scene.bodies) for scene in scenes)
    check_limit(int(num_frames) * bodies * _BYTES_PER_BODY_STEP, MAX_ARRAY_BYTES, "bytes of poses")
    for index, scene in enumerate(scenes):
        with naming(f"scene {index}" if len(scenes) > 1 else ""):
            if scene.num_frames < warmup_frames:
                raise InputError(f"it has {scene.num_frames} frames, fewer than the {warmup_frames} of the warm-up.")
            model.check_timing(scene.stride, scene.frame_rate)
    return int(warmup_frames)


def _shards(sizes: Sizes) -> Iterator[list[int]]:
    """Sets of scenes that run together. Very unequal ones do not, since all would be padded to the largest."""
    tiles, pairs = sizes.scene_tiles, sizes.scene_pairs
    size_class = np.ceil(np.log2(np.maximum(sizes.bodies, 16)))
    for value in np.unique(size_class):
        members = np.flatnonzero(size_class == value)
        parts = np.ceil(max(tiles[members].sum() / _MOST_TILES, pairs[members].sum() / _MOST_PAIRS))
        yield from (shard.tolist() for shard in np.array_split(members, min(int(parts), len(members))))
