"""A scene of rigid bodies, built from points or from meshes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.primitives import Primitive
from rigidformer_jax.geometry.quaternions import IDENTITY, rotate, rotation_matrix
from rigidformer_jax.physics.flight import instant_velocities
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.body import Body, SizedMesh, make_body
from rigidformer_jax.scene.checks import Properties, as_array, check_finite, check_limit, shaped
from rigidformer_jax.scene.environment import FLOOR, FRAME_RATE, GRAVITY, Floor
from rigidformer_jax.scene.meshes import (
    Shape,
    first_two_frames,
    is_file,
    read_shapes,
    sized_shapes,
    starting_velocities,
)
from rigidformer_jax.scene.overlaps import find_overlap


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """Bodies in frames that are `stride / frame_rate` seconds apart. Units are SI, and z is up."""

    bodies: tuple[Body, ...]
    stride: int = 1
    frame_rate: float = FRAME_RATE
    gravity: tuple[float, ...] = GRAVITY
    floor: Floor | None = FLOOR
    is_exact: bool = False  # see `exact`

    @property
    def time_step(self) -> float:
        return self.stride / self.frame_rate

    @property
    def num_frames(self) -> int:
        return len(self.bodies[0].points)

    @property
    def dtype(self) -> np.dtype:
        """float64 if the points were given so, otherwise float32."""
        return np.result_type(*{body.points.dtype for body in self.bodies})

    @functools.cached_property
    def origin(self) -> Float[np.ndarray, "3"]:
        """A point of the floor near the scene. Only differences matter, and float32 resolves them best from here."""
        centre = np.array([body.reference[body.order[0]] for body in self.bodies], np.float64).mean(axis=0)
        # Points that are float32 already are not rounded a second time: near the origin they stay as they are.
        x, y, z = centre if self.dtype == np.float64 else np.round(centre / 16) * 16
        return np.array([x, y, self.floor.height if self.floor else z])

    @functools.cached_property
    def positions(self) -> Float[np.ndarray, "frames bodies 3"]:
        return np.stack([body.positions for body in self.bodies], axis=1)

    @functools.cached_property
    def quaternions(self) -> Float[np.ndarray, "frames bodies 4"]:
        """q and -q are one rotation. Neighbours are on the same side, so that they can be interpolated."""
        matrices = np.stack([body.rotations for body in self.bodies], axis=1)
        wxyz = Rotation.from_matrix(matrices, assume_valid=True).as_quat(scalar_first=True)
        wxyz[1:] *= np.cumprod(np.where(np.sum(wxyz[1:] * wxyz[:-1], axis=-1) < 0, -1, 1), axis=0)[..., None]
        return wxyz

    @functools.cached_property
    def centres_of_mass(self) -> Float[np.ndarray, "bodies 3"]:
        """In each body's own frame."""
        return np.array([body.solid.centre for body in self.bodies])

    @functools.cached_property
    def centres(self) -> Float[np.ndarray, "frames bodies 3"]:
        """The centres of mass, from `origin`."""
        return self.positions - self.origin + rotate(self.centres_of_mass, self.quaternions)

    @functools.cached_property
    def exact(self) -> "Scene":
        """As a solver takes it: with true shapes and masses, and a starting pose as one frame."""
        if self.is_exact:
            return self
        bodies = []
        for index, body in enumerate(self.bodies):
            with naming(f"body {index}"):
                bodies.append(body.exact())
        return dataclasses.replace(self, bodies=tuple(bodies), is_exact=True)

    @functools.cached_property
    def velocities(self) -> Float[np.ndarray, "frames bodies 2 3"]:
        """Linear, of the centres of mass, and angular, at each frame's instant. They are estimated if not given."""
        given = [body.velocities for body in self.bodies if body.velocities is not None]
        if given and len(given[0]) == self.num_frames:
            return np.stack(given, axis=1)
        spread = np.array([body.solid.spread for body in self.bodies])
        inertia = np.trace(spread, axis1=1, axis2=2)[:, None, None] * np.eye(3) - spread
        kinematic = np.array([body.kinematic for body in self.bodies])
        inertia[kinematic], gravity = np.eye(3), np.outer(~kinematic, self.gravity)
        return np.stack(instant_velocities(self.centres, self.quaternions, inertia, gravity, self.time_step), axis=2)

    def cut(self, frames: slice) -> "Scene":
        return dataclasses.replace(self, bodies=tuple(body.cut(frames) for body in self.bodies))

    @functools.cached_property
    def overlap(self) -> str | None:
        """In words, a body that is deep in the floor or in another at the end of the scene, if there is one."""
        return find_overlap(self.bodies, self.floor, exact=self.is_exact)

    @classmethod
    def from_points(
        cls,
        points: Sequence[ArrayLike],
        *,
        mass: ArrayLike,
        friction: ArrayLike,
        restitution: ArrayLike,
        stride: int = 1,
        frame_rate: float = FRAME_RATE,
        gravity: ArrayLike = GRAVITY,
        floor: Floor | None = FLOOR,
        reference: Sequence[ArrayLike] | None = None,
        kinematic: ArrayLike = False,
    ) -> "Scene":
        """A scene from the paths of the bodies' points.

        Args:
            points: for each body, [frames, points, 3] in m. Point i is the same material point in every frame.
            mass: in kg. Like `friction` and `restitution`, it is one number or [bodies].
            stride: the frames of `frame_rate` (Hz) from one given frame to the next.
            gravity: in m/s², downwards or as a vector.
            reference: for each body, [points, 3] at the time the scene began. It is the first frame by default.
            kinematic: one or [bodies]. Such a body keeps its velocity whatever hits it.

        Raises:
            InputError: names the body and the cause.
        """
        check_timing(stride, frame_rate)
        gravity, floor = checked_environment(gravity, floor)
        check_limit(len(points), checks.MAX_BODIES, "bodies")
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
        return cls(with_details(bodies, kinematic=kinematic), int(stride), float(frame_rate), gravity, floor)

    @classmethod
    def from_meshes(
        cls,
        meshes: Sequence[Shape],
        *,
        positions: ArrayLike,
        quaternions: ArrayLike | None = None,
        velocities: ArrayLike | None = None,
        angular_velocities: ArrayLike | None = None,
        size: ArrayLike = 1.0,
        mass: ArrayLike,
        friction: ArrayLike,
        restitution: ArrayLike,
        stride: int = 1,
        frame_rate: float = FRAME_RATE,
        gravity: ArrayLike = GRAVITY,
        floor: Floor | None = FLOOR,
        max_points: int | None = None,
        kinematic: ArrayLike = False,
        centres_of_mass: ArrayLike | None = None,
        inertia: ArrayLike | None = None,
        up: Literal["y", "z"] = "z",
    ) -> "Scene":
        """A scene from meshes and their poses.

        Args:
            meshes: for each body, an OBJ, STL, PLY or GLB file, a trimesh, vertices [points, 3] in m, or a
                `Sphere`, `Box`, `Cylinder` or `Capsule`.
            positions: [bodies, 3] in m for a starting pose, or [frames, bodies, 3] for poses over time.
            quaternions: likewise [..., 4], w first.
            velocities: [bodies, 3] in m/s, for a starting pose. `hybrid` takes them for the centres of mass. The
                learned networks move each mesh's origin by them, to a second frame.
            angular_velocities: [bodies, 3] in rad/s. Both are in the world frame, and zero by default.
            size: scales a mesh. Like `mass` (kg), `friction` and `restitution`, it is one number or [bodies].
            stride: the frames of `frame_rate` (Hz) that one step takes.
            gravity: in m/s², downwards or as a vector.
            max_points: thins denser meshes by farthest-point sampling.
            kinematic: one or [bodies]. Such a body keeps its velocity whatever hits it, so at rest it is fixed.
            centres_of_mass: [bodies, 3] in m, in each body's frame. The density is uniform by default.
            inertia: [bodies, 3, 3] in kg m², about the centres of mass and along each body's axes.
            up: "y" stands meshes upright that were made with y up. The body's frame is the one after that.

        Raises:
            InputError: names the body and the cause.
        """
        check_timing(stride, frame_rate)
        gravity, floor = checked_environment(gravity, floor)
        count = len(meshes)
        check_limit(count, checks.MAX_BODIES, "bodies")
        sizes, properties = _each(size, count, "size"), _properties(count, mass, friction, restitution)
        names = [f"body {index} ({mesh})" if is_file(mesh) else f"body {index}" for index, mesh in enumerate(meshes)]
        for name, scale, own in zip(names, sizes, properties, strict=True):
            with naming(name):
                if not 0 < scale < np.inf:
                    raise InputError(f"its size is {scale:g}, but it must be positive.")
                checks.check_properties(*own)

        positions = as_array(positions, "positions").astype(np.float64)
        is_start = positions.ndim < 3
        positions = shaped(positions, (count, 3) if is_start else (None, count, 3), "positions")
        check_finite(positions, "positions", *("frame", "body")[is_start:])
        if quaternions is None:
            quaternions = np.broadcast_to(IDENTITY, (*positions.shape[:-1], 4))
        quaternions = checks.unit_quaternions(shaped(quaternions, (*positions.shape[:-1], 4), "quaternions"))
        if not is_start and (velocities is not None or angular_velocities is not None):
            raise InputError("give either poses over time, or one starting pose with velocities.")
        linear, angular = starting_velocities(count, velocities, angular_velocities)

        read, counts = read_shapes(meshes, names, max_points, up)
        check_size(counts, 2 if is_start else len(positions))
        shapes, solids, forms = sized_shapes(read, meshes, names, sizes, max_points)
        if is_start:
            start = positions, quaternions, linear, angular
            positions, quaternions = first_two_frames(shapes, solids, *start, gravity, floor, stride / frame_rate)

        bodies, rotations = [], rotation_matrix(quaternions)
        for index, shape in enumerate(shapes):
            poses = positions[:, index], rotations[:, index]
            with naming(names[index]):
                points = shape @ poses[1].mT + poses[0][:, None]
                bodies.append(make_body(points, properties[index], poses=poses, solid=solids[index]))
        moving = np.stack([linear, angular], axis=1)[None] if is_start else None
        details: dict[str, Any] = {"kinematic": kinematic, "centres_of_mass": centres_of_mass, "inertia": inertia}
        return cls(with_details(bodies, forms, moving, **details), int(stride), float(frame_rate), gravity, floor)


def check_timing(stride: float, frame_rate: float) -> None:
    if not (1 <= stride < np.inf and stride == int(stride)):
        raise InputError(f"the stride is {stride:g}, but it must be a whole number of frames, 1 or more.")
    if not 0 < frame_rate < np.inf:
        raise InputError(f"the frame rate is {frame_rate:g}, but it must be positive.")


def check_size(point_counts: Sequence[int], frames: int) -> None:
    if len(point_counts) == 0:
        raise InputError("the scene has no bodies.")
    check_limit(len(point_counts), checks.MAX_BODIES, "bodies")
    check_limit(max(point_counts), checks.MAX_BODY_POINTS, f"points in body {np.argmax(point_counts)}")
    check_limit(sum(point_counts), checks.MAX_SCENE_POINTS, "points in one scene")
    check_limit(frames, checks.MAX_FRAMES, "frames")
    if frames < 2:
        raise InputError(f"a velocity needs at least 2 frames, but the scene has {frames}.")


def checked_environment(gravity: ArrayLike, floor: Floor | None) -> tuple[tuple[float, ...], Floor | None]:
    vector = shaped(checks.gravity_vector(as_array(gravity, "gravity")), (3,), "gravity")
    check_finite(vector, "gravity")
    if floor is not None:
        if not isinstance(floor, Floor):
            raise InputError(f"floor must be a Floor or None, not a {type(floor).__name__}.")
        with naming("the floor"):
            floor = Floor(*(float(shaped(value, (), name)) for name, value in floor._asdict().items()))
            check_finite(np.array(floor.height), "its height")
            checks.check_property("friction", floor.friction)
            checks.check_property("restitution", floor.restitution)
    return tuple((vector + 0.0).tolist()), floor


def with_details(
    bodies: Sequence[Body],
    forms: Sequence[Primitive | SizedMesh | None] | None = None,
    velocities: Float[np.ndarray, "seen bodies 2 3"] | None = None,
    *,
    kinematic: ArrayLike = False,
    centres_of_mass: ArrayLike | None = None,
    inertia: ArrayLike | None = None,
) -> tuple[Body, ...]:
    """The bodies with what only a solver reads. A centre of mass or an inertia that is all NaN is not given."""
    count, fixed = len(bodies), _each(kinematic, len(bodies), "kinematic")
    if not np.isin(fixed, (0, 1)).all():
        raise InputError("kinematic must be True or False for each body.")
    centres, tensors = (
        [None] * count
        if value is None
        else [None if np.isnan(x).all() else x for x in shaped(value, shape, name).astype(float)]
        for value, shape, name in (
            (centres_of_mass, (count, 3), "centres_of_mass"),
            (inertia, (count, 3, 3), "inertia"),
        )
    )
    detailed = []
    for index, (body, centre, tensor) in enumerate(zip(bodies, centres, tensors, strict=True)):
        with naming(f"body {index}"):
            checks.check_mass_distribution(body.shape, centre, tensor)
        form, own = forms[index] if forms else None, None if velocities is None else velocities[:, index]
        details: dict[str, Any] = {"kinematic": bool(fixed[index]), "centre_of_mass": centre, "inertia": tensor}
        detailed.append(dataclasses.replace(body, form=form, velocities=own, **details))
    return tuple(detailed)


def _each(value: ArrayLike, count: int, name: str) -> Float[np.ndarray, " bodies"]:
    array = as_array(value, name).astype(np.float64)
    return np.full(count, array) if array.ndim == 0 else shaped(array, (count,), name)


def _properties(count: int, *values: ArrayLike) -> list[Properties]:
    columns = (_each(value, count, name) for name, value in zip(Properties._fields, values, strict=True))
    return [Properties(*row) for row in zip(*columns, strict=True)]
