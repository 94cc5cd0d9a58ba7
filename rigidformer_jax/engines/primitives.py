"""The convex meshes that an engine gets: our own, which need no download, and the parts of any other mesh."""

import itertools
from collections.abc import Mapping

import numpy as np
from scipy.spatial import QhullError

from rigidformer_jax.engines.kubasic import FLOOR_SHAPE
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh, format_obj
from rigidformer_jax.geometry.primitives import convex, cube, cylinder, sphere
from rigidformer_jax.geometry.solid import part_labels


def primitive_objs() -> dict[str, bytes]:
    """OBJ files under KuBasic's names. The bodies fill the unit cube and have about as many vertices as KuBasic's."""
    meshes = {"cube": cube(), "cylinder": cylinder(), "sphere": sphere(), FLOOR_SHAPE: slab()}
    return {name: format_obj(mesh) for name, mesh in meshes.items()}


def slab() -> Mesh:
    """A floor as wide as KuBasic's, with its top at z = 0."""
    return convex(np.array(list(itertools.product((-40.0, 40.0), (-40.0, 40.0), (-1.0, 0.0)))))


def convex_parts(meshes: Mapping[str, Mesh], shape: str) -> list[Mesh]:
    """The hulls that collide. They are the parts that the model gets."""
    mesh = meshes[shape]
    labels = part_labels(mesh)
    try:
        return [convex(mesh.vertices[labels == label]) for label in np.unique(labels[labels >= 0])]
    except QhullError:
        raise InputError(f"the shape {shape!r} is flat, or has a flat part, and an engine needs a volume.") from None
