"""The volume that a mesh stands for, as convex parts and closed concave surfaces."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import ConvexHull, QhullError

from rigidformer_jax.evaluation.concave import ClosedSurface
from rigidformer_jax.evaluation.convex import Convex
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.shells import is_closed, pieces
from rigidformer_jax.world.segments import starts

# A piece is convex if it departs from its hull by no more than this share of its width and of its area.
_CONVEX_TOLERANCE = 1e-3
# A triangle thinner than this share of its length has no usable normal.
_SLIVER = 1e-9
_MOST_PRODUCTS = 2**22


class Solid:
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
    for some in np.array_split(samples, 1 + len(samples) * len(planes) // _MOST_PRODUCTS):
        if ((some @ planes[:, :3].T + planes[:, 3]).max(axis=1) < -deepest).any():
            return None
    return hull


def _areas(triangles: Float[np.ndarray, "f 3 3"]) -> Float[np.ndarray, " f"]:
    return np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=-1) / 2
