"""Runs any scene from its first frame in PyBullet, with the settings that made the training data."""

import math
from collections.abc import Mapping

from rigidformer_jax.engines.bullet import BulletWorld
from rigidformer_jax.engines.primitives import slab
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.engines.start import STEP_RATE, convex_parts, start_velocities, with_poses
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh, format_obj, joined
from rigidformer_jax.geometry.shells import pieces


def simulate(scene: Recording, meshes: Mapping[str, Mesh], frames: int) -> Recording:
    """`frames` frames at the scene's frame rate. Frame 0 is the scene's own."""
    frame_rate = int(scene.frame_rate)
    if frame_rate != scene.frame_rate:
        raise InputError(f"PyBullet is run at a whole number of frames a second, not {scene.frame_rate:g}.")
    solids = {shape: joined(convex_parts(meshes, shape)) for shape in set(scene.shape)}
    objs = {shape: format_obj(mesh, groups=pieces(mesh.faces)) for shape, mesh in solids.items()}
    velocities, spins = start_velocities(scene)
    with BulletWorld(step_rate=frame_rate * math.ceil(STEP_RATE / frame_rate), environment=scene.environment) as world:
        world.add_floor(format_obj(slab()))
        for index, shape in enumerate(scene.shape):
            body = world.add_body(
                objs[shape],
                size=scene.size[index],
                mass=scene.mass[index],
                friction=scene.friction[index],
                restitution=scene.restitution[index],
            )
            world.place(body, scene.positions[0, index], scene.quaternions[0, index])
            world.throw(body, velocities[index], spins[index])
        motion = world.record(frames=frames, frame_rate=frame_rate)
    return with_poses(scene, motion.positions, motion.quaternions)
