"""A rollout's result, in the caller's order of scenes, bodies and points."""

import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from rigidformer_jax.dynamics.unroll import Path
from rigidformer_jax.scene.batch import Batch
from rigidformer_jax.scene.checks import ANCHORS, MAX_ARRAY_BYTES, check_limit
from rigidformer_jax.world.packed import origin_of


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

    Each is computed when it is first read, so that reading poses alone does not cost the memory of all points.
    """

    _KEYS = ("obj_positions", "positions", "quaternions", "anchor_accelerations", "valid_obj_mask", "valid_vtx_mask")

    def __init__(self, batch: Batch, warmup_frames: int, paths: list[tuple[Path, np.ndarray]]) -> None:
        """`paths` has, for each scene, a path and the slots of the scene's bodies in it."""
        self.batch, self.warmup_frames, self._paths = batch, warmup_frames, paths
        self.num_frames = warmup_frames + len(paths[0][0].acceleration)
        self._dtype = np.result_type(*{scene.dtype for scene in batch.scenes})

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._KEYS:
            raise KeyError(key)
        return getattr(self, key)

    def __contains__(self, key: object) -> bool:
        return key in self._KEYS

    def __iter__(self) -> Iterator[str]:
        return iter(self._KEYS)

    def __len__(self) -> int:
        return len(self._KEYS)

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
        points, warmup = np.zeros((*self.valid_vtx_mask.shape, 3), self._dtype), self.warmup_frames
        for index, scene in enumerate(self.batch.scenes):
            rotations, translations = self._motion(index)
            for number, slot in enumerate(np.flatnonzero(self.valid_obj_mask[index])):
                body, real = scene.bodies[number], self.batch.point_mask[index, slot]
                moved = body.rigid_points[warmup - 1] @ rotations[:, number].mT + translations[:, number, None]
                points[index, :, slot][:, real] = np.concatenate([body.points[:warmup], moved])
        return points

    @functools.cached_property
    def positions(self) -> np.ndarray:
        return self._padded([self._positions(index) for index in range(len(self._paths))])

    @functools.cached_property
    def quaternions(self) -> np.ndarray:
        return self._padded([self._quaternions(index) for index in range(len(self._paths))])

    @functools.cached_property
    def anchor_accelerations(self) -> np.ndarray:
        return self._padded([path.acceleration[:, slots] for path, slots in self._paths])

    def _motion(self, index: int) -> tuple[Float[np.ndarray, "steps bodies 3 3"], Float[np.ndarray, "steps bodies 3"]]:
        """The motion of a scene's bodies since the last warm-up frame, in the caller's coordinates."""
        scene, (path, slots) = self.batch.scenes[index], self._paths[index]
        rotations = path.pose.rotation[:, slots].astype(np.float64)
        anchors = [body.rigid_points[self.warmup_frames - 1, body.order[:ANCHORS]] for body in scene.bodies]
        centres = np.array(anchors, np.float64).mean(axis=1)
        return rotations, path.pose.translation[:, slots] + origin_of(scene) - _turn(rotations, centres)

    def _positions(self, index: int) -> Float[np.ndarray, "frames bodies 3"]:
        rotations, translations = self._motion(index)
        given = np.stack([body.positions[: self.warmup_frames] for body in self.batch.scenes[index].bodies], axis=1)
        return np.concatenate([given, _turn(rotations, given[-1]) + translations])

    def _quaternions(self, index: int) -> Float[np.ndarray, "frames bodies 4"]:
        path, slots = self._paths[index]
        given = np.stack([body.rotations[: self.warmup_frames] for body in self.batch.scenes[index].bodies], axis=1)
        matrices = np.concatenate([given, path.pose.rotation[:, slots] @ given[-1]])
        count = math.prod(matrices.shape[:2])
        wxyz = Rotation.from_matrix(matrices.reshape(count, 3, 3), assume_valid=True).as_quat(scalar_first=True)
        wxyz = wxyz.reshape(*matrices.shape[:2], 4)
        # q and -q are one rotation. Keeping neighbours on the same side lets them be interpolated.
        wxyz[1:] *= np.cumprod(np.where(np.sum(wxyz[1:] * wxyz[:-1], axis=-1) < 0, -1, 1), axis=0)[..., None]
        return wxyz

    def _padded(self, by_scene: list[np.ndarray]) -> np.ndarray:
        frames, _, *rest = by_scene[0].shape
        padded = np.zeros((len(by_scene), frames, self.valid_obj_mask.shape[1], *rest), self._dtype)
        for target, real, values in zip(padded, self.valid_obj_mask, by_scene, strict=True):
            target[:, real] = values
        return padded


def _turn(rotations: Float[np.ndarray, "steps bodies 3 3"], vectors: Float[np.ndarray, "bodies 3"]) -> np.ndarray:
    return np.einsum("tbij,bj->tbi", rotations, vectors)
