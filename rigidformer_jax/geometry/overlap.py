"""How deep convex hulls overlap, and how far one can fall before it lands on another. All on the host.

The overlap along any axis is an upper bound on the depth, so a few fixed axes rule out most pairs at little cost.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial import ConvexHull, QhullError

Corners = Float[np.ndarray, "corners 3"]
Parts = Float[np.ndarray, "parts corners 3"]

# The coordinate axes, and the diagonals of a cube's faces and of the cube.
AXES = np.array([axis for axis in itertools.product((-1.0, 0.0, 1.0), repeat=3) if axis < (0, 0, 0)])
AXES /= np.linalg.norm(AXES, axis=1, keepdims=True)
_NEXT, _AFTER_NEXT = [1, 2, 0], [2, 0, 1]
_PARALLEL = 1e-9  # below this, two unit vectors count as parallel
_MOST_EDGES = 512  # trying every separating axis costs the square of the edges; past this many, a search is quicker
_FACES_PER_ROUND = 64
_UPRIGHT = 0.01  # a face whose normal is this near the horizontal carries nothing
_BOXES_AT_ONCE = 64
_TOUCH = 1e-6  # metres


class Convex(NamedTuple):
    """A convex polyhedron. Directions have unit length."""

    corners: Corners
    normals: Float[np.ndarray, "faces 3"]
    edges: Float[np.ndarray, "edges 3"]
    edge_normals: Float[np.ndarray, "2 edges 3"]  # the normals of each edge's two faces

    @classmethod
    def of_hull(cls, hull: ConvexHull) -> "Convex":
        normals = hull.equations[:, :3]
        # Neighbour k of a triangle lies opposite its corner k.
        face, corner = np.nonzero(hull.neighbors > np.arange(len(normals))[:, None])
        edge_normals = np.stack([normals[face], normals[hull.neighbors[face, corner]]])
        ends = hull.points[hull.simplices[face, (corner + 1) % 3]] - hull.points[hull.simplices[face, (corner + 2) % 3]]
        is_sharp = np.linalg.norm(edge_normals[0] - edge_normals[1], axis=-1) > _PARALLEL
        return cls(hull.points[hull.vertices], normals, _unit(ends[is_sharp]), edge_normals[:, is_sharp])

    @classmethod
    def of_triangle(cls, corners: Float[np.ndarray, "3 3"]) -> "Convex":
        edges = _unit(corners[_NEXT] - corners)
        normal = _unit(_cross(edges[:1], edges[1:2]))
        return cls(corners, normal, edges, np.stack([normal, -normal]).repeat(3, axis=1))

    def placed(self, rotation: Float[np.ndarray, "3 3"], offset: Float[np.ndarray, "3"], scale: float) -> "Convex":
        corners, normals, edges, edge_normals = (vectors @ rotation.T for vectors in self)
        return Convex(scale * corners + offset, normals, edges, edge_normals)


def overlap_depth(first: Convex, second: Convex, *, beyond: float = 0.0) -> float:
    """The length of the shortest translation that separates the two, or `beyond` if that is more."""
    if len(first.edges) + len(second.edges) > _MOST_EDGES:
        return _expanding_polytope(first.corners, second.corners, beyond)
    depth = _min_overlap(first, second, np.concatenate([first.normals, second.normals]))
    if depth <= beyond:
        return beyond
    # The direction is a face's normal, or else it is perpendicular to an edge of each. Two edges can only touch if the
    # normals of each one's two faces point to opposite sides along the other edge, which few pairs do.
    own_sides, other_sides = first.edge_normals @ second.edges.T > 0, first.edges @ second.edge_normals.mT > 0
    can_touch = (own_sides[0] != own_sides[1]) & (other_sides[0] != other_sides[1])
    own, other = np.divmod(np.flatnonzero(can_touch), len(second.edges))
    axes = _cross(first.edges[own], second.edges[other])
    lengths = np.sqrt(np.einsum("ij,ij->i", axes, axes))
    axes = axes[lengths > _PARALLEL] / lengths[lengths > _PARALLEL, None]
    return max(beyond, min(depth, _min_overlap(first, second, axes)))


def _expanding_polytope(first: Corners, second: Corners, beyond: float) -> float:
    """The depth is the origin's in the Minkowski difference. Grows a hull inside that, nearest faces first."""
    axes, depth = np.concatenate([np.eye(3), -np.eye(3)]), np.inf
    known: set[tuple[int, int]] = set()
    while True:
        own, other = (axes @ first.T).argmax(axis=1), (axes @ second.T).argmin(axis=1)
        depth = min(depth, float(np.einsum("ij,ij->i", axes, first[own] - second[other]).min()))
        # If the nearest face cannot be pushed out, it is a face of the whole difference.
        if depth <= beyond or (own[0], other[0]) in known:
            return max(beyond, depth)
        known.update(zip(own, other, strict=True))
        own, other = np.resize(np.array(list(known)), (max(4, len(known)), 2)).T
        # The first few differences may not span a volume. Qhull takes them if there are four and it may joggle.
        planes = ConvexHull(first[own] - second[other], qhull_options="QJ").equations
        axes = planes[np.argsort(-planes[:, 3])[:_FACES_PER_ROUND], :3]


def _min_overlap(first: Convex, second: Convex, axes: Float[np.ndarray, "axes 3"]) -> float:
    own, other = first.corners @ axes.T, second.corners @ axes.T
    return float(interval_overlap(own.min(0), own.max(0), other.min(0), other.max(0)).min(initial=np.inf))


def interval_overlap(low: np.ndarray, high: np.ndarray, other_low: np.ndarray, other_high: np.ndarray) -> np.ndarray:
    """The shortest shift that separates two intervals, which is negative if they are apart. The arrays broadcast."""
    return np.minimum(high - other_low, other_high - low)


def _cross(first: Float[np.ndarray, "n 3"], second: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    return first[:, _NEXT] * second[:, _AFTER_NEXT] - first[:, _AFTER_NEXT] * second[:, _NEXT]


def _unit(vectors: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def boxes_meet(first: Float[np.ndarray, "... 2 3"], second: Float[np.ndarray, "... 2 3"]) -> Bool[np.ndarray, "..."]:
    """Boxes are their lower and upper corners."""
    return np.asarray(((first[..., 0, :] <= second[..., 1, :]) & (second[..., 0, :] <= first[..., 1, :])).all(axis=-1))


def pairs_that_meet(boxes: Float[np.ndarray, "n 2 3"]) -> Iterator[tuple[int, int]]:
    for start in range(0, len(boxes), _BOXES_AT_ONCE):
        meet = boxes_meet(boxes[start : start + _BOXES_AT_ONCE, None], boxes[start:])
        yield from ((first, second) for first, second in (start + np.argwhere(meet)).tolist() if first < second)


def depth_beyond(first: Parts, second: Parts, beyond: float) -> float | None:
    """The shortest translation that would separate the deepest pair of parts, if it is longer than `beyond`."""
    depth = beyond
    for own, other in _candidates(first, second, beyond):
        depth = _expanding_polytope(own, other, depth)
    return depth if depth > beyond else None


def room_to_fall(upper: Parts, lower: Parts, *, most: float, sunk: float) -> float:
    """How far `upper` can fall, up to `most`, before it lands on `lower`. It may be `sunk` into it already."""
    for own, other in _candidates(upper, lower, _TOUCH, fall=most):
        try:
            planes = ConvexHull((np.unique(own, axis=0)[:, None] - np.unique(other, axis=0)).reshape(-1, 3)).equations
        except QhullError:  # Both are flat, and parallel.
            continue
        # After a fall of s they overlap if (0, 0, s) is behind every plane of their Minkowski difference.
        slope, offset = planes[:, 2], planes[:, 3]
        lands, leaves, upright = slope < -_UPRIGHT, slope > _UPRIGHT, np.abs(slope) <= _UPRIGHT
        enter = np.max(-offset[lands] / slope[lands], initial=-np.inf)
        leave = np.min(-offset[leaves] / slope[leaves], initial=np.inf)
        if -sunk < enter and abs(enter) + _TOUCH < leave and (offset[upright] < -_TOUCH).all():
            most = min(most, max(float(enter), 0.0))
    return most


def _candidates(first: Parts, second: Parts, beyond: float, fall: float = 0) -> Iterator[tuple[Corners, Corners]]:
    """The pairs of parts that may overlap by more than `beyond`, within a `fall` of `first`."""
    own, other = (first @ AXES.T)[:, None], second @ AXES.T
    bounds = interval_overlap(own.min(axis=2), own.max(axis=2), other.min(axis=1), other.max(axis=1))
    for i, j in np.argwhere((bounds + fall * np.abs(AXES[:, 2])).min(axis=-1) > beyond):
        apart = first[i].mean(axis=0) - second[j].mean(axis=0)
        overlap = (second[j] @ apart).max() - (first[i] @ apart).min() + fall * abs(apart[2])
        if overlap >= beyond * np.linalg.norm(apart):
            yield first[i], second[j]
