"""Which frames are given, which are predicted, and which are scored."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError

STRIDES = (1, 5, 10)
FRAMES = (25, 50, 75, 100, 200, 300, 400)
WARMUP = 4
_SHORTEST_WARMUP = 2


class Poses(NamedTuple):
    """The bodies of all scenes in one list. Entry k is frame k * stride."""

    positions: Float[np.ndarray, "entries bodies 3"]
    quaternions: Float[np.ndarray, "entries bodies 4"]  # wxyz


@dataclasses.dataclass(frozen=True, eq=False)
class EvalCase:
    """One rollout of every scene that is long enough for it, at one stride."""

    stride: int
    warmup: int
    scenes: tuple[int, ...]  # places in the dataset
    recordings: tuple[Recording, ...]

    @classmethod
    def of(cls, dataset: Dataset, stride: int, warmup: int = WARMUP) -> "EvalCase":
        scenes = tuple(index for index, each in enumerate(dataset.recordings) if each.num_frames > warmup * stride)
        return cls(stride, warmup, scenes, tuple(dataset.recordings[index] for index in scenes))

    @functools.cached_property
    def last_entries(self) -> Int[np.ndarray, " scenes"]:
        """Where each scene ends. Nothing after frame 400 is scored, unless the warm-up itself reaches that far."""
        ends = np.array([(recording.num_frames - 1) // self.stride for recording in self.recordings])
        return np.minimum(ends, max(FRAMES[-1] // self.stride, self.warmup))

    @property
    def num_entries(self) -> int:
        return int(self.last_entries.max()) + 1

    @functools.cached_property
    def bodies(self) -> Int[np.ndarray, " scenes"]:
        return np.array([recording.num_bodies for recording in self.recordings])

    @property
    def scored_frames(self) -> list[int]:
        """The benchmark's frames that are predicted, and those at which the shortest and the longest scene end."""
        predicted = range(self.warmup * self.stride, self.num_entries * self.stride, self.stride)
        ends = {int(self.last_entries.min()) * self.stride, predicted[-1]}
        return sorted(ends.union(frame for frame in FRAMES if frame in predicted))

    @functools.cached_property
    def truth(self) -> Poses:
        """NaN after a scene's end."""
        poses = np.full((self.num_entries, self.bodies.sum(), 7), np.nan)
        for recording, own in zip(self.recordings, self.by_scene(poses), strict=True):
            frames = slice(0, self.num_entries * self.stride, self.stride)
            known = np.concatenate([recording.positions[frames], recording.quaternions[frames]], axis=-1)
            own[: len(known)] = known
        return Poses(poses[..., :3], poses[..., 3:])

    def by_scene(self, array: Float[np.ndarray, "entries bodies n"]) -> list[Float[np.ndarray, "entries _ n"]]:
        return np.split(array, np.cumsum(self.bodies)[:-1], axis=1)


def warmup_for(dataset: Dataset, stride: int) -> int:
    """The protocol's four frames, or fewer where they would leave no scene anything to predict."""
    longest = max(recording.num_frames for recording in dataset.recordings)
    return max(_SHORTEST_WARMUP, min(WARMUP, (longest - 1) // stride))


def trials_of(dataset: Dataset, strides: Sequence[int]) -> list[EvalCase]:
    """A trial for each stride that leaves some scene a frame to predict."""
    warmup = warmup_for(dataset, min(strides))
    trials = [trial for stride in strides if (trial := EvalCase.of(dataset, stride, warmup)).scenes]
    if not trials:
        raise InputError(
            f"{dataset.title}: no scene has the {warmup * min(strides) + 1} frames "
            f"that a prediction at stride {min(strides)} needs."
        )
    return trials
