"""Frames of a recording as a `Scene`, with all that the recording states about its bodies and their environment."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.scene.body import Body, SizedMesh
from rigidformer_jax.scene.scene import Scene, with_details


def recorded_scene(
    recording: Recording, meshes: Mapping[str, Mesh], orders: Sequence[Int[np.ndarray, " points"]], frames: range
) -> Scene:
    """Its stride is the step of `frames`, which begin at frame 0. `orders` are the bodies' point orders."""
    positions, rotations = (
        recording.positions[frames].astype(np.float64),
        rotation_matrix(recording.quaternions[frames]),
    )
    forms = [SizedMesh(meshes[shape], size) for shape, size in zip(recording.shape, recording.size, strict=True)]
    bodies = []
    for index, ((mesh, size), order, properties) in enumerate(zip(forms, orders, recording.properties, strict=True)):
        points, poses = recording.world_points(index, mesh, frames), (positions[:, index], rotations[:, index])
        shape = (points[0] - poses[0][0]) @ poses[1][0]
        # Not through `make_body`: posed meshes are rigid already, and it refuses anchors that training accepts.
        bodies.append(Body(points, shape, points[0], order, *poses, properties, solid_of_mesh(mesh).scaled(size)))
    velocities = None
    if recording.velocities is not None and recording.angular_velocities is not None:
        velocities = np.stack([recording.velocities[frames], recording.angular_velocities[frames]], axis=2)
    kinematic = False if recording.kinematic is None else recording.kinematic
    detailed = with_details(
        bodies,
        forms,
        velocities,
        kinematic=kinematic,
        centres_of_mass=recording.centres_of_mass,
        inertia=recording.inertia,
    )
    return Scene(detailed, frames.step, recording.frame_rate, recording.gravity, recording.floor)
