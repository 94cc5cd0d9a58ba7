"""Turns users' meshes and starting velocities into points and poses."""

import os
import sys
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import Mesh, checked_mesh, read_mesh, tidied
from rigidformer_jax.geometry.overlap import boxes_meet, room_to_fall
from rigidformer_jax.geometry.primitives import Primitive
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.solid import Solid, part_labels, solid_of
from rigidformer_jax.physics.flight import displacement, orientation_after
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.body import SizedMesh, point_order
from rigidformer_jax.scene.checks import ANCHORS, MAX_BODY_POINTS, as_array, check_finite, check_limit, shaped
from rigidformer_jax.scene.environment import ALLOWED_DEPTH, Floor

Points = Float[np.ndarray, "points 3"]
Shape = PathLike | Primitive | Mesh | ArrayLike
Vectors = Float[np.ndarray, "bodies 3"]


def read_shapes(
    meshes: Sequence[Shape], names: Sequence[str], max_points: int | None, up: str
) -> tuple[list[Mesh], list[int]]:
    """Each body's mesh, and how many points it will have. A mesh that is listed several times is read once."""
    if max_points is not None and not ANCHORS <= max_points <= MAX_BODY_POINTS:
        raise InputError(f"max_points is {max_points}, but it must lie between {ANCHORS} and {MAX_BODY_POINTS:,}.")
    if up not in ("y", "z"):
        raise InputError(f"up is {up!r}, but it must be 'y' or 'z'.")
    known: dict[object, Mesh] = {}
    read, counts, total = [], [], 0
    # In a list they all stay alive, so that no two have the same id.
    for name, given in zip(names, list(meshes), strict=True):
        key = os.path.realpath(given) if is_file(given) else given if isinstance(given, Primitive) else id(given)
        with naming(name):
            if key not in known:
                known[key] = given.mesh if isinstance(given, Primitive) else _as_mesh(given, up)
            read.append(known[key])
            counts.append(min(len(known[key].vertices), max_points or sys.maxsize))
            if counts[-1] > MAX_BODY_POINTS:
                raise InputError(f"{counts[-1]:,} points are past the limit of {MAX_BODY_POINTS:,}. Set max_points.")
            total += counts[-1]
            check_limit(total, checks.MAX_SCENE_POINTS, "points in one scene")
    return read, counts


def _as_mesh(given: Any, up: str) -> Mesh:
    if is_file(given):
        mesh = read_mesh(given)
    elif hasattr(given, "vertices") and not isinstance(given, Mesh):  # such as trimesh's
        mesh = tidied(
            checked_mesh(as_array(given.vertices, "its vertices"), as_array(getattr(given, "faces", []), "its faces"))
        )
    else:
        mesh = (
            given
            if isinstance(given, Mesh)
            else Mesh(shaped(given, (None, 3), "its array of vertices").astype(np.float64))
        )
        check_finite(mesh.vertices, "its shape", "point")
    return mesh if up == "z" else Mesh(mesh.vertices[:, [0, 2, 1]] * [1, -1, 1], mesh.faces)


def sized_shapes(
    meshes: Sequence[Mesh],
    given: Sequence[Shape],
    names: Sequence[str],
    sizes: Float[np.ndarray, " bodies"],
    max_points: int | None,
) -> tuple[list[Points], list[Solid], list[Primitive | SizedMesh]]:
    """Each body's points, solid and form. Each mesh is thinned and hulled once."""
    points: dict[Mesh, Points] = {}
    for name, mesh in zip(names, meshes, strict=True):
        if mesh not in points:
            points[mesh] = mesh.vertices
            if max_points is not None and len(mesh.vertices) > max_points:
                points[mesh] = mesh.vertices[np.sort(point_order(mesh.vertices, max_points))]
            with naming(name):
                checks.check_shape(points[mesh])
    primitives = {mesh: own for mesh, own in zip(meshes, given, strict=True) if isinstance(own, Primitive)}
    solids = {
        mesh: primitives[mesh].solid if mesh in primitives else solid_of(mesh.vertices, part_labels(mesh))
        for mesh in points
    }
    sized = [SizedMesh(*each) for each in zip(meshes, sizes, strict=True)]
    forms = [primitives[own.mesh].scaled(own.size) if own.mesh in primitives else own for own in sized]
    return [size * points[mesh] for mesh, size in sized], [solids[mesh].scaled(size) for mesh, size in sized], forms


def starting_velocities(count: int, linear: ArrayLike | None, angular: ArrayLike | None) -> list[Vectors]:
    both = []
    for name, value in (("velocities", linear), ("angular_velocities", angular)):
        both.append(np.zeros((count, 3)) if value is None else shaped(value, (count, 3), name).astype(np.float64))
        check_finite(both[-1], name, "body")
    return both


def first_two_frames(
    shapes: Sequence[Points],
    solids: Sequence[Solid],
    positions: Vectors,
    quaternions: Float[np.ndarray, "bodies 4"],
    velocities: Vectors,
    angular_velocities: Vectors,
    gravity: tuple[float, ...],
    floor: Floor | None,
    seconds: float,
) -> tuple[Float[np.ndarray, "2 bodies 3"], Float[np.ndarray, "2 bodies 4"]]:
    """The starting poses, and those after a short flight in which gravity takes a body no further than its support."""
    later = orientation_after(quaternions, angular_velocities, seconds)
    moved = positions + displacement(velocities, np.array(gravity), seconds)
    if floor and (fall := -displacement(np.zeros(3), np.array(gravity), seconds)[2]) > 0:
        moved[:, 2] += fall
        poses = list(zip(rotation_matrix(later), moved, strict=True))
        lowest = [np.min(shape @ rotation[2]) + at[2] for shape, (rotation, at) in zip(shapes, poses, strict=True)]
        parts = [solid.parts @ rotation.T + at for solid, (rotation, at) in zip(solids, poses, strict=True)]
        moved[:, 2] -= _falls(parts, np.array(lowest) - floor.height, fall)
    return np.stack([positions, moved]), np.stack([quaternions, later])


def _falls(
    parts: Sequence[Float[np.ndarray, "parts 64 3"]], clearance: Float[np.ndarray, " bodies"], free: float
) -> Float[np.ndarray, " bodies"]:
    """How far each body falls: `free`, or until the floor or a body that has stopped is in its way."""
    falls, waiting = np.clip(clearance, 0, free), np.ones(len(parts), bool)
    boxes = np.array([(own.min(axis=(0, 1)) - [0, 0, free], own.max(axis=(0, 1))) for own in parts])
    # Dijkstra's algorithm, from the floor upwards.
    while (stopped := waiting & (falls < free)).any():
        below = int(np.where(stopped, falls, np.inf).argmin())
        waiting[below] = False
        for above in np.flatnonzero(boxes_meet(boxes, boxes[below]) & (falls > falls[below])).tolist():
            most = falls[above] - falls[below]
            falls[above] = falls[below] + room_to_fall(parts[above], parts[below], most=most, sunk=ALLOWED_DEPTH)
    return falls


def is_file(mesh: object) -> TypeGuard[PathLike]:
    return isinstance(mesh, str | os.PathLike)
