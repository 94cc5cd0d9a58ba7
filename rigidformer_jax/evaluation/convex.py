"""How deep two convex polyhedra overlap."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull

_NEXT, _AFTER_NEXT = [1, 2, 0], [2, 0, 1]
# Below this, two unit vectors count as parallel.
_PARALLEL = 1e-9
# Trying every separating axis costs the square of the number of edges. Past this many, a search is quicker.
_MOST_EDGES = 512
_FACES_PER_ROUND = 64


class Convex(NamedTuple):
    """Directions have unit length."""

    corners: Float[np.ndarray, "corners 3"]
    normals: Float[np.ndarray, "faces 3"]
    edges: Float[np.ndarray, "edges 3"]
    beside: Float[np.ndarray, "2 edges 3"]  # the normals of each edge's two faces

    @classmethod
    def of_hull(cls, hull: ConvexHull) -> "Convex":
        normals = hull.equations[:, :3]
        # Neighbour k of a triangle lies opposite its corner k.
        face, corner = np.nonzero(hull.neighbors > np.arange(len(normals))[:, None])
        beside = np.stack([normals[face], normals[hull.neighbors[face, corner]]])
        ends = hull.points[hull.simplices[face, (corner + 1) % 3]] - hull.points[hull.simplices[face, (corner + 2) % 3]]
        is_fold = np.linalg.norm(beside[0] - beside[1], axis=-1) > _PARALLEL
        return cls(hull.points[hull.vertices], normals, _unit(ends[is_fold]), beside[:, is_fold])

    @classmethod
    def of_triangle(cls, corners: Float[np.ndarray, "3 3"]) -> "Convex":
        edges = _unit(corners[_NEXT] - corners)
        normal = _unit(_cross(edges[:1], edges[1:2]))
        return cls(corners, normal, edges, np.stack([normal, -normal]).repeat(3, axis=1))

    def placed(self, rotation: Float[np.ndarray, "3 3"], offset: Float[np.ndarray, "3"], scale: float) -> "Convex":
        corners, normals, edges, beside = (vectors @ rotation.T for vectors in self)
        return Convex(scale * corners + offset, normals, edges, beside)


def overlap_depth(first: Convex, second: Convex, *, beyond: float = 0.0) -> float:
    """The length of the shortest translation that separates the two, or `beyond` if that is more."""
    if len(first.edges) + len(second.edges) > _MOST_EDGES:
        return _by_expanding(first.corners, second.corners, beyond)
    depth = _least_overlap(first, second, np.concatenate([first.normals, second.normals]))
    if depth <= beyond:
        return beyond
    # The direction is a face's normal, or else it is square to an edge of each. Two edges can only touch if the
    # normals of each one's two faces point to opposite sides along the other edge, which few pairs do.
    own_sides, other_sides = first.beside @ second.edges.T > 0, first.edges @ second.beside.mT > 0
    can_touch = (own_sides[0] != own_sides[1]) & (other_sides[0] != other_sides[1])
    own, other = np.divmod(np.flatnonzero(can_touch), len(second.edges))
    axes = _cross(first.edges[own], second.edges[other])
    lengths = np.sqrt(np.einsum("ij,ij->i", axes, axes))
    axes = axes[lengths > _PARALLEL] / lengths[lengths > _PARALLEL, None]
    return max(beyond, min(depth, _least_overlap(first, second, axes)))


def _by_expanding(first: Float[np.ndarray, "m 3"], second: Float[np.ndarray, "n 3"], beyond: float) -> float:
    """The depth is the origin's in the set of differences. Grows a hull inside that set, nearest faces first."""
    axes, depth = np.concatenate([np.eye(3), -np.eye(3)]), np.inf
    known: set[tuple[int, int]] = set()
    while True:
        own, other = (axes @ first.T).argmax(axis=1), (axes @ second.T).argmin(axis=1)
        depth = min(depth, float(np.einsum("ij,ij->i", axes, first[own] - second[other]).min()))
        # If the nearest face cannot be pushed out, it is a face of the whole set.
        if depth <= beyond or (own[0], other[0]) in known:
            return max(beyond, depth)
        known.update(zip(own, other, strict=True))
        own, other = np.resize(np.array(list(known)), (max(4, len(known)), 2)).T
        # The first few differences may not span a volume. Qhull takes them if there are four and it may joggle.
        planes = ConvexHull(first[own] - second[other], qhull_options="QJ").equations
        axes = planes[np.argsort(-planes[:, 3])[:_FACES_PER_ROUND], :3]


def _least_overlap(first: Convex, second: Convex, axes: Float[np.ndarray, "axes 3"]) -> float:
    own, other = first.corners @ axes.T, second.corners @ axes.T
    overlaps = np.minimum(own.max(axis=0) - other.min(axis=0), other.max(axis=0) - own.min(axis=0))
    return float(overlaps.min(initial=np.inf))


def _cross(first: Float[np.ndarray, "n 3"], second: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    return first[:, _NEXT] * second[:, _AFTER_NEXT] - first[:, _AFTER_NEXT] * second[:, _NEXT]


def _unit(vectors: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
