"""A pinhole camera, and what its rays hit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.errors import require
from rigidformer_jax.geometry.mesh import Mesh, joined

# Of a body in a partial view. With fewer points it counts as unobserved.
FEWEST_POINTS, MOST_POINTS = 16, 1024
MOST_CANDIDATES = 2 * MOST_POINTS  # that farthest-point sampling chooses from


class Camera(NamedTuple):
    eye: Float[np.ndarray, "3"]
    axes: Float[np.ndarray, "3 3"]  # rows: right, down, forward
    focal: float  # in pixels
    centre: Float[np.ndarray, "2"]  # the pixel straight ahead
    width: int
    height: int

    @classmethod
    def aimed(
        cls, eye: Float[np.ndarray, "3"], target: Float[np.ndarray, "3"], *, degrees: float, width: int, height: int
    ) -> "Camera":
        """An upright camera whose picture spans `degrees` from top to bottom."""
        forward = (target - eye) / np.linalg.norm(target - eye)
        azimuth = math.atan2(forward[1], forward[0])
        right = np.array([math.sin(azimuth), -math.cos(azimuth), 0])
        focal = height / 2 / math.tan(math.radians(degrees) / 2)
        axes = np.stack([right, np.cross(forward, right), forward])
        return cls(eye, axes, focal, np.array([width, height]) / 2, width, height)

    def project(self, points: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3"]:
        """Column, row and the inverse of the depth, which is linear across a triangle's image. NaN behind the eye."""
        local = (points - self.eye) @ self.axes.T
        inverse_depth = 1 / np.where(local[..., 2:] > 1e-6, local[..., 2:], np.nan)
        return np.concatenate([self.focal * local[..., :2] * inverse_depth + self.centre, inverse_depth], axis=-1)

    def rays(self, pixels: Int[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 3"]:
        """From the eye through the middles of these columns and rows, to a depth of 1."""
        return (pixels + 0.5 - self.centre) / self.focal @ self.axes[:2] + self.axes[2]

    def floor_points(self) -> Float[np.ndarray, "height width 2"]:
        """Where each pixel's ray meets z = 0. A ray that does not descend ends far away."""
        rays = self.rays(np.stack(np.meshgrid(np.arange(self.width), np.arange(self.height)), axis=-1))
        return self.eye[:2] + rays[..., :2] * self.eye[2] / np.maximum(-rays[..., 2:], 1e-6)


class Hits(NamedTuple):
    """The pixels that see a mesh, row after row."""

    pixels: Int[np.ndarray, "n 2"]  # column and row
    mesh: Int[np.ndarray, " n"]
    points: Float[np.ndarray, "n 3"]


def ray_intersector() -> type:
    require("embreex", extra="partial")
    from trimesh.ray.ray_pyembree import RayMeshIntersector  # Slow to import.

    return RayMeshIntersector


def cast_rays(camera: Camera, meshes: Sequence[Mesh]) -> Hits:
    """The nearest hit of each pixel's ray, among meshes in world coordinates."""
    from trimesh import Trimesh

    # Bodies fill a few percent of a picture, so only their bounding rectangles get rays.
    covered, size = np.zeros((camera.height, camera.width), bool), (camera.width, camera.height)
    for mesh in meshes:
        corners = camera.project(mesh.vertices)[:, :2]
        behind = np.isnan(corners[:, 0])
        if not behind.all():
            bounds = [(0, 0), size] if behind.any() else [corners.min(axis=0), corners.max(axis=0) + 1]
            (left, top), (right, bottom) = np.clip(bounds, 0, size).astype(int)
            covered[top:bottom, left:right] = True
    pixels = np.column_stack(np.divmod(np.flatnonzero(covered), camera.width)[::-1])
    whole, rays = joined(meshes), camera.rays(pixels)
    faces, hit, points = ray_intersector()(Trimesh(whole.vertices, whole.faces, process=False)).intersects_id(
        np.broadcast_to(camera.eye, rays.shape), rays, multiple_hits=False, return_locations=True
    )
    order, owner = np.argsort(hit), np.repeat(np.arange(len(meshes)), [len(mesh.faces) for mesh in meshes])
    return Hits(pixels[hit[order]], owner[faces[order]], points[order])


def candidates(count: int, random: np.random.Generator) -> Int[np.ndarray, " kept"]:
    """Which of a body's seen points go on to farthest-point sampling: all, or a random choice of too many."""
    if count <= MOST_CANDIDATES:
        return np.arange(count)
    return np.sort(random.choice(count, MOST_CANDIDATES, replace=False))
