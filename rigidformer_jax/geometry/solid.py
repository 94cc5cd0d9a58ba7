"""A body as a union of convex parts of uniform density."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import ConvexHull, QhullError
from scipy.spatial.transform import Rotation

from rigidformer_jax.geometry.farthest import farthest_point_order
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.shells import components, shells

CORNERS = 64


class Solid(NamedTuple):
    parts: Float[np.ndarray, "parts corners 3"]  # each part's corners: thinned if there are more, repeated if fewer
    volume: float  # 0 for a flat body. Where parts overlap, it counts twice.
    centre: Float[np.ndarray, "3"]
    spread: Float[np.ndarray, "3 3"]  # the covariance of the volume about its centre

    @property
    def radius(self) -> float:
        """From the centre to the farthest corner."""
        return float(np.sqrt(np.square(self.parts - self.centre).sum(axis=-1).max()))

    @property
    def sides(self) -> Float[np.ndarray, "3"]:
        """Those of a box that holds it, from the shortest up."""
        # The principal axes of a cube are arbitrary, and its own are not.
        boxes = [np.ptp(self.parts @ axes, axis=(0, 1)) for axes in (np.eye(3), np.linalg.eigh(self.spread)[1])]
        return np.sort(min(boxes, key=np.prod))

    def scaled(self, size: float) -> "Solid":
        return Solid(size * self.parts, size**3 * self.volume, size * self.centre, size**2 * self.spread)


def principal_axes(spreads: Float[np.ndarray, "n 3 3"]) -> tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, "n 4"]]:
    """The moments of inertia over the mass, from the least up, and the rotation from their axes to the body's."""
    spread, axes = np.linalg.eigh(-spreads)
    rotations = Rotation.from_matrix(axes * np.linalg.det(axes)[:, None, None], assume_valid=True)
    return spread - spread.sum(axis=1, keepdims=True), rotations.as_quat(scalar_first=True)


def part_labels(mesh: Mesh) -> Int[np.ndarray, " vertices"]:
    """Each vertex's part: one for each closed shell, or else one for all. A stray vertex has -1."""
    shell = shells(mesh.vertices, mesh.faces)[0] if len(mesh.faces) else np.empty(0, int)
    faces, count = mesh.faces[shell >= 0], len(mesh.vertices)
    if not len(faces):
        return np.zeros(count, int)
    # A vertex has one label, so shells that share one are one part. `tidied` gives each its own copy.
    joined = components(faces.ravel(), count + np.repeat(shell[shell >= 0], 3))
    labels, used = np.full(count, -1), np.unique(faces)
    labels[used] = np.unique(joined[used], return_inverse=True)[1]
    if labels.max() == 0 and len(used) < count:
        # Unused vertices inside the hull stay. Without them it is summed in another order, and the last bits of the
        # varied scenes' masses, and so their whole paths, would depend on it.
        with contextlib.suppress(QhullError):
            if (labels[ConvexHull(mesh.vertices).vertices] == 0).all():
                return np.zeros(count, int)
    return labels


@functools.lru_cache(maxsize=1024)
def solid_of_mesh(mesh: Mesh) -> Solid:
    return solid_of(mesh.vertices, part_labels(mesh))


def solid_of(
    points: Float[np.ndarray, "n 3"], labels: Int[np.ndarray, " n"] | None = None, *, most: int = CORNERS
) -> Solid:
    """The convex hulls of the points that share a label, or the one hull of all. Each keeps `most` corners."""
    origin = points.mean(axis=0, dtype=np.float64)
    points = points - origin
    groups = [points] if labels is None else [points[labels == label] for label in np.unique(labels[labels >= 0])]
    parts, tetrahedra = [], [np.empty((0, 4, 3))]
    for group in groups or [points]:
        try:
            hull = ConvexHull(group)
            corners = group[hull.vertices]
            inside = np.broadcast_to(corners.mean(axis=0), (len(hull.simplices), 1, 3))
            tetrahedra.append(np.concatenate([inside, group[hull.simplices]], axis=1))
        except QhullError:  # The part is flat.
            corners = group
        if len(corners) > most:
            corners = corners[farthest_point_order(corners, most)]
        parts.append(np.resize(corners, (most, 3)))

    corners = np.concatenate(tetrahedra)
    volume, centre, spread = moments(corners, np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])) / 6)
    return Solid(np.stack(parts) + origin, volume, centre + origin, spread)


def moments(
    corners: Float[np.ndarray, "tetrahedra 4 3"], volumes: Float[np.ndarray, " tetrahedra"]
) -> tuple[float, Float[np.ndarray, "3"], Float[np.ndarray, "3 3"]]:
    """The volume, the centre and the spread of a sum of tetrahedra. Those of negative volume are taken away."""
    fractions = volumes / max(volumes.sum(), np.finfo(float).tiny)
    centre = fractions @ corners.mean(axis=1)
    # A tetrahedron's second moment is that of its four corners and their sum, over 20.
    arms = np.concatenate([corners - centre, (corners - centre).sum(axis=1, keepdims=True)], axis=1)
    return float(volumes.sum()), centre, np.einsum("t,tki,tkj->ij", fractions, arms, arms) / 20
