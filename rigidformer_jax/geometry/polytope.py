"""The faces of a convex hull, as polygons."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import ConvexHull

from rigidformer_jax.geometry.farthest import farthest_point_order

_FLAT = 1e-3  # how far from a face's plane its corners may be
_ALIKE = 0.999  # the cosine between the normals of its triangles


class Polytope(NamedTuple):
    corners: Float[np.ndarray, "corners 3"]
    normals: Float[np.ndarray, "faces 3"]
    offsets: Float[np.ndarray, " faces"]
    faces: Int[np.ndarray, "faces most"]  # anticlockwise from outside. A face with fewer corners repeats its last.


def polytope_of(points: Float[np.ndarray, "n 3"], most: int) -> Polytope:
    """For points that reach to about the unit sphere. A face keeps `most` corners, spread over it."""
    hull = ConvexHull(points)
    triangles, planes = np.searchsorted(hull.vertices, hull.simplices), hull.equations
    corners = points[hull.vertices]
    areas = np.linalg.norm(np.cross(*(corners[triangles[:, 1:]] - corners[triangles[:, :1]]).swapaxes(0, 1)), axis=1)
    is_on = abs(planes[:, :3] @ corners.T + planes[:, 3:]) < _FLAT
    waiting, normals, faces = np.ones(len(triangles), bool), [], []
    # The largest triangles have the best planes, and take in those that lie in them.
    for triangle in np.argsort(-areas, kind="stable"):
        if not waiting[triangle]:
            continue
        normal = planes[triangle, :3]
        merged = waiting & is_on[triangle][triangles].all(axis=1) & (planes[:, :3] @ normal > _ALIKE)
        waiting &= ~merged
        face = np.unique(triangles[merged])
        if len(face) > most:
            face = face[farthest_point_order(corners[face], most)]
        arms = corners[face] - corners[face].mean(axis=0)
        face = face[np.argsort(np.arctan2(np.cross(arms[0], arms) @ normal, arms @ arms[0]))]
        normals.append(normal)
        faces.append(face[np.minimum(np.arange(most), len(face) - 1)])
    return Polytope(corners, np.array(normals), (np.array(normals) @ corners.T).max(axis=1), np.array(faces))
