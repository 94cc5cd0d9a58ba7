"""Training windows. Each depends only on the seed, the update and its place in the batch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.tracks import Tracks, check_strides, choose
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.pose import UP, Pose, rotation_from_vector, rotation_from_wxyz, times
from rigidformer_jax.scene.capacity import Capacity, Sizes
from rigidformer_jax.scene.layout import Layout
from rigidformer_jax.scene.packed import Bodies, PackedFrames
from rigidformer_jax.scene.placement import place
from rigidformer_jax.scene.runs import counting, starts

_ANGLE_STEP = 5  # degrees


@dataclasses.dataclass(frozen=True)
class WindowSettings:
    """The `windows` section of a config."""

    frames: int
    strides: tuple[int, ...]
    stride_weights: tuple[float, ...]
    skip_first_frames: int
    rotation_probability: float
    permutation_probability: float

    def __post_init__(self) -> None:
        if self.frames < 3 or self.skip_first_frames < 0:
            raise InputError("windows.frames must be 3 or more, and windows.skip_first_frames not negative.")
        check_strides(self.strides, self.stride_weights)


class Draw(NamedTuple):
    """The random choices for some windows."""

    scene: Int[np.ndarray, " windows"]
    start: Int[np.ndarray, " windows"]
    stride: Int[np.ndarray, " windows"]
    angle: Float[np.ndarray, " windows"]  # about the world's z axis
    body_keys: Float[np.ndarray, "windows bodies"]  # bodies are sorted by these


class PosedWindows(NamedTuple):
    """Windows as shapes and poses. Their points are computed on the device, which spares the host and the bus."""

    layout: Layout
    properties: Float[Data, "O 3"]
    shapes: Float[Data, "K P 3"]
    poses: Float[Data, "O 1+frames 7"]  # position and wxyz: the scene's frame 0, then the window
    angle: Float[Data, " O"]

    def unpack(self) -> tuple[Bodies, Float[Array, "frames K P 3"]]:
        poses = self.poses.swapaxes(0, 1)
        pose = Pose(rotation_from_wxyz(jnp.where(self.layout.real[:, None], poses[..., 3:], 1)), poses[..., :3])
        turn = rotation_from_vector(self.angle[None, :, None] * UP)
        pose = Pose(times(turn, pose.rotation), times(turn, pose.translation[..., None])[..., 0])
        points = Pose(*map(self.layout.to_tiles, pose)).apply(self.shapes)
        return PackedFrames(self.layout, self.properties, points[0], points[1:]).unpack()


class WindowSampler:
    """Draws and packs the author's training windows."""

    def __init__(self, datasets: Sequence[Dataset], settings: WindowSettings, *, batch_size: int, seed: int) -> None:
        self.settings, self.batch_size, self._seed = settings, batch_size, seed
        recordings = [recording for dataset in datasets for recording in dataset.recordings]
        least = settings.skip_first_frames + (settings.frames - 1) * max(settings.strides) + 1
        self._tracks = Tracks(recordings, least_frames=least)
        self._appearances = self._tracks.frames - settings.skip_first_frames - settings.frames + 1
        self.updates_per_epoch = int(self._appearances.sum()) // batch_size
        if self.updates_per_epoch == 0:
            raise InputError(
                f"the dataset has only {self._appearances.sum()} windows. Lower config.training.batch_size."
            )

        shapes = [
            (size * dataset.meshes[shape].vertices[order]).astype(np.float32)
            for dataset in datasets
            for recording, orders in zip(dataset.recordings, dataset.point_orders, strict=True)
            for shape, size, order in zip(recording.shape, recording.size, orders, strict=True)
        ]
        self.sizes = Sizes(self._tracks.bodies, np.array([len(each) for each in shapes]))
        self._shapes, self._first_point = np.concatenate(shapes), starts(self.sizes.points)
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled_scenes)

    def _shuffled_scenes(self, epoch: int) -> Int[np.ndarray, " samples"]:
        scenes = np.repeat(np.arange(len(self._tracks.frames)), self._appearances)
        return np.random.default_rng([self._seed, 0, epoch]).permutation(scenes)

    def draw(self, update: int) -> Draw:
        """The global batch of an update, counted from 0."""
        settings, (epoch, number) = self.settings, divmod(update, self.updates_per_epoch)
        scene = self._epoch(epoch)[number * self.batch_size :][: self.batch_size]
        uniform = np.random.default_rng([self._seed, 1, update]).random((len(scene), 5 + self.sizes.bodies.max()))
        for_stride, for_start, turned, for_angle, permuted = uniform.T[:5]
        stride = np.array(settings.strides)[choose(settings.stride_weights, for_stride)]
        choices = self._tracks.frames[scene] - (settings.frames - 1) * stride - settings.skip_first_frames
        degrees = _ANGLE_STEP * (1 + np.floor(for_angle * (360 // _ANGLE_STEP - 1)))
        return Draw(
            scene=scene,
            start=settings.skip_first_frames + (for_start * choices).astype(int),
            stride=stride,
            angle=np.radians(degrees) * (turned < settings.rotation_probability),
            body_keys=uniform[:, 5:] * (permuted < settings.permutation_probability)[:, None],
        )

    def pack(self, draw: Draw, capacity: Capacity) -> PosedWindows:
        counts = self.sizes.bodies[draw.scene]
        window, number = np.repeat(np.arange(len(counts)), counts), counting(counts)
        bodies = (
            self._tracks.first_body[draw.scene][window] + number[np.lexsort((draw.body_keys[window, number], window))]
        )
        placement = place(Sizes(counts, self.sizes.points[bodies]), draw.stride, capacity)
        frames = draw.start[:, None] + draw.stride[:, None] * np.arange(self.settings.frames)
        poses = self._tracks.poses(bodies, np.pad(frames, [(0, 0), (1, 0)])[window])
        return PosedWindows(
            layout=placement.layout,
            properties=placement.in_slots(self._tracks.properties[bodies]),
            shapes=placement.in_tiles(self._shapes, self._first_point[bodies]),
            poses=placement.in_slots(poses),
            angle=placement.in_slots(draw.angle[window]),
        )
