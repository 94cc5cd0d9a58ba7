"""Rolls out users' scenes: checks them, shares them out over compiled programs, and gathers the result."""

import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.dynamics.unroll import Path, unroll
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.precision import resolve
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.checks import MAX_ARRAY_BYTES, MAX_FRAMES, check_limit
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import Sizes
from rigidformer_jax.world.packed import sizes_of, slots_by_scene

# What one program takes on, which keeps its memory to a few GB. A larger scene runs alone.
_MOST_TILES = 8192
_MOST_PAIRS = 2**21
_BYTES_PER_BODY_STEP = 96


class Diverged(InputError):
    """A rollout reached a value that is not finite."""


def rollout(
    model: Model,
    batch: Mapping[str, Any] | Scene | Sequence[Scene] | Batch,
    num_frames: int,
    warmup_frames: int | None = None,
) -> Trajectory:
    """Continues each scene from its first `warmup_frames` frames, by default all of them, to `num_frames` in all.

    `batch` is a `Scene`, a list of them, or a dict of the author's batch fields.
    """
    batch = as_batch(batch)
    warmup_frames = _check(model, batch.scenes, num_frames, warmup_frames)
    last_two = slice(warmup_frames - 2, warmup_frames)
    check_starts(model, batch.scenes, last_two)
    paths: dict[int, tuple[Path, np.ndarray]] = {}
    for indices in _shares(sizes_of(batch.scenes, paired=model.network.searches_points)):
        scenes = [batch.scenes[index] for index in indices]
        start, placement = model.pack(scenes, last_two)
        network = model.folded(bodies=len(start.layout.points))
        path = unroll(network, start, steps=num_frames - warmup_frames, precision=resolve(model.precision))
        # A rotation that is not finite shows here too, through the floor's lift.
        if not np.isfinite(path.pose.translation).all():
            frame = warmup_frames + np.argwhere(~np.isfinite(path.pose.translation))[0, 0]
            raise Diverged(f"the rollout is not finite from frame {frame} on: the weights cannot handle this input.")
        slots = slots_by_scene(scenes, placement)
        paths.update(zip(indices, ((path, own) for own in slots), strict=True))
    return Trajectory(batch, warmup_frames, [paths[index] for index in range(len(paths))])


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


def check_starts(model: Model, scenes: Sequence[Scene], frames: slice) -> None:
    """Checks the two frames that a rollout starts from. One warning tells of all overlaps that the network accepts."""
    overlaps = []
    for index, scene in enumerate(scenes):
        # Checks look at a scene's end. One that needs no cut remembers its overlap for the next rollout.
        start = scene if frames.stop in (None, scene.num_frames) else scene.cut(frames)
        name = f"scene {index}" if len(scenes) > 1 else ""
        with naming(name):
            model.check(start)
        if start.overlap:
            overlaps.append(f"{name}: {start.overlap}" if name else start.overlap)
    if overlaps:
        others = f" {len(overlaps)} of the {len(scenes)} scenes start with an overlap." if len(overlaps) > 1 else ""
        warnings.warn(f"{overlaps[0]} The motion that follows is not physical.{others}", stacklevel=3)


def _shares(sizes: Sizes) -> Iterator[list[int]]:
    """Sets of scenes that run together. Very unequal ones do not, since all would be padded to the largest."""
    tiles, pairs = sizes.scene_tiles, sizes.scene_pairs
    size_class = np.ceil(np.log2(np.maximum(sizes.bodies, 16)))
    for value in np.unique(size_class):
        members = np.flatnonzero(size_class == value)
        parts = np.ceil(max(tiles[members].sum() / _MOST_TILES, pairs[members].sum() / _MOST_PAIRS))
        yield from (share.tolist() for share in np.array_split(members, min(int(parts), len(members))))
