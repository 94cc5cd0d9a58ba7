"""Turns users' meshes and starting velocities into points and poses."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import Mesh, read_mesh
from rigidformer_jax.scene.body import point_order
from rigidformer_jax.scene.checks import ANCHORS, check_finite, check_shape, shaped
from rigidformer_jax.scene.limits import MAX_BODY_POINTS
from rigidformer_jax.scene.units import GRAVITY


def as_mesh(mesh: PathLike | Mesh | Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if is_file(mesh):
        return read_mesh(mesh)
    return Mesh(shaped(mesh, (None, 3), "its array of vertices").astype(np.float64))


def sized_vertices(mesh: Mesh, size: float, max_points: int | None) -> Float[np.ndarray, "points 3"]:
    vertices = mesh.vertices
    check_finite(vertices, "its shape", "point")
    if not 0 < size < np.inf:
        raise InputError(f"its size is {size:g}, but it must be positive.")
    if max_points is not None and not ANCHORS <= max_points <= MAX_BODY_POINTS:
        raise InputError(f"max_points is {max_points}, but it must lie between {ANCHORS} and {MAX_BODY_POINTS:,}.")
    if max_points is not None and len(vertices) > max_points:
        vertices = vertices[np.sort(point_order(vertices, max_points))]
    if len(vertices) > MAX_BODY_POINTS:
        raise InputError(f"{len(vertices):,} points are past the limit of {MAX_BODY_POINTS:,}. Set max_points.")
    check_shape(vertices)
    return size * vertices


def first_two_frames(
    shapes: Sequence[Float[np.ndarray, "points 3"]],
    positions: Float[np.ndarray, "bodies 3"],
    rotations: Float[np.ndarray, "bodies 3 3"],
    velocities: Any,
    angular_velocities: Any,
    *,
    seconds: float,
) -> tuple[Float[np.ndarray, "2 bodies 3"], Float[np.ndarray, "2 bodies 3 3"]]:
    """The starting poses, and those after a short free flight."""
    rates = []
    for name, value in (("velocities", velocities), ("angular_velocities", angular_velocities)):
        rates.append(np.zeros_like(positions) if value is None else shaped(value, positions.shape, name))
        check_finite(rates[-1], name, "body")
    moved = positions + seconds * rates[0]
    turned = Rotation.from_rotvec(seconds * rates[1]).as_matrix() @ rotations
    # Gravity stops at the floor, so that a body which rests there does not start by sinking.
    clearance = moved[:, 2] + [
        np.min(shape @ turn[2], initial=np.inf) for shape, turn in zip(shapes, turned, strict=True)
    ]
    moved[:, 2] -= np.clip(clearance, 0, GRAVITY * seconds**2 / 2)
    return np.stack([positions, moved]), np.stack([rotations, turned])


def is_file(mesh: Any) -> bool:
    return isinstance(mesh, str | os.PathLike)
