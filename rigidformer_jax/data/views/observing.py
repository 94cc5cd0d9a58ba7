"""Views of a dataset's scenes: the protocol's for evaluation, drawn ones for training, and their completion."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.scenes import cut
from rigidformer_jax.data.views.casting import TARGET, Clouds, Shot, cast_shots, depth_camera
from rigidformer_jax.data.views.stored import StoredView, render_meshes, stored_cameras, stored_views
from rigidformer_jax.engines.movi import VARIANTS, camera_position
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.thinning import thin
from rigidformer_jax.networks.completion.complete import complete_clouds
from rigidformer_jax.networks.completion.network import Completion

NOTHING_SEEN = "The camera stands 12 m from (0, 0, 1.5), and a body must fill 16 of its 640 x 480 pixels."
_CLOUDS_AT_ONCE = 4096  # that are completed, which bounds the memory


class Observation(NamedTuple):
    """The bodies of a scene that a camera sees at one frame."""

    scene: Recording  # of those bodies and that frame
    frame: int
    bodies: Int[np.ndarray, " observed"]  # their numbers in the whole scene
    eye: Float[np.ndarray, "3"]
    points: list[Float32[np.ndarray, "n 3"]]  # in the body's own frame and before its size, farthest first
    predicted: list[Bool[np.ndarray, " n"]]  # which of them completion has added

    @classmethod
    def of(cls, scene: Recording, frame: int, eye: Float[np.ndarray, "3"], clouds: Clouds) -> "Observation":
        predicted = [np.zeros(len(cloud), bool) for cloud in clouds.values()]
        return cls(cut(scene, list(clouds)), frame, np.array(list(clouds), int), eye, list(clouds.values()), predicted)

    def _pose(self, body: int) -> tuple[Float[np.ndarray, "3 3"], Float[np.ndarray, "3"], float]:
        scene = self.scene
        return rotation_matrix(scene.quaternions[0, body].astype(float)), scene.positions[0, body], scene.size[body]

    def in_world(self, body: int) -> Float[np.ndarray, "n 3"]:
        rotation, position, size = self._pose(body)
        return self.points[body] @ (size * rotation.T) + position

    def in_body(self, body: int, points: Float[np.ndarray, "n 3"]) -> Float32[np.ndarray, "n 3"]:
        rotation, position, size = self._pose(body)
        return ((points - position) @ (rotation / size)).astype(np.float32)


def completed(observations: Sequence[Observation], network: Completion) -> list[Observation]:
    results = [each._replace(points=[], predicted=[]) for each in observations]
    bodies = [(*both, body) for both in zip(observations, results, strict=True) for body in range(len(both[0].bodies))]
    for first in range(0, len(bodies), _CLOUDS_AT_ONCE):
        some = bodies[first : first + _CLOUDS_AT_ONCE]
        clouds, eyes = [seen.in_world(body) for seen, _, body in some], np.array([seen.eye for seen, _, _ in some])
        for (seen, result, body), (hidden, order) in zip(some, complete_clouds(network, clouds, eyes), strict=True):
            result.points.append(np.concatenate([seen.points[body], seen.in_body(body, hidden)])[order])
            result.predicted.append(order >= len(seen.points[body]))
    return results


class Observer:
    """Views the scenes of one dataset, and remembers where that departs from the author's views."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._read = self._cast = 0
        self._guessed_cameras: set[str] = set()

    def at_frame(self, recordings: Sequence[Recording], frame: int) -> list[Observation]:
        """By the author's protocol. Views that the dataset has stored are read."""
        scenes = [cut(recording, frames=slice(frame, frame + 1)) for recording in recordings]
        shots = [
            Shot(scene, frame, depth_camera(self._direction(scene.name)), zlib.crc32(f"{scene.name}:{frame}".encode()))
            for scene in scenes
            if (scene.name, frame) not in self._stored
        ]
        cast = iter(self._observe(shots))
        self._read += len(scenes) - len(shots)
        stored = (self._stored.get((scene.name, frame)) for scene in scenes)
        return [
            Observation.of(scene, frame, *view) if view else next(cast)
            for scene, view in zip(scenes, stored, strict=True)
        ]

    def drawn(
        self, count: int, seed: int, vary: Callable[[Shot, np.random.Generator], Shot] | None = None
    ) -> list[list[Observation]]:
        """For each scene, a view in each of `count` equal parts of its length.

        The scene's camera is rotated about z by a random angle. `vary` may change more.
        """
        shots = []
        for recording in self._dataset.recordings:
            random = np.random.default_rng([seed, 3, zlib.crc32(f"{self._dataset.name}/{recording.name}".encode())])
            x, y, z = self._direction(recording.name)
            frames = ((np.arange(count) + random.random(count)) * recording.num_frames / count).astype(int)
            for frame, angle in zip(frames, random.uniform(-np.pi, np.pi, count), strict=True):
                camera = depth_camera(np.array([np.hypot(x, y) * np.cos(angle), np.hypot(x, y) * np.sin(angle), z]))
                scene = cut(recording, frames=slice(frame, frame + 1))
                shot = Shot(scene, int(frame), camera, int(random.integers(2**32)))
                shots.append(vary(shot, random) if vary else shot)
        observations = self._observe(shots)
        return [observations[first : first + count] for first in range(0, len(shots), count)]

    def _observe(self, shots: Sequence[Shot]) -> list[Observation]:
        if not shots:
            return []
        meshes = {**self._dataset.meshes, **self._render_meshes}
        if clouds := sorted(shape for shape, mesh in meshes.items() if not len(mesh.faces)):
            raise InputError(f"rays cannot hit {', '.join(clouds)}, whose mesh has no faces.")
        self._cast += len(shots)
        views = cast_shots(shots, meshes)
        orders = iter(thin([cloud for view in views for cloud in view.values()]))
        for view in views:
            view.update({body: cloud[next(orders)] for body, cloud in view.items()})
        return [Observation.of(*shot[:2], shot.camera.eye, view) for shot, view in zip(shots, views, strict=True)]

    @functools.cached_property
    def _stored(self) -> dict[tuple[str, int], StoredView]:
        return stored_views(self._dataset)

    @functools.cached_property
    def _render_meshes(self) -> dict[str, Mesh]:
        return render_meshes(self._dataset)

    @functools.cached_property
    def _cameras(self) -> dict[str, Float[np.ndarray, "3"]]:
        return stored_cameras(self._dataset)

    def _direction(self, scene: str) -> Float[np.ndarray, "3"]:
        if scene in self._cameras:
            return self._cameras[scene] - TARGET
        prefix, _, number = scene.partition("_")
        variant = VARIANTS.get(self._dataset.name) if prefix == "movi" and number.isdecimal() else None
        if variant is None or not variant.seeded_camera:
            self._guessed_cameras.add(scene)
        seed = int(number) % 2**32 if variant else zlib.crc32(scene.encode())
        return camera_position(variant or VARIANTS["movi_a"], seed) - TARGET

    def departures(self) -> Iterator[str]:
        """For a report's notes."""
        if self._read:
            yield f"{self._read} of the {self._read + self._cast} views are the author's stored ones."
        if self._cast and (plain := sorted(self._dataset.meshes.keys() - self._render_meshes.keys())):
            which = f" of {', '.join(plain)}" if self._render_meshes else ""
            yield f"Rays were cast at the collision meshes{which}, where the author's meet the render meshes."
        if self._guessed_cameras:
            like = "MOVi-B's" if self._dataset.name == "movi_b" else "MOVi-A's"
            yield (
                f"The dataset does not say where the cameras of {len(self._guessed_cameras)} scenes stood, so they "
                f"were drawn as {like} are."
            )
