"""Parts of a recording: some of its bodies, some of its frames as a `Scene`, and what drives it from there on."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from rigidformer_jax.engines.recording import BODY_DETAILS, LOADS, PROPERTIES, TRACKS, Recording
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotate, rotation_matrix
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.physics.flight import mean_velocities
from rigidformer_jax.scene.body import Body, SizedMesh
from rigidformer_jax.scene.environment import Control, Drive
from rigidformer_jax.scene.scene import Scene, with_details

Orders = Sequence[Int[np.ndarray, " points"]]


def cut(recording: Recording, bodies: Sequence[int] | None = None, frames: slice = slice(None)) -> Recording:
    """A recording of only these bodies and frames, with all that it states about them."""
    kept = list(range(recording.num_bodies) if bodies is None else bodies)
    own: dict[str, Any] = {}
    for key, values in vars(recording).items():
        if values is None:
            continue
        if key in (*TRACKS, *LOADS):
            own[key] = values[frames][:, kept]
        elif key in (*PROPERTIES, *BODY_DETAILS):
            own[key] = values[kept]
        elif key in ("shape", "material"):
            own[key] = tuple(values[body] for body in kept)
    return dataclasses.replace(recording, **own)


def recorded_scene(recording: Recording, meshes: Mapping[str, Mesh], orders: Orders, frames: range) -> Scene:
    """Its stride is the step of `frames`, which begin at frame 0. `orders` are the bodies' point orders."""
    return recorded_scenes(recording, meshes, orders, [frames])[0]


def recorded_scenes(
    recording: Recording, meshes: Mapping[str, Mesh], orders: Orders, windows: Sequence[range]
) -> list[Scene]:
    """A `recorded_scene` for each window. Posing a mesh once for all of them saves most of the time."""
    frames = [frame for window in windows for frame in window]
    positions = recording.positions[frames].astype(np.float64)
    rotations = rotation_matrix(recording.quaternions[frames])
    forms = [SizedMesh(meshes[shape], size) for shape, size in zip(recording.shape, recording.size, strict=True)]
    bodies = []
    for index, ((mesh, size), order, properties) in enumerate(zip(forms, orders, recording.properties, strict=True)):
        points, poses = recording.world_points(index, mesh, frames), (positions[:, index], rotations[:, index])
        shape = (points[0] - poses[0][0]) @ poses[1][0]
        # Not through `make_body`: posed meshes are rigid already, and it refuses anchors that training accepts.
        bodies.append(Body(points, shape, points[0], order, *poses, properties, solid_of_mesh(mesh).scaled(size)))
    velocities = None
    if recording.velocities is not None and recording.angular_velocities is not None:
        velocities = np.stack([recording.velocities[frames], recording.angular_velocities[frames]], 2, dtype=float)
    detailed = with_details(
        bodies,
        forms,
        velocities,
        kinematic=recording.is_kinematic,
        centres_of_mass=recording.centres_of_mass,
        inertia=recording.inertia,
    )
    spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(map(len, windows), initial=0)))
    environment = recording.frame_rate, recording.gravity, recording.floor
    return [
        Scene(tuple(body.cut(span) for body in detailed), window.step, *environment)
        for window, span in zip(windows, spans, strict=True)
    ]


def start_frames(recordings: Sequence[Recording]) -> int:
    """The fewest frames that give a solver the velocities of all these recordings."""
    return 2 - all(each.velocities is not None and each.angular_velocities is not None for each in recordings)


def recorded_drive(recording: Recording, scene: Scene, steps: int) -> Drive:
    """The recording's forces and kinematic paths, over `steps` from the last frame of one of its scenes."""
    first, stride = scene.num_frames - 1, scene.stride
    tracks: Any = recording.controls(stride)
    controls = Control._make(None if x is None or not x.any() else x[first : first + steps] for x in tracks)
    if not (steered := recording.is_kinematic).any():
        return Drive(steps, controls)
    frames = slice(first * stride, (first + steps) * stride + 1, stride)
    quaternions = recording.quaternions[frames]
    centres = recording.positions[frames] + rotate(scene.exact.centres_of_mass, quaternions)
    velocities = np.stack(mean_velocities(centres, quaternions, scene.time_step), axis=2)
    return Drive(steps, controls, np.where(steered[:, None, None], velocities, np.nan))
