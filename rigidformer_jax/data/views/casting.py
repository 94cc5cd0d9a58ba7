"""The author's depth camera, and the points that it sees of each body. Nothing here needs JAX."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32

from rigidformer_jax.data.workers import parallel_map
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.camera import FEWEST_POINTS, Camera, Hits, candidates, cast_rays, ray_intersector
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.terminal import with_progress

TARGET = np.array([0, 0, 1.5])
_SHOTS_PER_TASK, _SHOTS_FOR_WORKERS = 64, 1024


def depth_camera(direction: Float[np.ndarray, "3"], distance: float = 12.0, rows: int = 480) -> Camera:
    """It stands in this direction from `TARGET`, and looks at it."""
    eye = TARGET + distance * direction / np.linalg.norm(direction)
    return Camera.aimed(eye, TARGET, degrees=58, width=4 * rows // 3, height=rows)


class Flaws(NamedTuple):
    """What a real sensor and its segmentation do to a view."""

    eroded: bool = False  # Pixels on a body's outline are lost.
    discs: int = 0  # that hide what is behind them
    noise: float = 0.0  # the deviation of a range of 1 m, in m. It grows with the range's square.


class Shot(NamedTuple):
    """A view that is to be cast."""

    scene: Recording  # of that one frame
    frame: int
    camera: Camera
    seed: int
    flaws: Flaws = Flaws()


Clouds = dict[int, Float32[np.ndarray, "n 3"]]  # by observed body, in its own frame and before its size


def cast_shots(shots: Sequence[Shot], meshes: Mapping[str, Mesh]) -> list[Clouds]:
    ray_intersector()  # If it is missing, say so once and not from every worker.
    tasks = [(shots[first : first + _SHOTS_PER_TASK], meshes) for first in range(0, len(shots), _SHOTS_PER_TASK)]
    if len(shots) > _SHOTS_FOR_WORKERS:
        results = parallel_map(_cast_task, tasks, description="Casting views")
    else:
        results = [_cast_task(task) for task in with_progress(tasks, "Casting views")]
    return [clouds for result in results for clouds in result]


def _cast_task(task: tuple[Sequence[Shot], Mapping[str, Mesh]]) -> list[Clouds]:
    return [_cast(shot, task[1]) for shot in task[0]]


def _cast(shot: Shot, meshes: Mapping[str, Mesh]) -> Clouds:
    scene, random = shot.scene, np.random.default_rng(shot.seed)
    positions, rotations = scene.positions[0].astype(np.float64), rotation_matrix(scene.quaternions[0].astype(float))
    posed = [
        Mesh(size * meshes[shape].vertices @ rotation.T + position, meshes[shape].faces)
        for shape, size, position, rotation in zip(scene.shape, scene.size, positions, rotations, strict=True)
    ]
    hits = _flawed(cast_rays(shot.camera, posed), shot, random)
    clouds = {}
    for body in np.flatnonzero(np.bincount(hits.mesh) >= FEWEST_POINTS).tolist():
        points = hits.points[hits.mesh == body]
        own = (points[candidates(len(points), random)] - positions[body]) @ rotations[body] / scene.size[body]
        clouds[body] = own.astype(np.float32)
    return clouds


def _flawed(hits: Hits, shot: Shot, random: np.random.Generator) -> Hits:
    flaws, camera = shot.flaws, shot.camera
    if flaws == Flaws() or not len(hits.mesh):
        return hits
    kept: Bool[np.ndarray, " n"] = np.ones(len(hits.mesh), bool)
    if flaws.eroded:
        labels, (column, row) = np.full((camera.height + 2, camera.width + 2), -1, np.int16), hits.pixels.T + 1
        labels[row, column] = hits.mesh
        for down, right in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            kept &= labels[row + down, column + right] == hits.mesh
    for _ in range(flaws.discs):
        centre = random.uniform(hits.pixels.min(axis=0), hits.pixels.max(axis=0))
        kept &= np.linalg.norm(hits.pixels - centre, axis=1) > random.uniform(0.03, 0.12) * camera.height
    rays = hits.points - camera.eye
    stretch = flaws.noise * np.linalg.norm(rays, axis=1) * random.standard_normal(len(rays))
    return Hits(hits.pixels[kept], hits.mesh[kept], (hits.points + stretch[:, None] * rays)[kept])
