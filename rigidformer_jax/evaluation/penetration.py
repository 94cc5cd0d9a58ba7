"""How deep bodies are inside each other, which errors of position do not show.

The depth of two bodies is the largest, over a convex part of each, of the shortest translation that separates those
parts. Where a closed piece is concave, the distance to its surface from the other body's deepest vertex counts too.
So it is exact for convex bodies, and never more than the translation that would separate the whole bodies.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import ConvexHull, KDTree, QhullError
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.evaluation.protocol import PoseSequence
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.overlap import AXES, Convex, interval_overlap, overlap_depth
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.shells import is_closed, pieces
from rigidformer_jax.world.segments import starts

# Rays run along the z axis of this frame. It is askew, so that they miss the edges of meshes that are built on a grid.
_ASKEW = Rotation.from_rotvec([0.6180339887, 0.4142135624, 0.3027756377]).as_matrix()
# A piece is convex if it departs from its hull by no more than this fraction of its width and of its area.
_CONVEX_TOLERANCE = 1e-3
# A triangle thinner than this fraction of its length has no usable normal.
_SLIVER = 1e-9
_MOST_PAIRS = 2**20  # of parts, or of a point and a plane, that are compared at once


class ClosedSurface:
    """A closed surface of any shape, which tells how deep points lie inside it."""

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


class CollisionShape:
    """A mesh with faces. Each connected piece that is convex is one part; of any other piece, each triangle is."""

    def __init__(self, mesh: Mesh) -> None:
        self.hulls: list[Convex] = []
        # Convex parts that touch may share coordinates, so equal vertices are joined only in what is left after them.
        vertices, same = np.unique(mesh.vertices, axis=0, return_inverse=True)
        left = same.ravel()[np.concatenate([mesh.faces[:0], *self._take_hulls(mesh.vertices, mesh.faces)])]
        left = left[(left != np.roll(left, 1, axis=1)).all(axis=1)]
        others = self._take_hulls(vertices, left)
        self.concave = [ClosedSurface(vertices[faces]) for faces in others if is_closed(faces)]
        self.is_open = len(self.concave) < len(others)

        triangles = vertices[np.concatenate([left[:0], *others])]
        longest = np.linalg.norm(triangles - np.roll(triangles, 1, axis=1), axis=-1).max(axis=1)
        self.triangles = triangles[_areas(triangles) > _SLIVER * longest**2]
        self.vertices = mesh.vertices[np.unique(mesh.faces)]
        self.centre = (self.vertices.min(axis=0) + self.vertices.max(axis=0)) / 2
        self.radius = float(np.linalg.norm(self.vertices - self.centre, axis=1).max())

        # All parts' corners in one list, and a sphere around each part.
        counts = np.array([len(hull.corners) for hull in self.hulls] + [3] * len(self.triangles), dtype=int)
        self.corners = np.concatenate([*(hull.corners for hull in self.hulls), self.triangles.reshape(-1, 3)])
        self.starts = starts(counts)
        self.centres = np.add.reduceat(self.corners, self.starts) / counts[:, None]
        distances = np.linalg.norm(self.corners - self.centres.repeat(counts, axis=0), axis=1)
        self.radii = np.maximum.reduceat(distances, self.starts)

    def part(self, index: int) -> Convex:
        if index < len(self.hulls):
            return self.hulls[index]
        return Convex.of_triangle(self.triangles[index - len(self.hulls)])

    def _take_hulls(self, vertices: Float[np.ndarray, "n 3"], faces: Int[np.ndarray, "f 3"]) -> list[np.ndarray]:
        """Keeps the convex pieces, and returns the faces of each other one."""
        others = []
        for piece in pieces(faces):
            if (hull := _hull_if_convex(vertices, piece)) is None:
                others.append(piece)
            else:
                self.hulls.append(Convex.of_hull(hull))
        return others


def _hull_if_convex(vertices: Float[np.ndarray, "n 3"], faces: Int[np.ndarray, "f 3"]) -> ConvexHull | None:
    points, triangles = vertices[np.unique(faces)], vertices[faces]
    try:
        hull = ConvexHull(points)
    except QhullError:  # The piece is flat.
        return None
    # The area tells a box from a box without a lid, whose triangles lie on the same hull.
    if abs(_areas(triangles).sum() - hull.area) > _CONVEX_TOLERANCE * hull.area:
        return None
    samples, planes = np.concatenate([points, triangles.mean(axis=1)]), hull.equations
    deepest = _CONVEX_TOLERANCE * np.ptp(points, axis=0).max()
    for some in np.array_split(samples, 1 + len(samples) * len(planes) // _MOST_PAIRS):
        if ((some @ planes[:, :3].T + planes[:, 3]).max(axis=1) < -deepest).any():
            return None
    return hull


def _areas(triangles: Float[np.ndarray, "f 3 3"]) -> Float[np.ndarray, " f"]:
    return np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=-1) / 2


class _Posed(NamedTuple):
    shape: CollisionShape
    rotation: Float[np.ndarray, "3 3"]
    position: Float[np.ndarray, "3"]
    size: float

    def in_world(self, points: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        return points @ (self.size * self.rotation.T) + self.position

    def from_world(self, points: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        return (points - self.position) @ (self.rotation / self.size)

    def support(self, axis: Float[np.ndarray, "3"]) -> float:
        """How far the body extends from its position in this direction."""
        return self.size * (self.shape.vertices @ (axis @ self.rotation)).max()

    def part(self, index: int) -> Convex:
        return self.shape.part(index).placed(self.rotation, self.position, self.size)

    def extents(self, axes: Float[np.ndarray, "axes 3"]) -> tuple[np.ndarray, np.ndarray]:
        """Where each part begins and ends along each axis."""
        along = self.in_world(self.shape.corners) @ axes.T
        return np.minimum.reduceat(along, self.shape.starts), np.maximum.reduceat(along, self.shape.starts)


def scene_penetration(
    recording: Recording, shapes: Mapping[str, CollisionShape], poses: PoseSequence
) -> Float[np.ndarray, " steps"]:
    """The depth of the scene's deepest pair of bodies, in metres. The floor is not a body.

    Bodies whose shape is not in `shapes` are left out. The depth is NaN if that leaves no pair, where there was one.
    """
    bodies = [body for body, shape in enumerate(recording.shape) if shape in shapes]
    if len(bodies) < 2:
        return np.full(len(poses.positions), 0.0 if len(bodies) == recording.num_bodies else np.nan)
    own, sizes = [shapes[recording.shape[body]] for body in bodies], recording.size[bodies]
    positions, rotations = poses.positions[:, bodies], rotation_matrix(poses.quaternions[:, bodies])
    centres = positions + np.einsum("tbij,bj->tbi", rotations, sizes[:, None] * [shape.centre for shape in own])
    radii = sizes * [shape.radius for shape in own]
    reach = np.triu(radii[:, None] + radii, k=1)

    depths = np.zeros(len(positions))
    for step in range(len(depths)):
        bounds = reach - cdist(centres[step], centres[step])
        for pair in sorted(zip(*np.nonzero(bounds > 0), strict=True), key=bounds.item, reverse=True):
            if bounds[pair] <= depths[step]:
                break
            posed = (_Posed(own[body], rotations[step, body], positions[step, body], sizes[body]) for body in pair)
            depths[step] = _pair_depth(*posed, beyond=depths[step])
    return depths


def _pair_depth(first: _Posed, second: _Posed, *, beyond: float = 0.0) -> float:
    """The depth of two bodies, or `beyond` if that is more."""
    # Most pairs are plainly apart, which the line between them shows at little cost.
    between = second.position - first.position
    axis = between / distance if (distance := np.sqrt(between @ between)) else AXES[0]
    if first.support(axis) + second.support(-axis) - distance <= beyond:
        return beyond
    if len(first.shape.starts) == len(second.shape.starts) == 1:
        return overlap_depth(first.part(0), second.part(0), beyond=beyond)

    for outer, inner in ((first, second), (second, first)):
        for surface in outer.shape.concave:
            points = outer.from_world(inner.in_world(inner.shape.vertices))
            beyond = outer.size * surface.deepest(points, beyond=beyond / outer.size)

    axes = np.concatenate([AXES, axis[None]])
    (low, high), (other_low, other_high) = first.extents(axes), second.extents(axes)
    if not (len(low) and len(other_low)):
        return beyond
    near = interval_overlap(low, high, other_low.min(axis=0), other_high.max(axis=0)).min(axis=1) > beyond
    other_near = interval_overlap(other_low, other_high, low.min(axis=0), high.max(axis=0)).min(axis=1) > beyond
    for own, other in _close_parts(first, np.flatnonzero(near), second, np.flatnonzero(other_near), beyond):
        bounds = interval_overlap(low[own], high[own], other_low[other], other_high[other]).min(axis=1)
        for pair in np.argsort(-bounds):
            if bounds[pair] <= beyond:
                break
            beyond = overlap_depth(first.part(own[pair]), second.part(other[pair]), beyond=beyond)
    return beyond


def _close_parts(
    first: _Posed, own: Int[np.ndarray, " m"], second: _Posed, other: Int[np.ndarray, " n"], beyond: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pairs of these parts whose spheres overlap by more than `beyond`, in chunks that bound the memory."""
    if not len(other):
        return
    centres, radii = second.in_world(second.shape.centres[other]), second.size * second.shape.radii[other]
    chunk = max(1, _MOST_PAIRS // len(other))
    for start in range(0, len(own), chunk):
        some = own[start : start + chunk]
        reach = first.size * first.shape.radii[some, None] + radii
        rows, columns = np.nonzero(cdist(first.in_world(first.shape.centres[some]), centres) < reach - beyond)
        yield some[rows], other[columns]
