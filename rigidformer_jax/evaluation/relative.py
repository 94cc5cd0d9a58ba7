"""The score of a real recording: errors relative to the bodies' size, averaged over its frames. It needs no JAX."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import conjugate, product, rotate
from rigidformer_jax.geometry.solid import solid_of_mesh

Poses = tuple[Float[np.ndarray, "frames bodies 3"], Float[np.ndarray, "frames bodies 4"]]  # quaternions are wxyz


def relative_errors(
    predicted: Poses, truth: Poses, sizes: Float[np.ndarray, " bodies"], centres: Float[np.ndarray, "bodies 3"]
) -> Float[np.ndarray, "frames bodies 2"]:
    """The error of each body's centre in % of its size, and its geodesic angle in degrees.

    A recording's score is the mean over its frames, the given ones included, and its bodies that are not kinematic.
    A dataset's score is the mean over its recordings.

    Args:
        sizes: in m. `sizes_and_centres` gives these and `centres`, which are in each body's own frame.
    """
    ours, theirs = (positions + rotate(centres, quaternions) for positions, quaternions in (predicted, truth))
    return np.stack([100 * np.linalg.norm(ours - theirs, axis=-1) / sizes, angle_between(predicted[1], truth[1])], -1)


def sizes_and_centres(
    recording: Recording, meshes: Mapping[str, Mesh]
) -> tuple[Float[np.ndarray, " bodies"], Float[np.ndarray, "bodies 3"]]:
    """Each body's longest side, and its centre of mass."""
    return recording.size * [solid_of_mesh(meshes[shape]).sides[-1] for shape in recording.shape], recording.centres(
        meshes
    )


def angle_between(first: Float[np.ndarray, "*batch 4"], second: Float[np.ndarray, "*batch 4"]) -> np.ndarray:
    """The geodesic angle in degrees, from 0 to 180. The quaternions need not have unit length."""
    relative = product(conjugate(first), second)
    # The author's arcsine is the same angle, but loses digits near 180 degrees.
    sine = np.sqrt(np.einsum("...i,...i", relative[..., 1:], relative[..., 1:]))
    return np.degrees(2 * np.arctan2(sine, np.abs(relative[..., 0])))
