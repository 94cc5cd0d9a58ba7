"""Windows that are rolled out from their first state, with the forces and kinematic paths that were recorded."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.ndimage import maximum_filter1d

from rigidformer_jax.data.sampling.packing import PackedWindows, Packer
from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.data.scenes import start_frames
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.scene.environment import Control
from rigidformer_jax.world.capacity import Capacity
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.packed import PackedState, PackedWorld
from rigidformer_jax.world.segments import starts

# An epoch predicts each recorded step about so often. Few recordings are soon overfitted, and many need no more time.
_PASSES, _UPDATES_PER_EPOCH = 5, (25, 50)


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    """The `windows` section of a config. `configs/finetune.py` explains each key."""

    steps: int
    stride: int
    start_share: float


class RolloutSampler:
    """Draws windows in proportion to how far their bodies move. One that outlasts its recording ends with it.

    A batch is one world, so its recordings have the same gravity and floor coefficients.
    """

    def __init__(self, tracks: Tracks, settings: RolloutSettings, *, batch_size: int, seed: int, solver: bool) -> None:
        self._tracks, self._stride, self.batch_size, self._seed = tracks, settings.stride, batch_size, seed
        self._solver = solver
        # Unless a solver has the recorded ones, velocities need a frame before the first.
        lead = start_frames(tracks.recordings) - 1 if solver else settings.stride
        if tracks.frames.max() <= lead + settings.stride:
            raise InputError(f"no recording has the {lead + settings.stride + 1} frames that a rollout needs.")
        self.steps = min(settings.steps, (int(tracks.frames.max()) - 1 - lead) // settings.stride)

        groups = collections.defaultdict(list)
        for scene, recording in enumerate(tracks.recordings):
            first = np.arange(lead, recording.num_frames - settings.stride)
            if len(first) and not recording.is_kinematic.all():
                way = self._way(scene)
                weight = way[np.minimum(first + self.steps * settings.stride, len(way) - 1)] - way[first] + 1e-6
                weight = (1 - settings.start_share) * weight + settings.start_share * weight.sum() * (first == lead)
                groups[recording.gravity, recording.floor[1:]].append((0 * first + scene, first, weight))
        if not groups:
            raise InputError("no recording has a body that is not kinematic.")
        self._groups = [_Starts(*map(np.concatenate, zip(*group, strict=True))) for group in groups.values()]
        self._totals = [np.cumsum(group.weight) for group in self._groups]
        one_pass = sum(map(len, self._totals)) / (batch_size * self.steps * settings.stride)
        self.updates_per_epoch = int(np.clip(25 * round(_PASSES * one_pass / 25), *_UPDATES_PER_EPOCH))

    def _way(self, scene: int) -> Float[np.ndarray, " frames"]:
        """How far the free bodies have moved and turned by each frame, in sizes and radians."""
        tracks, recording = self._tracks, self._tracks.recordings[scene]
        length = tracks.length[tracks.first_body[scene] :][: recording.num_bodies]
        moved = np.linalg.norm(np.diff(recording.positions, axis=0), axis=-1) / length
        turned = 2 * np.arccos(np.minimum(abs((recording.quaternions[1:] * recording.quaternions[:-1]).sum(-1)), 1))
        return np.cumsum(np.pad((moved + turned)[:, ~recording.is_kinematic].mean(axis=1, dtype=float), (1, 0)))

    def draw(self, update: int) -> Windows:
        random, sums = np.random.default_rng([self._seed, 1, update]), np.array([each[-1] for each in self._totals])
        group = random.choice(len(sums), p=sums / sums.sum())
        chosen = np.searchsorted(self._totals[group], sums[group] * random.random(self.batch_size))
        windows = self.at(self._groups[group].scene[chosen], self._groups[group].first[chosen])
        if self._solver:  # It is the same at every heading.
            return windows
        angle, mirror = random.uniform(0, 2 * np.pi, len(chosen)), random.choice([-1, 1], len(chosen))
        return windows._replace(angle=angle, mirror=mirror)

    def covering(self, spacing: int, *, most: int) -> list[Windows]:
        """For each environment, windows that begin `spacing` steps apart. Of over `most`, those that move far stay."""
        tracks = self._tracks
        is_clear, first_frame = np.concatenate([*map(self._is_clear, tracks.recordings)]), starts(tracks.frames)
        on_grid = [(group.first - group.first[0]) % (spacing * self._stride) == 0 for group in self._groups]
        weight = np.concatenate(
            [
                group.weight * own * is_clear[first_frame[group.scene] + group.first]
                for group, own in zip(self._groups, on_grid, strict=True)
            ]
        )
        if not weight.any():
            raise InputError("the recordings are too short: every window would begin at an impact.")
        random, count = np.random.default_rng(self._seed), min(most, int(np.count_nonzero(weight)))
        chosen = np.isin(np.arange(len(weight)), random.choice(len(weight), count, False, weight / weight.sum()))
        groups = zip(self._groups, np.split(chosen, np.cumsum([len(own) for own in on_grid])[:-1]), strict=True)
        return [self.at(group.scene[own], group.first[own]) for group, own in groups if own.any()]

    def _is_clear(self, recording: Recording) -> Bool[np.ndarray, " frames"]:
        """False where a velocity would be estimated across an impact."""
        if recording.velocities is not None:
            return np.ones(recording.num_frames, bool)
        jolt = np.linalg.norm(np.diff(recording.positions, 2, axis=0), axis=-1).max(axis=1) * recording.frame_rate**2
        is_impact = np.pad(jolt > max(3 * np.linalg.norm(recording.gravity), 5 * np.median(jolt)), 1)
        return ~maximum_filter1d(is_impact, 2 * self._stride - 1)

    def at(self, scene: Int[np.ndarray, " windows"], first: Int[np.ndarray, " windows"]) -> Windows:
        """`first` is the frame of the first state."""
        return self._tracks.windows(scene, first - self._stride, 0 * scene + self._stride, frames=self.steps + 2)


class _Starts(NamedTuple):
    scene: Int[np.ndarray, " starts"]
    first: Int[np.ndarray, " starts"]
    weight: Float[np.ndarray, " starts"]


class Rollouts(NamedTuple):
    """Windows, with what drives and scores each body slot."""

    windows: PackedWindows
    left: Int[Array, "steps O 1"]  # how many recorded steps are left before each
    size: Float[Array, " O"]  # the longest side
    weight: Float[Array, " O"]  # sums to 1 over each window's free bodies
    controls: Control  # with a leading axis of steps
    kinematic: Float[Array, " O"] | None  # 1 for a body that follows its recorded path

    def unpack(self) -> tuple[PackedWorld, PackedState]:
        return self.windows.unpack()


class RolloutPacker(Packer):
    """Adds to what a network's own `packer` gives."""

    def __init__(self, packer: Packer) -> None:
        super().__init__(tracks := packer.tracks)
        self._packer, self.sizes = packer, packer.sizes
        self._free = ~np.concatenate([recording.is_kinematic for recording in tracks.recordings])
        self._loads = [self._summed(name) for name in Control._fields]

    def _summed(self, name: str) -> Float[np.ndarray, "poses 3"] | None:
        """The forces or torques before each frame, added up. Their mean over a step is then a difference."""
        tracks = self.tracks
        if not any(np.any(getattr(recording, name)) for recording in tracks.recordings):
            return None
        given = ((getattr(each, name), each.positions) for each in tracks.recordings)
        loads = (np.zeros(like.shape) if load is None else load for load, like in given)
        return tracks.joined(np.cumsum(load, axis=0, dtype=float) - load for load in loads)

    def pack(self, windows: Windows, capacity: Capacity) -> Rollouts:
        tracks, placement = self.tracks, Placement.of(self.sizes_of(windows), windows.stride, capacity)
        (row, _), bodies, place = np.nonzero(windows.present), windows.bodies[windows.present], placement.in_slots
        frames, free = windows.frames[:, 1:], self._free[bodies]
        steps = (frames[:, 1:] < tracks.frames[windows.scene, None]).sum(axis=1)
        poses, stride = tracks.index(windows.bodies, frames)[windows.present], windows.stride[row, None, None]
        controls = Control._make(
            None if summed is None else place(np.diff(summed[poses], axis=1) / stride).swapaxes(0, 1)
            for summed in self._loads
        )
        left = np.asarray(place(steps[row, None]) - np.arange(frames.shape[1] - 1)[:, None, None], np.int32)
        return Rollouts(
            self._packer.pack(windows, capacity),
            on_host(left),
            place(tracks.length[bodies], 1),
            place(free / np.bincount(row, free)[row]),
            controls,
            None if self._free.all() else place(~free),
        )
