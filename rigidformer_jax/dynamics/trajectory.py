"""A rollout's result, in the caller's order of scenes, bodies and points."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rigidformer_jax.geometry.quaternions import rotate, rotation_matrix
from rigidformer_jax.scene.batch import Batch
from rigidformer_jax.scene.checks import MAX_ARRAY_BYTES, check_limit
from rigidformer_jax.scene.scene import Scene

_KEYS = ("obj_positions", "positions", "quaternions", "anchor_accelerations", "valid_obj_mask", "valid_vtx_mask")


class Path(NamedTuple):
    """What a rollout keeps of each step."""

    centres: Float[np.ndarray, "steps bodies 3"]  # of mass, from `Scene.origin`
    quaternions: Float[np.ndarray, "steps bodies 4"]
    accelerations: Float[np.ndarray, "steps bodies 4 3"]
    # Only a solver gives these.
    velocities: Float[np.ndarray, "steps bodies 2 3"] | None = None
    excess: Float[np.ndarray, "steps bodies 1"] | None = None

    def cut(self, *, steps: slice = slice(None), bodies: slice = slice(None)) -> "Path":
        arrays: list[Any] = [None if values is None else values[steps, bodies] for values in self]
        return Path(*arrays)

    def positions(self, scene: Scene) -> Float[np.ndarray, "steps bodies 3"]:
        return self.centres + scene.origin - rotate(scene.centres_of_mass, self.quaternions)


def check_points_fit(batch: Batch, num_frames: int) -> None:
    size = num_frames * batch.point_mask.size * 3 * batch.scenes[0].dtype.itemsize
    check_limit(size, MAX_ARRAY_BYTES, f"bytes for the points of {num_frames:,} frames")


class Trajectory(Mapping[str, np.ndarray]):
    """NumPy arrays for B scenes, N frames (the warm-up included), O body slots and P point slots. Padding is 0.

    obj_positions [B, N, O, P, 3]          the points
    positions [B, N, O, 3]                 each body's origin
    quaternions [B, N, O, 4]               its orientation, w first
    anchor_accelerations [B, steps, O, 4, 3]   what the network predicted, in metres per frame squared
    valid_obj_mask [B, O], valid_vtx_mask [B, N, O, P]
    velocities, angular_velocities [B, N, O, 3]   from `hybrid` only, as in a `State`

    Each is computed when it is first read, so that reading poses alone does not cost the memory of all points.
    """

    def __init__(self, batch: Batch, warmup_frames: int, paths: list[Path]) -> None:
        self.batch, self.warmup_frames, self._pairs = batch, warmup_frames, list(zip(batch.scenes, paths, strict=True))
        self.num_frames = warmup_frames + min(len(path.centres) for path in paths)
        self._keys = _KEYS if paths[0].velocities is None else (*_KEYS, "velocities", "angular_velocities")
        self._dtype = np.result_type(*{scene.dtype for scene in batch.scenes})

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @functools.cached_property
    def valid_obj_mask(self) -> np.ndarray:
        return np.asarray(self.batch.point_mask.any(axis=-1))

    @functools.cached_property
    def valid_vtx_mask(self) -> np.ndarray:
        mask = self.batch.point_mask
        return np.broadcast_to(mask[:, None], (len(mask), self.num_frames, *mask.shape[1:]))

    @functools.cached_property
    def obj_positions(self) -> np.ndarray:
        check_points_fit(self.batch, self.num_frames)
        points = np.zeros((*self.valid_vtx_mask.shape, 3), self._dtype)
        for index, (scene, path) in enumerate(self._pairs):
            rotations, positions = rotation_matrix(path.quaternions), path.positions(scene)
            for number, slot in enumerate(np.flatnonzero(self.valid_obj_mask[index])):
                body, real = scene.bodies[number], self.batch.point_mask[index, slot]
                moved = body.shape @ rotations[:, number].mT + positions[:, number, None]
                points[index, :, slot][:, real] = self._joined(body.points, moved)
        return points

    @functools.cached_property
    def positions(self) -> np.ndarray:
        return self._padded([self._joined(scene.positions, path.positions(scene)) for scene, path in self._pairs])

    @functools.cached_property
    def quaternions(self) -> np.ndarray:
        return self._padded([self._joined(scene.quaternions, path.quaternions) for scene, path in self._pairs])

    @property
    def velocities(self) -> np.ndarray:
        return self._velocities[..., 0, :]

    @property
    def angular_velocities(self) -> np.ndarray:
        return self._velocities[..., 1, :]

    @functools.cached_property
    def _velocities(self) -> np.ndarray:
        return self._padded([self._joined(scene.velocities, path.velocities) for scene, path in self._pairs])

    @functools.cached_property
    def anchor_accelerations(self) -> np.ndarray:
        return self._padded([path.accelerations[self.warmup_frames - self.num_frames :] for _, path in self._pairs])

    def _joined(self, given: np.ndarray, predicted: Any) -> np.ndarray:
        return np.concatenate([given[: self.num_frames - len(predicted)], predicted])

    def _padded(self, by_scene: list[np.ndarray]) -> np.ndarray:
        frames, _, *rest = by_scene[0].shape
        padded = np.zeros((len(by_scene), frames, self.valid_obj_mask.shape[1], *rest), self._dtype)
        for target, real, values in zip(padded, self.valid_obj_mask, by_scene, strict=True):
            target[:, real] = values
        return padded
