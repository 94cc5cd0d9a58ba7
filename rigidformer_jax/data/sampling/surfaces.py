"""Batches for the completion network: a body's seen points, and points all over its true surface."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.views.casting import Flaws, Shot, depth_camera
from rigidformer_jax.data.views.observing import NOTHING_SEEN, Observation, Observer
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.arrays import AffineMap
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.networks.completion.network import ViewFrames
from rigidformer_jax.world.capacity import Capacity, Sizes
from rigidformer_jax.world.layout import on_host

SURFACE_POINTS = 8192  # of each mesh. A sample takes a run of them.
_ELEVATIONS, _DISTANCES = (-10, 85), (8, 16)  # of the camera, in degrees and metres


@dataclasses.dataclass(frozen=True)
class SurfaceSettings:
    """The `windows` section of `configs/completion.py`, which explains each key."""

    dataset_weights: tuple[float, ...]
    flawed_share: float
    noise: float
    scale_spread: float
    surface_points: int

    def __post_init__(self) -> None:
        if min(self.dataset_weights) <= 0:
            raise InputError("windows.dataset_weights must be positive.")

    def vary(self, shot: Shot, random: np.random.Generator) -> Shot:
        """A camera anywhere around the scene, and now and then a poor one."""
        azimuth, elevation = random.uniform(-np.pi, np.pi), np.radians(random.uniform(*_ELEVATIONS))
        direction, rows = np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]), 480
        if random.random() < self.flawed_share:
            coarse, eroded, hidden, noise = random.random(4)
            flaws = Flaws(eroded < 0.5, int(random.integers(1, 4)) * (hidden < 0.3), noise * self.noise)
            shot, rows = shot._replace(flaws=flaws), 240 if coarse < 0.5 else 480
        return shot._replace(camera=depth_camera(direction, random.uniform(*_DISTANCES), rows))


class SurfaceBatch(NamedTuple):
    """In each body's view frame. A spare row has no real point."""

    seen: Float[Array, "B n 3"]
    real: Bool[Array, "B n"]
    viewpoint: Float[Array, "B 3"]
    pose: AffineMap  # from the mesh
    on_mesh: Float[Array, "B m 3"]


class Records(NamedTuple):
    """Every observed body of some views, as the network reads it."""

    seen: Float[np.ndarray, "R n 3"]
    counts: Int[np.ndarray, " R"]
    viewpoint: Float[np.ndarray, "R 3"]
    matrix: Float[np.ndarray, "R 3 3"]
    offset: Float[np.ndarray, "R 3"]
    mesh: Int[np.ndarray, " R"]
    surfaces: Float[np.ndarray, "meshes 8192 3"]

    @classmethod
    def of(cls, dataset: Dataset, views: Sequence[Sequence[Observation]], *, input_points: int) -> "Records":
        seen = [view for own in views for view in own if len(view.bodies)]
        if not seen:
            raise InputError(f"no body is observed. {NOTHING_SEEN}")
        clouds, scenes = [cloud for view in seen for cloud in view.points], [view.scene for view in seen]
        points, counts = np.zeros((len(clouds), input_points, 3), np.float32), np.empty(len(clouds), int)
        for index, cloud in enumerate(clouds):
            counts[index] = count = min(len(cloud), input_points)
            points[index, :count] = cloud[:count]
        size, positions = np.concatenate([x.size for x in scenes]), np.concatenate([x.positions[0] for x in scenes])
        scaled = size[:, None, None] * rotation_matrix(np.concatenate([x.quaternions[0] for x in scenes]).astype(float))
        means = positions + np.einsum("rij,rj->ri", scaled, [np.einsum("ni->i", x) / len(x) for x in clouds])
        frames = ViewFrames.of(means, np.repeat([view.eye for view in seen], [len(view.bodies) for view in seen], 0))
        matrix, offset = frames.axes.mT @ scaled, frames.from_world(positions[:, None])
        matrix, offset, viewpoint = (x.astype(np.float32) for x in (matrix, offset, frames.viewpoint))
        numbers = {shape: number for number, shape in enumerate(dataset.meshes)}
        mesh = np.array([numbers[shape] for scene in scenes for shape in scene.shape])
        surfaces = np.stack([_surface(each) for each in dataset.meshes.values()])
        return cls(points @ matrix.mT + offset, counts, viewpoint, matrix, offset[:, 0], mesh, surfaces)

    def batch(
        self, rows: Int[np.ndarray, " B"], first: Int[np.ndarray, " B"], scale: Float[np.ndarray, " B"], points: int
    ) -> SurfaceBatch:
        """With the surfaces' `points` from `first` on. `scale` enlarges a body, its height and its distance."""
        runs = np.lib.stride_tricks.sliding_window_view(self.surfaces, (points, 3), axis=(1, 2))[:, :, 0]
        scale = scale.astype(np.float32)[:, None]
        pose = AffineMap(on_host(scale[..., None] * self.matrix[rows]), on_host(scale * self.offset[rows]))
        return SurfaceBatch(
            on_host(scale[..., None] * self.seen[rows]),
            on_host(np.arange(self.seen.shape[1]) < self.counts[rows, None]),
            on_host(self.viewpoint[rows] * scale ** np.array([1, 0, 1], np.float32)),
            pose,
            on_host(runs[self.mesh[rows], first]),
        )


def _surface(mesh: Mesh) -> Float[np.ndarray, "8192 3"]:
    """Uniform by area over all triangles, as the author's are: those between a body's convex parts count too."""
    import trimesh  # Slow to import.

    whole = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    return np.array(trimesh.sample.sample_surface(whole, SURFACE_POINTS, seed=0)[0], np.float32)


class SurfaceDraw(NamedTuple):
    rows: Int[np.ndarray, " B"]
    first: Int[np.ndarray, " B"]
    scale: Float[np.ndarray, " B"]

    def split(self, count: int) -> list["SurfaceDraw"]:
        return [SurfaceDraw(*fields) for fields in zip(*(np.array_split(x, count) for x in self), strict=True)]


class SurfaceSampler:
    """Both the sampler and the packer of a completion run. To the trainer, a sample is a scene of one body."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        settings: SurfaceSettings,
        *,
        input_points: int,
        views: int,
        batch_size: int,
        seed: int,
    ) -> None:
        if len(settings.dataset_weights) != len(datasets):
            raise InputError("windows.dataset_weights must have one weight for each dataset of data.name.")
        parts: list[Records] = []
        for dataset in datasets:
            with naming(dataset.title):
                own = Records.of(
                    dataset, Observer(dataset).drawn(views, seed, settings.vary), input_points=input_points
                )
            parts.append(own._replace(mesh=own.mesh + sum(len(part.surfaces) for part in parts)))
        self._records = Records(*map(np.concatenate, zip(*parts, strict=True)))
        self._counts, self._settings, self._seed = np.array([len(part.mesh) for part in parts]), settings, seed
        self.batch_size, self.updates_per_epoch = batch_size, max(1, int(self._counts.sum()) // batch_size)
        self.sizes = self.sizes_of(self.draw(0))

    def draw(self, update: int) -> SurfaceDraw:
        settings, random = self._settings, np.random.default_rng([self._seed, 1, update])
        shares = np.divide(settings.dataset_weights, sum(settings.dataset_weights))
        ends, dataset = np.cumsum(self._counts), random.choice(len(shares), self.batch_size, p=shares)
        return SurfaceDraw(
            random.integers((ends - self._counts)[dataset], ends[dataset]),
            random.integers(SURFACE_POINTS - settings.surface_points + 1, size=self.batch_size),
            random.uniform(1 - settings.scale_spread, 1 + settings.scale_spread, self.batch_size),
        )

    def sizes_of(self, drawn: SurfaceDraw) -> Sizes:
        return Sizes(np.ones_like(drawn.rows), np.ones_like(drawn.rows), paired=False)

    def pack(self, drawn: SurfaceDraw, capacity: Capacity) -> SurfaceBatch:
        spare = capacity.groups * capacity.scenes_per_group - len(drawn.rows)
        rows, first, scale = (np.pad(x, (0, spare)) for x in drawn)
        batch = self._records.batch(rows, first, scale, self._settings.surface_points)
        np.asarray(batch.real)[len(drawn.rows) :] = False
        return batch
