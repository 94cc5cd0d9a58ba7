"""Convex meshes: our own cube, cylinder, sphere and floor, which need no download, and the parts of any other mesh."""

import itertools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull, QhullError

from rigidformer_jax.engines.kubasic import FLOOR_SHAPE
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh, format_obj
from rigidformer_jax.geometry.solid import part_labels


def primitive_objs() -> dict[str, bytes]:
    """OBJ files under KuBasic's names. The bodies fill the unit cube and have about as many vertices as KuBasic's."""
    meshes = {"cube": cube(), "cylinder": cylinder(), "sphere": sphere(), FLOOR_SHAPE: slab()}
    return {name: format_obj(mesh) for name, mesh in meshes.items()}


def cube() -> Mesh:
    """The 56 outer points of a 4 x 4 x 4 lattice."""
    lattice = np.array(list(itertools.product(np.linspace(-0.5, 0.5, 4), repeat=3)))
    points = lattice[np.abs(lattice).max(axis=1) == 0.5]
    # A hull skips points inside a flat side, so the triangles come from a slightly inflated copy.
    return convex(points, inflated=points * (1 - 0.01 * (points**2).sum(axis=1, keepdims=True)))


def cylinder() -> Mesh:
    """Two rings of 32 points around the z axis."""
    angles = np.arange(32) * (2 * np.pi / 32)
    return convex(0.5 * np.array([(np.cos(angle), np.sin(angle), z) for z in (-1, 1) for angle in angles]))


def sphere() -> Mesh:
    """64 points: a Fibonacci spiral over the upper half, and their opposites, which keep the centre of mass at 0."""
    z = (np.arange(32) + 0.5) / 32
    angles = np.arange(32) * np.pi * (3 - np.sqrt(5))
    upper = np.stack([np.sqrt(1 - z**2) * np.cos(angles), np.sqrt(1 - z**2) * np.sin(angles), z], axis=1)
    return convex(0.5 * np.concatenate([upper, -upper]))


def slab() -> Mesh:
    """A floor as wide as KuBasic's, with its top at z = 0."""
    return convex(np.array(list(itertools.product((-40.0, 40.0), (-40.0, 40.0), (-1.0, 0.0)))))


def convex(points: Float[np.ndarray, "n 3"], *, inflated: Float[np.ndarray, "n 3"] | None = None) -> Mesh:
    # Rounding hides the last bits of sin and cos, which differ between machines.
    points = points.round(6) + 0.0
    hull = ConvexHull(points if inflated is None else inflated)
    a, b, c = points[hull.simplices].transpose(1, 0, 2)
    inward = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(axis=1) < 0
    return Mesh(points, np.where(inward[:, None], hull.simplices[:, ::-1], hull.simplices).astype(np.int32))


def convex_parts(meshes: Mapping[str, Mesh], shape: str) -> list[Mesh]:
    """The hulls that collide. They are the parts that the model gets."""
    mesh = meshes[shape]
    labels = part_labels(mesh)
    try:
        return [convex(mesh.vertices[labels == label]) for label in np.unique(labels[labels >= 0])]
    except QhullError:
        raise InputError(f"the shape {shape!r} is flat, or has a flat part, and an engine needs a volume.") from None
