"""A mesh as it really is: its hollows kept by convex parts from CoACD (Wei et al. 2022), and its own mass."""

import functools

import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull, QhullError

from rigidformer_jax.files import atomic, cache_dir
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.shells import is_closed
from rigidformer_jax.geometry.solid import Solid, moments, part_labels, solid_of
from rigidformer_jax.terminal import notify

MOST_CORNERS = 256
# Both are fractions of a shell's longest side.
_SHALLOW = 0.005  # a dent up to this deep is filled
_CONCAVITY = 0.015  # and what CoACD may fill
_SEARCH = {"mcts_nodes": 10, "mcts_iterations": 40, "mcts_max_depth": 2, "seed": 0}  # a shorter one than its default


@functools.lru_cache(maxsize=1024)
def exact_solid(mesh: Mesh) -> Solid:
    """Each shell is one convex part, or several if it is concave. A mesh without faces is the hull of its points."""
    labels, groups, tetrahedra = part_labels(mesh), [], []
    for label in np.unique(labels[labels >= 0]):
        own = labels == label
        shell = Mesh(mesh.vertices[own], (np.cumsum(own, dtype=np.int32) - 1)[mesh.faces[own[mesh.faces].all(axis=1)]])
        groups.append(_convex_parts(shell) if _is_concave(shell) else [shell.vertices])
        tetrahedra.append(_cones(shell))
    parts = [part for group in groups for part in group]
    numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    solid = solid_of(np.concatenate(parts), numbers, most=min(MOST_CORNERS, max(map(len, parts))))
    if len(parts) == len(groups) or any(cones is None for cones in tetrahedra):
        return solid
    return Solid(solid.parts, *moments(*map(np.concatenate, zip(*tetrahedra, strict=True))))


def _cones(shell: Mesh) -> tuple[Float[np.ndarray, "faces 4 3"], Float[np.ndarray, " faces"]] | None:
    """Tetrahedra with signed volumes that add up to the shell, if it is closed and its faces wind alike."""
    edges = np.stack([shell.faces, np.roll(shell.faces, -1, axis=1)], axis=-1).reshape(-1, 2)
    if not len(edges) or not np.array_equal(np.unique(edges, axis=0), np.unique(edges[:, ::-1], axis=0)):
        return None
    apex = shell.vertices.mean(axis=0)
    volumes = np.linalg.det(shell.vertices[shell.faces] - apex) / 6
    if abs(volumes.sum()) < 1e-6 * abs(volumes).sum():  # It is a sheet, with faces on both sides.
        return None
    return np.insert(shell.vertices[shell.faces], 0, apex, axis=1), volumes * np.sign(volumes.sum())


def _is_concave(shell: Mesh) -> bool:
    if not len(shell.faces):
        return False
    try:
        hull = ConvexHull(shell.vertices)
    except QhullError:  # It is flat.
        return False
    triangles = shell.vertices[shell.faces]
    areas = np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)), axis=1) / 2
    if not is_closed(shell.faces) and areas.sum() < 0.95 * hull.area:  # It is open, as a bin is.
        return True
    if (cones := _cones(shell)) and cones[1].sum() > 0.9999 * hull.volume:
        return False
    sample = triangles[:: 1 + len(triangles) * len(hull.equations) // 2**25].mean(axis=1)
    depths = -(sample @ hull.equations[:, :3].T + hull.equations[:, 3]).max(axis=1)
    return bool(depths.max() > _SHALLOW * np.ptp(shell.vertices, axis=0).max())


def _convex_parts(shell: Mesh) -> list[Float[np.ndarray, "_ 3"]]:
    """The user's cache keeps them, for the same shape at any size."""
    low, side = shell.vertices.min(axis=0), np.ptp(shell.vertices, axis=0).max()
    normalised = Mesh(((shell.vertices - low) / side).round(6), shell.faces)
    path = cache_dir() / "decomposed" / f"{normalised.digest}-{_CONCAVITY}.npz"
    if not path.exists():
        import coacd

        notify("Splitting a concave mesh into convex parts. That can take a minute, and is done once.")
        coacd.set_log_level("off")
        # CoACD measures in a cube of side 2.
        found = coacd.run_coacd(coacd.Mesh(normalised.vertices, normalised.faces), threshold=2 * _CONCAVITY, **_SEARCH)
        with atomic(path, replace=True) as scratch:
            np.savez(scratch, *(vertices for vertices, _ in found))
    with np.load(path) as parts:
        return [low + side * part for part in parts.values()]
