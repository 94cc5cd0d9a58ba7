"""The connected pieces of a mesh."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.shells import components


def pieces(faces: Int[np.ndarray, "f 3"]) -> Iterator[Int[np.ndarray, "_ 3"]]:
    """The faces of each connected piece."""
    if len(faces):
        labels = components(faces.ravel(), np.roll(faces, 1, axis=1).ravel())[faces[:, 0]]
        order = np.argsort(labels, kind="stable")
        yield from np.split(faces[order], np.flatnonzero(np.diff(labels[order])) + 1)


def is_closed(faces: Int[np.ndarray, "f 3"]) -> bool:
    edges = np.sort(np.stack([faces, np.roll(faces, 1, axis=1)], axis=-1).reshape(-1, 2), axis=1)
    return bool((np.unique(edges, axis=0, return_counts=True)[1] % 2 == 0).all())


def joined(meshes: Sequence[Mesh]) -> Mesh:
    """One mesh that has these as its pieces."""
    starts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes)])
    faces = np.concatenate([mesh.faces + start for mesh, start in zip(meshes, starts, strict=False)])
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), faces.astype(np.int32))
