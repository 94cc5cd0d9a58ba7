"""Recordings as a lab makes them, from closed forms: 10 cm cubes on a raised table."""

import dataclasses

import numpy as np

from rigidformer_jax.data.scenes import cut
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.quaternions import from_rotation_vector

RATE, TABLE, SIZE = 148.5, 0.75, 0.1


def driven(frames=40, gravity=3.7, name="driven"):
    """Body 0 is kinematic: it speeds up along x, a little in the table, and pushes body 1 against friction.

    Body 2 hovers, since a force bears its weight. Halfway a torque begins to spin it.
    """
    time, mass, moment, spin = np.arange(frames) / RATE, 0.4, 9e-4, 20
    start = frames // 2
    since = np.maximum(time - time[start], 0)
    positions, turns = np.zeros((2, frames, 3, 3))
    positions[:] = [[0, 0, TABLE + SIZE / 2 - 0.002], [SIZE, 0, TABLE + SIZE / 2], [0, 1, TABLE + 0.3]]
    positions[:, :2, 0] += time[:, None] ** 2
    turns[:, 2, 2] = spin * since**2 / 2
    velocities, spins, forces, torques = np.zeros((4, frames, 3, 3), np.float32)
    velocities[:, :2, 0], spins[:, 2, 2] = 2 * time[:, None], spin * since
    forces[:, 2, 2], torques[start:, 2, 2] = mass * gravity, moment * spin
    return Recording(
        name=name,
        positions=positions.astype(np.float32),
        quaternions=from_rotation_vector(turns).astype(np.float32),
        shape=("cube",) * 3,
        size=np.full(3, SIZE),
        mass=np.full(3, mass),
        friction=np.full(3, 0.3),
        restitution=np.zeros(3),
        frame_rate=RATE,
        gravity=(0.0, 0.0, -gravity),
        floor_friction=1.0,
        floor_height=TABLE,
        velocities=velocities,
        angular_velocities=spins,
        inertia=np.tile(moment * np.eye(3), (3, 1, 1)),
        kinematic=np.array([True, False, False]),
        forces=forces,
        torques=torques,
    )


def sliding(frames=40, speed=1.0, name="sliding"):
    """A cube that slides to rest, with a friction of 0.3."""
    time, whole = np.minimum(np.arange(frames) / RATE, speed / 3), driven(frames, 10)
    positions, velocities = np.zeros((2, frames, 1, 3), np.float32)
    positions[:, 0] = np.outer(speed * time - 1.5 * time**2, [1, 0, 0]) + np.array([0, 0, TABLE + SIZE / 2])
    velocities[:, 0, 0] = speed - 3 * time
    own = {"name": name, "positions": positions, "velocities": velocities, "forces": None, "torques": None}
    return dataclasses.replace(cut(whole, [1]), **own)
