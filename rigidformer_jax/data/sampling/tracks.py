"""What samplers and packers share: all bodies of many recordings in flat lists, so that a batch is a few gathers."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import UP
from rigidformer_jax.geometry.solid import Solid, solid_of_mesh
from rigidformer_jax.world.segments import starts


class Windows(NamedTuple):
    """Some frames of some scenes, with one row for each window."""

    scene: Int[np.ndarray, " windows"]
    start: Int[np.ndarray, " windows"]
    stride: Int[np.ndarray, " windows"]
    bodies: Int[np.ndarray, "windows bodies"]  # in the numbering of `Tracks`
    present: Bool[np.ndarray, "windows bodies"]
    positions: Float[np.ndarray, "windows bodies 1+frames 3"]  # the scene's frame 0, then the window
    quaternions: Float[np.ndarray, "windows bodies 1+frames 4"]
    # These two act on the posed bodies, in this order.
    mirror: Float[np.ndarray, " windows"]  # 1 or -1, for x
    angle: Float[np.ndarray, " windows"]  # about the world's z axis

    @property
    def frames(self) -> Int[np.ndarray, "windows frames"]:
        return self.start[:, None] + self.stride[:, None] * np.arange(self.positions.shape[2] - 1)

    def split(self, count: int) -> list["Windows"]:
        """Consecutive shards, whose sizes differ by one at most."""
        return [Windows(*fields) for fields in zip(*(np.array_split(field, count) for field in self), strict=True)]


class Sampler(Protocol):
    batch_size: int
    updates_per_epoch: int

    def draw(self, update: int) -> Windows:
        """The global batch of an update, counted from 0."""


class Tracks:
    """Scenes are numbered dataset after dataset, and bodies scene after scene."""

    def __init__(self, datasets: Sequence[Dataset], *, partial: bool = False) -> None:
        """With `partial`, the meshes are the points of partial views, which are in farthest-point order already."""
        self.datasets, self.partial = datasets, partial
        self.recordings = recordings = [recording for dataset in datasets for recording in dataset.recordings]
        self.frames = np.array([recording.num_frames for recording in recordings])
        self.frame_rate = datasets[0].frame_rate
        self.fall = np.array([recording.gravity for recording in recordings]) / self.frame_rate**2  # m/frame²
        self.bodies = np.array([recording.num_bodies for recording in recordings])
        self.first_body = starts(self.bodies)
        self.size, self.mass, self.friction, self.restitution = (
            np.concatenate([getattr(recording, name) for recording in recordings])
            for name in ("size", "mass", "friction", "restitution")
        )
        of_body = [each.meshes[shape] for each in datasets for r in each.recordings for shape in r.shape]
        numbers = {mesh: number for number, mesh in enumerate(dict.fromkeys(of_body))}
        self.meshes, self.mesh = list(numbers), np.array([numbers[mesh] for mesh in of_body])
        # Heights are from the floor.
        self._positions = self.joined(each.positions - each.floor.height * UP for each in recordings)
        self._quaternions = self.joined(each.quaternions for each in recordings)
        self._last_frame = np.repeat(self.frames, self.bodies) - 1
        self._first_pose = starts(self._last_frame + 1)

    @functools.cached_property
    def solids(self) -> list[Solid]:
        return [solid_of_mesh(mesh) for mesh in self.meshes]

    @functools.cached_property
    def radius(self) -> Float[np.ndarray, " bodies"]:
        return np.array([solid.radius for solid in self.solids], np.float32)[self.mesh] * self.size

    @functools.cached_property
    def length(self) -> Float[np.ndarray, " bodies"]:
        """The longest side."""
        return np.array([solid.sides[-1] for solid in self.solids])[self.mesh] * self.size

    @staticmethod
    def joined(tracks: Iterable[Float[np.ndarray, "frames bodies n"]]) -> Float[np.ndarray, "poses n"]:
        """One for each recording, in the order that `index` counts."""
        return np.concatenate([track.swapaxes(0, 1).reshape(-1, track.shape[-1]) for track in tracks])

    def index(
        self, bodies: Int[np.ndarray, "n bodies"], frames: Int[np.ndarray, "n f"]
    ) -> Int[np.ndarray, "n bodies f"]:
        """A frame outside a recording counts as its first or last."""
        return self._first_pose[bodies, None] + frames.clip(0, self._last_frame[bodies[:, :1]])[:, None]

    def check_length(self, frames: int) -> None:
        if self.frames.min() < frames:
            shortest = self.recordings[int(self.frames.argmin())]
            raise InputError(
                f"{shortest.name} has {shortest.num_frames} frames, but a window at the longest stride needs {frames}. "
                "Use fewer frames or shorter strides, as with --config.windows.strides=1 "
                "--config.windows.stride_weights=1 in training."
            )

    def poses(
        self, bodies: Int[np.ndarray, "n bodies"], frames: Int[np.ndarray, "n f"]
    ) -> tuple[Float[np.ndarray, "n bodies f 3"], Float[np.ndarray, "n bodies f 4"]]:
        index = self.index(bodies, frames)
        return self._positions.take(index, axis=0), self._quaternions.take(index, axis=0)

    def windows(
        self,
        scene: Int[np.ndarray, " windows"],
        start: Int[np.ndarray, " windows"],
        stride: Int[np.ndarray, " windows"],
        *,
        frames: int,
        keys: Float[np.ndarray, "windows bodies"] | float = 0,
    ) -> Windows:
        """The windows as they were recorded, with their bodies sorted by `keys`. Spare places repeat a body."""
        present = np.arange(self.bodies.max()) < self.bodies[scene, None]
        bodies = self.first_body[scene, None] + present * np.where(present, keys, np.inf).argsort(kind="stable")
        numbers = np.pad(start[:, None] + stride[:, None] * np.arange(frames), [(0, 0), (1, 0)])
        ones = np.ones(len(scene))
        return Windows(scene, start, stride, bodies, present, *self.poses(bodies, numbers), ones, 0 * ones)
