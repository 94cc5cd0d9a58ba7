"""Rolls out users' scenes: checks them, shards them over compiled programs, and gathers the result."""

import collections
import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import jax
import numpy as np
from numpy.typing import ArrayLike

from rigidformer_jax.backend import solver_device
from rigidformer_jax.dynamics.chunks import PackedDrive, run_chunks, run_solver, solver_capacity
from rigidformer_jax.dynamics.step import check_starts, read_batch
from rigidformer_jax.dynamics.trajectory import Path, Trajectory
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.garbage import collector_paused
from rigidformer_jax.networks.model import Model
from rigidformer_jax.physics.system import cause_of
from rigidformer_jax.scene.batch import Batch
from rigidformer_jax.scene.checks import MAX_ARRAY_BYTES, MAX_FRAMES, as_array, check_finite, check_limit, shaped
from rigidformer_jax.scene.environment import NO_CONTROL, Control, Drive
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import Sizes, shared_capacity
from rigidformer_jax.world.layout import Placement
from rigidformer_jax.world.packed import pack, sizes_of
from rigidformer_jax.world.segments import starts

# What one program takes on, which keeps its memory to a few GB. A larger scene runs alone.
_MOST_TILES = 8192
_MOST_PAIRS = 2**21
_MOST_BODIES = 2**14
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
    tune: bool = True,
) -> Trajectory:
    """Continues scenes, and brings the result to the host.

    Args:
        batch: a `Scene`, a list of them, or a dict of the author's batch fields.
        num_frames: in all, with the warm-up.
        warmup_frames: how many of each scene's first frames are given. All are, by default.
        controls: as for `step`, with a leading axis of steps, and the bodies scene after scene.
        tune: lets a GPU's compiler look for the fastest kernels. False gives the first result sooner, and slower steps.

    Returns:
        A mapping of NumPy arrays, such as `positions` [scenes, frames, bodies, 3] in m.

    Raises:
        InputError: if the weights were not trained for a scene or with forces, the result is not finite, or
            `hybrid`'s solver passes a limit.
    """
    batch, limits = read_batch(model, batch), model.network.limits
    limits.check_control(controls := batch.controls if controls is None else controls)
    warmup_frames = _check(model, batch.scenes, num_frames, warmup_frames)
    scenes, frames, given = batch.scenes, slice(warmup_frames - 2, warmup_frames), [warmup_frames] * len(batch.scenes)
    if limits.solver:
        scenes = [own if own.num_frames <= warmup_frames else own.cut(slice(warmup_frames)) for own in scenes]
        frames, given = slice(None), [own.num_frames for own in scenes]
    check_starts(model, scenes, frames)
    controls = _checked_controls(controls or NO_CONTROL, batch, {num_frames - count for count in given})
    ends = itertools.accumulate((len(own.bodies) for own in scenes), initial=0)
    drives = [
        Drive(num_frames - count, Control._make(x if x is None else np.asarray(x)[:, first:stop] for x in controls))
        for count, (first, stop) in zip(given, itertools.pairwise(ends), strict=True)
    ]
    paths = run_scenes(model, scenes, frames, drives, tune=tune)
    for index, path in enumerate(paths):
        check_path(path, given[index], f"scene {index}" if len(scenes) > 1 else "the scene")
    return Trajectory(batch, max(given), paths)


@collector_paused()
def run_scenes(
    model: Model, scenes: Sequence[Scene], frames: slice, drives: Sequence[Drive], *, tune: bool
) -> list[Path]:
    """Continues scenes that the model has read and checked, each by its own drive. Paths go to `check_path`."""
    kinds = [(own.gravity, own.floor and own.floor._replace(height=0.0)) if own.is_exact else None for own in scenes]
    paths: dict[int, Path] = {}
    sizes = sizes_of(scenes, paired=model.network.shapes_type.paired)
    with (
        solver_device(jax.tree.leaves(model), bodies=sizes.bodies.sum(), largest=sizes.bodies.max())
        if model.network.limits.solver
        else nullcontext()
    ):
        for shard in _shards(sizes, kinds):
            found = _run(model, [scenes[index] for index in shard], frames, [drives[index] for index in shard], tune)
            paths |= {
                index: path.cut(steps=slice(drives[index].steps)) for index, path in zip(shard, found, strict=True)
            }
    return [paths[index] for index in range(len(scenes))]


def _run(model: Model, scenes: Sequence[Scene], frames: slice, drives: Sequence[Drive], tune: bool) -> Iterator[Path]:
    shapes, solver = model.network.shapes_type, model.network.limits.solver
    capacity = solver_capacity(shared_capacity(sizes_of(scenes, paired=False))) if solver else None
    world, state, placement = pack(scenes, shapes, frames, capacity)
    steps = max(drive.steps for drive in drives)
    if solver:
        path = run_solver(model, world, state, _in_slots(drives, placement), steps=steps)
    else:
        path = run_chunks(model, world, state, steps=steps, tune=tune)
    return by_scene(path, placement)


def _in_slots(drives: Sequence[Drive], placement: Placement) -> PackedDrive:
    steps = [drive.steps for drive in drives]

    def placed(by_scene: Sequence[np.ndarray | None], spare: float = 0) -> np.ndarray | None:
        joined = None
        for values, slots in zip(by_scene, _slots(placement), strict=True):
            if values is not None:
                if joined is None:
                    joined = np.full((max(steps), placement.num_slots, *values.shape[2:]), spare, np.float32)
                joined[: len(values), slots] = values
        return joined

    return PackedDrive(
        Control._make(map(placed, zip(*(drive.controls for drive in drives), strict=True))),
        placed([drive.steering for drive in drives], np.nan),
        np.asarray(placement.in_slots(np.repeat(steps, placement.sizes.bodies)[:, None]), np.int32),
    )


def check_path(path: Path, given: int, name: str) -> None:
    # A rotation that is not finite shows here too, through the floor's lift.
    if np.isfinite(path.centres).all():
        return
    step = np.argwhere(~np.isfinite(path.centres))[0, 0]
    if path.excess is not None:
        raise Diverged(f"on the way to frame {given + step}, {name} {cause_of(path.excess[step].max())}")
    raise Diverged(f"the rollout is not finite from frame {given + step} on: the weights cannot handle this input.")


def _checked_controls(controls: Control, batch: Batch, steps: set[int]) -> Control:
    bodies, checked = sum(len(scene.bodies) for scene in batch.scenes), []
    for name, values in controls._asdict().items():
        if values is not None:
            if len(steps) > 1:
                raise InputError("controls need scenes that all begin in the same frame.")
            values = as_array(values, name)
            # A scene file may hold more than is asked for.
            values = values[: min(steps)] if controls is batch.controls else values
            values = shaped(values, (min(steps), bodies, 3), name)
            check_finite(values, name, "step", "body")
        checked.append(values)
    return Control(*checked)


def by_scene(path: Path, placement: Placement) -> Iterator[Path]:
    return (path.cut(bodies=slots) for slots in _slots(placement))


def _slots(placement: Placement) -> Iterator[slice]:
    """Those of each scene."""
    counts = placement.sizes.bodies
    return (slice(first, first + count) for first, count in zip(placement.slot[starts(counts)], counts, strict=True))


def _check(model: Model, scenes: Sequence[Scene], num_frames: int, warmup_frames: int | None) -> int:
    # A solver has a starting pose as one frame, which stands for two wherever frames are counted.
    frames = [max(2, scene.num_frames) for scene in scenes]
    if warmup_frames is None:
        warmup_frames = max(scene.num_frames for scene in scenes)
        if len(set(frames)) > 1:
            raise InputError("the scenes have different numbers of frames. Say how many to use, with warmup_frames.")
    if not (isinstance(num_frames, numbers.Integral) and isinstance(warmup_frames, numbers.Integral)):
        raise InputError("num_frames and warmup_frames must be whole numbers.")
    if warmup_frames < 2 - all(scene.is_exact and scene.bodies[0].velocities is not None for scene in scenes):
        raise InputError(f"a velocity needs at least 2 frames, but warmup_frames is {warmup_frames}.")
    if num_frames <= warmup_frames:
        raise InputError(f"the {num_frames} frames asked for include the {warmup_frames} given ones. Ask for more.")
    check_limit(num_frames, MAX_FRAMES, "frames")
    bodies = sum(len(scene.bodies) for scene in scenes)
    check_limit(int(num_frames) * bodies * _BYTES_PER_BODY_STEP, MAX_ARRAY_BYTES, "bytes of poses")
    for index, scene in enumerate(scenes):
        with naming(f"scene {index}" if len(scenes) > 1 else ""):
            if frames[index] < warmup_frames:
                raise InputError(f"it has {scene.num_frames} frames, fewer than the {warmup_frames} of the warm-up.")
            model.check_timing(scene.stride, scene.frame_rate)
    return int(warmup_frames)


def _shards(sizes: Sizes, kinds: Sequence[Hashable]) -> Iterator[list[int]]:
    """Scenes of one kind that run together. Very unequal ones do not, as all would be padded to the largest."""
    tiles, pairs = sizes.scene_tiles, sizes.scene_pairs
    sets = collections.defaultdict(list)
    for index, key in enumerate(zip(np.ceil(np.log2(np.maximum(sizes.bodies, 16))).tolist(), kinds, strict=True)):
        sets[key].append(index)
    for (_, kind), members in sets.items():
        # A solver's memory goes with its bodies, and not with their points.
        load = max(tiles[members].sum() / _MOST_TILES, pairs[members].sum() / _MOST_PAIRS)
        parts = np.ceil(load if kind is None else sizes.bodies[members].sum() / _MOST_BODIES)
        yield from (shard.tolist() for shard in np.array_split(members, min(int(parts), len(members))))
