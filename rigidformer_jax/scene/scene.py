"""A scene of rigid bodies, built from points or from meshes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.scene.body import Body, make_body
from rigidformer_jax.scene.checks import (
    MAX_BODIES,
    MAX_BODY_POINTS,
    MAX_FRAMES,
    MAX_SCENE_POINTS,
    as_array,
    check_finite,
    check_limit,
    check_properties,
    shaped,
)
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.scene.meshes import first_two_frames, is_file, read_shapes, sized_shapes, starting_rates
from rigidformer_jax.scene.overlaps import find_overlap


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """Bodies seen for two frames or more, `stride / frame_rate` seconds apart. Metres, z up, and the floor at z = 0."""

    bodies: tuple[Body, ...]
    stride: int = 1
    frame_rate: float = FRAME_RATE

    @property
    def num_frames(self) -> int:
        return len(self.bodies[0].points)

    @property
    def dtype(self) -> np.dtype:
        """float64 if the points were given so, otherwise float32."""
        return np.result_type(*{body.points.dtype for body in self.bodies})

    def cut(self, frames: slice) -> "Scene":
        return dataclasses.replace(self, bodies=tuple(body.cut(frames) for body in self.bodies))

    @functools.cached_property
    def overlap(self) -> str | None:
        """In words, a body that is deep in the floor or in another at the end of the scene, if there is one."""
        return find_overlap(self.bodies)

    @classmethod
    def from_points(
        cls,
        points: Sequence[Any],
        *,
        mass: Any,
        friction: Any,
        restitution: Any,
        stride: int = 1,
        frame_rate: float = FRAME_RATE,
        reference: Sequence[Any] | None = None,
    ) -> "Scene":
        """A scene from one array [frames, points, 3] for each body. Point counts may differ.

        Properties are one number, or one for each body. `reference` holds each body's points [points, 3] at the time
        the scene began; it is the first frame by default.
        """
        check_timing(stride, frame_rate)
        check_limit(len(points), MAX_BODIES, "bodies")
        paths = [shaped(path, (None, None, 3), f"body {index}'s array") for index, path in enumerate(points)]
        check_size([path.shape[1] for path in paths], len(paths[0]) if paths else 0)
        properties = _properties(len(paths), mass, friction, restitution)
        if reference is not None and len(reference) != len(paths):
            raise InputError(f"reference has {len(reference)} bodies, but the scene has {len(paths)}.")
        bodies = []
        for index, path in enumerate(paths):
            with naming(f"body {index}"):
                if len(path) != len(paths[0]):
                    raise InputError(f"it has {len(path)} frames, but body 0 has {len(paths[0])}.")
                start = None if reference is None else shaped(reference[index], path.shape[1:], "its reference")
                bodies.append(make_body(path, properties[index], reference=start))
        return cls(tuple(bodies), int(stride), float(frame_rate))

    @classmethod
    def from_meshes(
        cls,
        meshes: Sequence[PathLike | Mesh | Any],
        *,
        positions: Any,
        quaternions: Any = None,
        velocities: Any = None,
        angular_velocities: Any = None,
        size: Any = 1.0,
        mass: Any,
        friction: Any,
        restitution: Any,
        stride: int = 1,
        frame_rate: float = FRAME_RATE,
        max_points: int | None = None,
    ) -> "Scene":
        """A scene from each body's mesh file (OBJ, STL, PLY or GLB) or vertices [points, 3], scaled by `size`.

        `positions` [frames, bodies, 3] and `quaternions` [frames, bodies, 4] (w first) give poses over time. Without
        the frame axis they give the starting pose, and the second frame follows from `velocities` (m/s) and
        `angular_velocities` (rad/s), both in the world frame and zero by default. `max_points` thins dense meshes.
        """
        check_timing(stride, frame_rate)
        count = len(meshes)
        check_limit(count, MAX_BODIES, "bodies")
        sizes, properties = _each(size, count, "size"), _properties(count, mass, friction, restitution)
        names = [f"body {index} ({mesh})" if is_file(mesh) else f"body {index}" for index, mesh in enumerate(meshes)]
        for name, scale, own in zip(names, sizes, properties, strict=True):
            with naming(name):
                if not 0 < scale < np.inf:
                    raise InputError(f"its size is {scale:g}, but it must be positive.")
                check_properties(*own)

        positions = as_array(positions, "positions").astype(np.float64)
        is_start = positions.ndim < 3
        positions = shaped(positions, (count, 3) if is_start else (None, count, 3), "positions")
        check_finite(positions, "positions", *("frame", "body")[is_start:])
        if quaternions is None:
            quaternions = np.broadcast_to([1.0, 0.0, 0.0, 0.0], (*positions.shape[:-1], 4))
        rotations = rotations_from_wxyz(shaped(quaternions, (*positions.shape[:-1], 4), "quaternions"))
        if not is_start and (velocities is not None or angular_velocities is not None):
            raise InputError("give either poses over time, or one starting pose with velocities.")
        rates = starting_rates(count, velocities, angular_velocities)

        read, counts = read_shapes(meshes, names, max_points)
        check_size(counts, 2 if is_start else len(positions))
        shapes, solids = sized_shapes(read, names, sizes, max_points)
        if is_start:
            seconds = stride / frame_rate
            positions, rotations = first_two_frames(shapes, solids, positions, rotations, *rates, seconds=seconds)

        bodies = []
        for index, shape in enumerate(shapes):
            poses = positions[:, index], rotations[:, index]
            with naming(names[index]):
                points = shape @ poses[1].mT + poses[0][:, None]
                bodies.append(make_body(points, properties[index], poses=poses, solid=solids[index]))
        return cls(tuple(bodies), int(stride), float(frame_rate))


def check_timing(stride: float, frame_rate: float) -> None:
    if not (1 <= stride < np.inf and stride == int(stride)):
        raise InputError(f"the stride is {stride:g}, but it must be a whole number of frames, 1 or more.")
    if not 0 < frame_rate < np.inf:
        raise InputError(f"the frame rate is {frame_rate:g}, but it must be positive.")


def check_size(point_counts: Sequence[int], frames: int) -> None:
    if len(point_counts) == 0:
        raise InputError("the scene has no bodies.")
    check_limit(len(point_counts), MAX_BODIES, "bodies")
    check_limit(max(point_counts), MAX_BODY_POINTS, f"points in body {np.argmax(point_counts)}")
    check_limit(sum(point_counts), MAX_SCENE_POINTS, "points in one scene")
    check_limit(frames, MAX_FRAMES, "frames")
    if frames < 2:
        raise InputError(f"a velocity needs at least 2 frames, but the scene has {frames}.")


def rotations_from_wxyz(wxyz: Float[np.ndarray, "... 4"]) -> Float[np.ndarray, "... 3 3"]:
    wrong = ~(np.abs(np.linalg.norm(wxyz, axis=-1) - 1) < 1e-2)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise InputError(f"body {first[-1]}: its quaternion {wxyz[first].tolist()} does not have unit length.")
    return rotation_matrix(wxyz)


def _each(value: Any, count: int, name: str) -> Float[np.ndarray, " bodies"]:
    array = as_array(value, name).astype(np.float64)
    return np.full(count, array) if array.ndim == 0 else shaped(array, (count,), name)


def _properties(count: int, mass: Any, friction: Any, restitution: Any) -> Float[np.ndarray, "bodies 3"]:
    named = {"mass": mass, "friction": friction, "restitution": restitution}
    return np.stack([_each(value, count, name) for name, value in named.items()], axis=-1)
