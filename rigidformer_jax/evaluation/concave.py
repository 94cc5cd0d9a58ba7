"""How deep points lie inside a closed surface of any shape."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

# Rays run along the z axis of this frame. It is askew, so that they miss the edges of meshes that are built on a grid.
_ASKEW = Rotation.from_rotvec([0.6180339887, 0.4142135624, 0.3027756377]).as_matrix()


class ClosedSurface:
    def __init__(self, triangles: Float[np.ndarray, "triangles 3 3"]) -> None:
        self._triangles = triangles @ _ASKEW
        self._centres = self._triangles.mean(axis=1)
        self._radii = np.linalg.norm(self._triangles - self._centres[:, None], axis=-1).max(axis=1)
        self._lower, self._upper = self._triangles.min(axis=(0, 1)), self._triangles.max(axis=(0, 1))
        self._tree = KDTree(self._centres)

    def deepest(self, points: Float[np.ndarray, "points 3"], *, beyond: float = 0.0) -> float:
        """The largest distance to the surface from a point inside it, or `beyond` if that is more."""
        points = points @ _ASKEW
        points = points[((points > self._lower + beyond) & (points < self._upper - beyond)).all(axis=1)]
        if not len(points):
            return beyond
        points = points[self._contains(points)]
        bounds = self._tree.query(points)[0]
        for index in np.argsort(-bounds):
            if bounds[index] <= beyond:
                break
            beyond = max(beyond, self._distance(points[index], at_most=bounds[index]))
        return beyond

    def _contains(self, points: Float[np.ndarray, "points 3"]) -> Bool[np.ndarray, " points"]:
        """A ray from inside crosses the surface an odd number of times, whichever way its triangles face."""
        near = KDTree(points[:, :2]).query_ball_point(self._centres[:, :2], self._radii)
        point = np.concatenate(near).astype(int)
        corners = self._triangles.repeat([len(each) for each in near], axis=0) - points[point, None]
        after, last = np.roll(corners, -1, axis=1), np.roll(corners, -2, axis=1)
        weights = after[..., 0] * last[..., 1] - after[..., 1] * last[..., 0]
        weights *= np.sign(weights[:, :1])
        crosses = (weights > 0).all(axis=1) & ((weights * corners[..., 2]).sum(axis=1) > 0)
        return np.bincount(point[crosses], minlength=len(points)) % 2 == 1

    def _distance(self, point: Float[np.ndarray, "3"], *, at_most: float) -> float:
        corners = self._triangles[np.linalg.norm(self._centres - point, axis=1) <= at_most + self._radii] - point
        edges = np.roll(corners, -1, axis=1) - corners
        along = np.clip(-(corners * edges).sum(axis=-1) / (edges**2).sum(axis=-1), 0, 1)
        to_edges = np.linalg.norm(corners + along[..., None] * edges, axis=-1)

        normals = np.cross(edges[:, 0], edges[:, 1])
        is_over = ((np.cross(corners, edges) * normals[:, None]).sum(axis=-1) > 0).all(axis=1)
        heights = np.abs((corners[:, 0] * normals).sum(axis=-1))[is_over] / np.linalg.norm(normals[is_over], axis=-1)
        return float(heights.min(initial=to_edges.min()))
