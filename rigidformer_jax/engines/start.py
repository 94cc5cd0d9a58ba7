"""What every engine is given: bodies made of convex parts, and how they are first placed and moving."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy.spatial import QhullError
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.primitives import convex
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.solid import part_labels

STEP_RATE = 2400  # the solver steps a second that made the training data


def convex_parts(meshes: Mapping[str, Mesh], shape: str) -> list[Mesh]:
    """The hulls that collide. They are the parts that the model is told of."""
    mesh = meshes[shape]
    labels = part_labels(mesh)
    try:
        return [convex(mesh.vertices[labels == label]) for label in np.unique(labels[labels >= 0])]
    except QhullError:
        raise InputError(f"the shape {shape!r} is flat, or has a flat part, and an engine needs a volume.") from None


def start_velocities(scene: Recording) -> tuple[Float[np.ndarray, "bodies 3"], Float[np.ndarray, "bodies 3"]]:
    """Linear and angular, in the world frame. A dataset's scene has only poses, so they come from two frames."""
    if scene.velocities is not None and scene.angular_velocities is not None:
        return scene.velocities[0], scene.angular_velocities[0]
    seconds = 1 / scene.frame_rate
    before, after = (Rotation.from_quat(scene.quaternions[frame], scalar_first=True) for frame in (0, 1))
    mean_velocity = (scene.positions[1].astype(np.float64) - scene.positions[0]) / seconds
    return mean_velocity - np.array(scene.gravity) * seconds / 2, (after * before.inv()).as_rotvec() / seconds


def with_poses(
    scene: Recording, positions: Float[np.ndarray, "frames bodies 3"], quaternions: Float[np.ndarray, "frames bodies 4"]
) -> Recording:
    """The same bodies with another motion."""
    return dataclasses.replace(
        scene, positions=positions, quaternions=quaternions, velocities=None, angular_velocities=None
    )
