"""Single steps for the compact network, drawn mostly from the moments when bodies hit something."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.tracks import Tracks, check_strides, choose
from rigidformer_jax.engines.recording import GRAVITY, Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.pose import UP, Pose, rotation_from_vector, rotation_from_wxyz, times
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.scene.body import point_order
from rigidformer_jax.scene.capacity import TILE, Capacity, Sizes
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.layout import Layout
from rigidformer_jax.scene.packed import Bodies
from rigidformer_jax.scene.placement import seat
from rigidformer_jax.scene.runs import counting, filled, starts
from rigidformer_jax.scene.solids import Parts, Shapes, Solids, principal
from rigidformer_jax.scene.units import FRAME_RATE

# In metres per frame squared, off gravity: a body that is hit, and one that is touched.
_IMPACT, _TOUCH = 7e-4, 2e-5
# In metres per frame.
_RESTING, _JITTER = 1e-4, 5e-5
# Of the samples: near an impact between two bodies, near any impact, and anywhere.
_MOMENT_SHARES = (0.45, 0.25, 0.3)


@dataclasses.dataclass(frozen=True)
class StepSettings:
    """The `windows` section of a compact config."""

    strides: tuple[int, ...]
    stride_weights: tuple[float, ...]
    dataset_weights: tuple[float, ...]
    disturbed_share: float  # of the samples, in which bodies at rest are disturbed

    def __post_init__(self) -> None:
        check_strides(self.strides, self.stride_weights)
        if min(self.dataset_weights) <= 0 or not 0 <= self.disturbed_share <= 1:
            raise InputError("windows.dataset_weights must be positive, and windows.disturbed_share a share.")


class StepDraw(NamedTuple):
    scene: Int[np.ndarray, " samples"]
    start: Int[np.ndarray, " samples"]
    stride: Int[np.ndarray, " samples"]
    angle: Float[np.ndarray, " samples"]
    mirror: Float[np.ndarray, " samples"]  # 1 or -1, for x
    # These two act on bodies at rest.
    jitter: Float[np.ndarray, "samples bodies 6"]  # of the first frame: a shift, and a turn measured at the radius
    squash: Float[np.ndarray, "samples 3"]  # the share of its height that a body's centre loses in each frame


class PosedSteps(NamedTuple):
    """Three frames of anchors. Shapes are looked up, scaled and posed on the device."""

    stride: Float[Data, "G S"]
    scene: Int[Data, "G L"]
    shape: Int[Data, " O"]
    values: Float[Data, "O 33"]  # properties, size, angle, mirror, jitter, and three poses
    parts: Parts
    library_part: Int[Data, " N"]
    library: tuple[Shapes, Float[Data, "shapes 4 3"], Float[Data, "parts 64 3"]]

    def unpack(self) -> tuple[Bodies, Float[Array, "3 O 4 3"]]:
        layout = Layout.of_anchors(self.stride, self.scene)
        properties, size, angle, mirror, jitter, poses = jnp.split(self.values, [3, 4, 5, 6, 12], axis=-1)
        library, mesh_anchors, corners = self.library
        anchors, spread, volume, radius = (x[self.shape] for x in library)
        flip = jnp.concatenate([mirror, jnp.ones((len(mirror), 2))], axis=-1)[:, None]
        scale = size[:, None] * flip
        shapes = Shapes(anchors * scale, spread * size**2, volume * size[:, 0] ** 3, radius * size[:, 0])
        solids = Solids(shapes, self.parts, corners[self.library_part] * scale[self.parts.owner])

        poses = poses.reshape(-1, 3, 7).swapaxes(0, 1)
        rotation = rotation_from_wxyz(jnp.where(layout.real[:, None], poses[..., 3:], 1))
        wobble = rotation_from_vector(jitter[:, 3:] / (shapes.radius[:, None] + 1e-6))
        pose = Pose(rotation.at[0].set(times(wobble, rotation[0])), poses[..., :3].at[0].add(jitter[:, :3]))
        frames = times(pose.apply(mesh_anchors[self.shape] * size[:, None]) * flip, rotation_from_vector(angle * UP).mT)
        return Bodies.of(layout, properties, frames[0], frames[1], solids), frames


class StepSampler:
    def __init__(self, datasets: Sequence[Dataset], settings: StepSettings, *, batch_size: int, seed: int) -> None:
        self.settings, self.batch_size, self._seed = settings, batch_size, seed
        if len(settings.dataset_weights) != len(datasets):
            raise InputError("windows.dataset_weights must have one weight for each dataset of data.name.")
        if any(dataset.frame_rate != FRAME_RATE for dataset in datasets):
            raise InputError(
                f"the compact network has gravity at {FRAME_RATE:g} Hz built in. Record scenes at that rate."
            )
        recordings = [recording for dataset in datasets for recording in dataset.recordings]
        self._tracks = Tracks(recordings, least_frames=2 * max(settings.strides) + 1)
        self.updates_per_epoch = max(1, int(self._tracks.frames.sum()) // batch_size)

        of_body = [each.meshes[shape] for each in datasets for r in each.recordings for shape in r.shape]
        numbers = {mesh: number for number, mesh in enumerate(dict.fromkeys(of_body))}
        anchors = [mesh.vertices[point_order(mesh.vertices)[:ANCHORS]] for mesh in numbers]
        shapes, corners = zip(*map(principal, map(solid_of_mesh, numbers), anchors), strict=True)
        library = Shapes(*(np.array(field, np.float32) for field in zip(*shapes, strict=True)))
        if library.volume.min() <= 0:
            raise InputError("one of the meshes has no volume, and the compact network needs one.")
        self._library = library, np.array(anchors, np.float32), np.concatenate(corners, dtype=np.float32)
        self._part_counts = np.array([len(each) for each in corners])
        self._shape = np.array([numbers[mesh] for mesh in of_body])
        self._size = np.concatenate([recording.size for recording in recordings])
        # A part takes the room of a tile, so capacities count them alike.
        self.sizes = Sizes(self._tracks.bodies, TILE * self._part_counts[self._shape], paired=False)

        radii = np.split(library.radius[self._shape] * self._size, starts(self.sizes.bodies)[1:])
        moments = [_moments(index, *pair) for index, pair in enumerate(zip(recordings, radii, strict=True))]
        pools, self._pool_weights = [], []
        ends = np.cumsum([len(dataset.recordings) for dataset in datasets])
        for dataset, end, weight in zip(datasets, ends, settings.dataset_weights, strict=True):
            for kind, share in enumerate(_MOMENT_SHARES):
                pool = np.concatenate([each[kind] for each in moments[end - len(dataset.recordings) : end]])
                pools.append(pool)
                self._pool_weights.append(weight * share * bool(len(pool)))
        self._moments, self._pool_sizes = np.concatenate(pools), np.array([len(pool) for pool in pools])

    def draw(self, update: int) -> StepDraw:
        """The global batch of an update, counted from 0."""
        settings, random = self.settings, np.random.default_rng([self._seed, 1, update])
        for_pool, for_moment, for_stride, for_offset, turn, mirrored = random.random((self.batch_size, 6)).T
        pool = choose(self._pool_weights, for_pool)
        scene, frame = self._moments[
            starts(self._pool_sizes)[pool] + (for_moment * self._pool_sizes[pool]).astype(int)
        ].T
        stride = np.array(settings.strides)[choose(settings.stride_weights, for_stride)]
        # The step before a hit, the one that holds it and the one after all have something to teach.
        middle = frame + np.floor(for_offset * (2 * stride + 3)).astype(int) - stride - 1
        start = np.clip(middle - stride, 0, self._tracks.frames[scene] - 1 - 2 * stride)
        mirror = np.where(mirrored < 0.5, -1, 1)
        return StepDraw(scene, start, stride, 2 * np.pi * turn, mirror, *self._disturbance(random, stride))

    def _disturbance(self, random: np.random.Generator, stride: Int[np.ndarray, " samples"]) -> tuple[np.ndarray, ...]:
        """Bodies at rest that have sunk into what they stand on, and are to rise again.

        Simulated bodies never overlap, so without this nothing would stop a stack that has begun to sink.
        """
        chosen, for_depth, for_speed = random.random((3, len(stride)))
        chosen = chosen < self.settings.disturbed_share
        jitter = random.standard_normal((len(stride), self.sizes.bodies.max(), 6), np.float32)
        depth = chosen * 3e-4 * 100**for_depth
        before, after = 1.2 - 0.6 * for_speed, 0.9 ** np.sqrt(stride)
        squash = depth[:, None] * np.column_stack([before, np.ones_like(depth), after])
        return jitter * (chosen * _JITTER * stride)[:, None, None], squash

    def pack(self, draw: StepDraw, capacity: Capacity) -> PosedSteps:
        counts = self.sizes.bodies[draw.scene]
        sample, number = np.repeat(np.arange(len(counts)), counts), counting(counts)
        bodies = self._tracks.first_body[draw.scene][sample] + number
        stride, scene, slot = seat(counts, draw.stride, capacity)
        poses = self._tracks.poses(bodies, (draw.start[:, None] + draw.stride[:, None] * np.arange(3))[sample])
        at_rest = np.ptp(poses[..., :3], axis=1).max(axis=-1, keepdims=True) < _RESTING * draw.stride[sample, None]
        poses[..., 2] *= 1 - at_rest * draw.squash[sample]
        jitter = at_rest * draw.jitter[sample, number]
        columns = [self._tracks.properties[bodies], self._size[bodies], draw.angle[sample], draw.mirror[sample]]
        values = np.zeros((scene.size, 33), np.float32)
        values[slot] = np.column_stack([*columns, jitter, poses.reshape(-1, 21)])

        shape = self._shape[bodies]
        parts = self._part_counts[shape]
        library_part = np.repeat(starts(self._part_counts)[shape], parts) + counting(parts)
        return PosedSteps(
            stride,
            scene,
            filled(scene.size, slot, shape),
            values,
            Parts.of(parts, slot, slots=scene.size, total=capacity.tiles, most=capacity.tiles_per_body),
            filled(capacity.tiles, np.arange(len(library_part)), library_part),
            self._library,
        )


def _moments(scene: int, recording: Recording, radius: Float[np.ndarray, " bodies"]) -> list[Int[np.ndarray, "_ 2"]]:
    """The scene's number and a frame, for the frames of each kind in `_MOMENT_SHARES`."""
    centres = recording.positions.astype(np.float64)
    jolt = np.linalg.norm(np.diff(centres, 2, axis=0) - np.array(GRAVITY) / FRAME_RATE**2, axis=-1)
    frame, body = np.nonzero(jolt > _IMPACT)
    near = np.linalg.norm(centres[frame + 1] - centres[frame + 1, body][:, None], axis=-1) < radius + radius[body, None]
    between_bodies = (near & (jolt[frame] > _TOUCH)).sum(axis=1) > 1
    kinds = np.unique(frame[between_bodies]), np.unique(frame), np.arange(len(jolt))
    return [np.column_stack([np.full(len(frames), scene), frames + 1]).astype(np.int32) for frames in kinds]
