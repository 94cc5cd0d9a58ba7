"""The closed shells and connected pieces of a mesh, however its file shares, splits or orders the vertices."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Vertices = Float[np.ndarray, "n 3"]
Faces = Int[np.ndarray, "f 3"]

_SAME = 1e-9  # of the mesh's size: vertices this close are one
_FLAT = 1e-5  # a shell is flat if its volume is under this fraction of its area times its width
_COPLANAR = 1e-3  # radians


def shells(vertices: Vertices, faces: Faces) -> tuple[Int[np.ndarray, " f"], Faces]:
    """Each face's shell, and the faces with their seams closed: they use only the first copy of a vertex.

    A surface that is open anywhere counts as one shell. A face with two equal corners is in none, which is -1.
    """
    if (np.unique(_edges(faces), return_counts=True)[1] != 2).any():
        grid = np.round(vertices / (_SAME * np.ptp(vertices[faces.ravel()], axis=0).max() or 1))
        _, first, copy_of = np.unique(grid, axis=0, return_index=True, return_inverse=True)
        faces = first[copy_of.ravel()][faces]
    proper, shell = (faces != np.roll(faces, 1, axis=1)).all(axis=1), np.full(len(faces), -1)
    if proper.any():
        shell[proper] = _closed_shells(vertices, faces[proper])
    return shell, faces


def components(first: Int[np.ndarray, " links"], second: Int[np.ndarray, " links"]) -> Int[np.ndarray, " nodes"]:
    """The connected component of each node up to the last that has a link, numbered by their first nodes."""
    nodes = max(first.max(), second.max()) + 1
    return connected_components(coo_array((np.ones(len(first)), (first, second)), (nodes, nodes)), directed=False)[1]


def _edges(faces: Faces) -> Int[np.ndarray, " corners"]:
    """A number for the edge that leaves each corner. It is the same in both directions."""
    start, end = faces.astype(np.int64), np.roll(faces, -1, axis=1)
    return (np.minimum(start, end) * (start.max(initial=0) + 1) + np.maximum(start, end)).ravel()


def _closed_shells(vertices: Vertices, faces: Faces) -> Int[np.ndarray, " f"]:
    """Joins faces in pairs across their edges. Where shells touch, an edge has four faces or more to choose from."""
    edge = _edges(faces)
    pairs = np.argsort(edge, kind="stable")
    if len(pairs) % 2 or (edge[pairs[::2]] != edge[pairs[1::2]]).any():
        return np.zeros(len(faces), int)
    first, second = pairs.reshape(-1, 2).T // 3
    if (edge[pairs[2:]] != edge[pairs[:-2]]).all():
        return components(first, second)

    # Files nearly always list one shell after another, so no shell goes on past a face that leaves no edge open.
    is_last = np.cumsum(np.bincount(first, minlength=len(faces)) - np.bincount(second)) == 0
    run = np.repeat(np.cumsum(is_last) - is_last, 3)
    triangles = vertices[faces] - vertices[faces[0, 0]]
    pairs = np.lexsort((_angle_around_edge(triangles, faces, edge), edge, run))
    shell = components(*pairs.reshape(-1, 2).T // 3)
    if _have_volume(triangles, shell):
        return shell
    # Faces that are listed twice, to be seen from both sides, enclose nothing.
    return _piece_labels(faces)


def _angle_around_edge(
    triangles: Float[np.ndarray, "f 3 3"], faces: Faces, edge: Int[np.ndarray, " corners"]
) -> Float[np.ndarray, " corners"]:
    """The angle of each face about each of its edges, from a face that has its shell's inside just after it."""
    start, end, apex = (np.roll(triangles, -shift, axis=1).reshape(-1, 3) for shift in range(3))
    forward = np.where(faces < np.roll(faces, -1, axis=1), 1, -1).ravel()
    axis = forward[:, None] * (end - start)
    axis /= np.maximum(np.linalg.norm(axis, axis=1, keepdims=True), np.finfo(float).tiny)
    normal = np.cross(axis, apex - start)
    # By the right-hand rule, unless the whole mesh is inside out.
    inward = -forward * np.sign(np.linalg.det(triangles).sum())
    by_edge = np.lexsort((-inward, edge))
    zero = normal[by_edge[np.searchsorted(edge[by_edge], edge)]]
    angle = np.arctan2(np.sum(np.cross(zero, normal) * axis, axis=1), np.sum(zero * normal, axis=1))
    # Faces that lie against each other are told apart by leaning each towards its own inside.
    return (angle + _COPLANAR * (inward - 0.5)) % (2 * np.pi)


def _have_volume(triangles: Float[np.ndarray, "f 3 3"], shell: Int[np.ndarray, " f"]) -> bool:
    triangles = triangles - triangles[np.unique(shell, return_index=True)[1], :1][shell]
    areas = np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=1) / 2
    # Each face's cone from one of the shell's vertices counts, whichever way the face is wound.
    volumes = np.bincount(shell, np.abs(np.linalg.det(triangles))) / 6
    return bool((volumes > _FLAT * np.bincount(shell, areas) ** 1.5).all())


def _piece_labels(faces: Faces) -> Int[np.ndarray, " f"]:
    return components(faces.ravel(), np.roll(faces, 1, axis=1).ravel())[faces[:, 0]]


def pieces(faces: Faces) -> Iterator[Int[np.ndarray, "_ 3"]]:
    """The faces of each connected piece."""
    if len(faces):
        labels = _piece_labels(faces)
        order = np.argsort(labels, kind="stable")
        yield from np.split(faces[order], np.flatnonzero(np.diff(labels[order])) + 1)


def is_closed(faces: Faces) -> bool:
    return bool((np.unique(_edges(faces), return_counts=True)[1] % 2 == 0).all())
