"""Changes to windows that show a network more than was recorded. Each edits them in place."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.geometry.quaternions import (
    conjugate,
    from_rotation_vector,
    product,
    rotation_matrix,
    to_rotation_vector,
)
from rigidformer_jax.scene.environment import FRAME_RATE

TOUCH = 2e-5 * FRAME_RATE**2  # in m/s², off gravity: what counts as more than free flight
LATEST = 6  # frames by which a response to a collision may be late
_RESTING, _JITTER = 1e-4, 5e-5  # in metres per frame


def press(windows: Windows, tracks: Tracks, random: np.random.Generator, *, probability: float) -> None:
    """In some windows, bodies at rest have sunk into what they stand on, and are to rise again.

    Simulated bodies never overlap, so without this nothing would stop a stack that has begun to sink.
    """
    positions, quaternions, stride = windows.positions[:, :, 1:], windows.quaternions[:, :, 1:], windows.stride
    chosen, for_depth, for_speed = random.random((3, len(stride)))
    jitter = random.standard_normal((*windows.bodies.shape, 6), np.float32) * _JITTER * stride[:, None, None]
    at_rest = np.ptp(positions, axis=2).max(axis=-1) < _RESTING * stride[:, None]
    row, body = np.nonzero(at_rest & (chosen < probability)[:, None])
    # The fraction of its height that a body's centre has lost in each frame.
    lost = 0.9 ** (np.sqrt(stride)[:, None] * (np.arange(positions.shape[2]) - 1))
    lost[:, 0] = 1.2 - 0.6 * for_speed
    positions[row, body, :, 2] *= 1 - (3e-4 * 100 ** for_depth[:, None] * lost)[row]
    shift, rotation = np.split(jitter[row, body], 2, axis=-1)
    positions[row, body, 0] += shift
    rotation /= tracks.radius[windows.bodies[row, body], None] + 1e-6
    quaternions[row, body, 0] = product(from_rotation_vector(rotation), quaternions[row, body, 0])


class Collisions(NamedTuple):
    """The collisions that some windows of a batch were drawn for."""

    row: Int[np.ndarray, " n"]
    frame: Int[np.ndarray, " n"]
    pair: Int[np.ndarray, "n 2"]  # places among the window's bodies

    def where(self, chosen: Bool[np.ndarray, " n"]) -> "Collisions":
        return Collisions(*(field[chosen] for field in self))


def delay(windows: Windows, tracks: Tracks, random: np.random.Generator, collisions: Collisions) -> None:
    """Bodies that collide in the air have responded late, or in part, and are to make up the rest.

    A rollout often misses the very frame of a hit. Recordings never show what to do then, and so the bodies would
    pass through each other. The window's first step restores the true velocities, and leaves the poses as late as
    they are.
    """
    row, frame, pair = collisions.row[:, None], collisions.frame[:, None], collisions.pair
    bodies = windows.bodies[row, pair]
    positions, quaternions = tracks.poses(bodies, frame + np.array([-2, -1, 1, 2]))
    steps = positions[:, :, 1::2].astype(np.float64) - positions[:, :, 0::2]
    spins = to_rotation_vector(product(conjugate(quaternions[:, :, 0::2]), quaternions[:, :, 1::2]))
    # What the collision does to the velocity, and to the angular velocity in the body's own frame.
    linear, angular = np.diff(steps, axis=2) - 3 * tracks.fall[windows.scene[row], None], np.diff(spins, axis=2)

    wait, withheld = random.random((2, len(row), 1))
    wait, withheld = LATEST * wait, np.maximum(0, 2 * withheld - 1)
    since = windows.start[row] - frame + windows.stride[row] * np.minimum(1, np.arange(windows.positions.shape[2] - 1))
    frames_behind = np.clip(since, 0, wait) + withheld * np.maximum(0, since - wait)
    in_the_air = positions[..., 2].min(axis=-1) > tracks.radius[bodies]
    lag = frames_behind[:, None, :, None] * in_the_air[..., None, None]
    windows.positions[row, pair, 1:] -= lag * linear
    windows.quaternions[row, pair, 1:] = product(
        windows.quaternions[row, pair, 1:], from_rotation_vector(-lag * angular)
    )


def roll(windows: Windows, tracks: Tracks, random: np.random.Generator, collisions: Collisions) -> None:
    """Rotates two bodies that collide in the air about their line of approach, which gives a new collision.

    That is exact, since their centre of mass falls freely, and in its frame no direction is up. Bodies in free flight
    that the two might then meet are left out. A window stays as it is if the floor or a third body takes part.
    """
    (rows, frame, pair), row = collisions, collisions.row[:, None]
    bodies, positions = windows.bodies[row, pair], windows.positions[row, pair].astype(np.float64)
    radius, mass = tracks.radius[bodies], tracks.mass[bodies]
    centre = np.einsum("nb,nbfi->nfi", mass / mass.sum(axis=1, keepdims=True), positions)[:, None]
    velocity = np.diff(tracks.poses(bodies, frame[:, None] + np.array([-2, -1]))[0], axis=2)
    axis, angle = np.diff(velocity, axis=1)[:, 0].astype(np.float64), 2 * np.pi * random.random((len(rows), 1, 1))
    rotation = from_rotation_vector(angle * axis / (_length(axis)[..., None] + 1e-12))
    moved = centre + (positions - centre) @ rotation_matrix(rotation).mT
    heights = np.minimum(positions[..., 2], moved[..., 2])
    in_the_air = (heights[..., 1:].min(axis=-1) > radius) & (heights[..., 0] > 0)

    # From each body to the two, in both their old and their new places.
    others, places = windows.positions[rows, :, 1:], np.concatenate([positions, moved], axis=1, dtype=np.float32)
    reach = tracks.radius[windows.bodies[rows], None, None] + np.tile(radius, 2)[:, None, :, None]
    in_the_way = (_length(others[:, :, None] - places[:, None, :, 1:]) < reach).any(axis=(2, 3)) & windows.present[rows]
    np.put_along_axis(in_the_way, pair, False, axis=1)
    jolt = np.diff(others, 2, axis=2) / windows.stride[row, None, None] ** 2 - tracks.fall[windows.scene[row], None]
    touched = (_length(jolt) * tracks.frame_rate**2 > TOUCH).any(axis=-1)

    done = in_the_air.all(axis=1) & ~(in_the_way & touched).any(axis=1)
    windows.positions[row[done], pair[done]] = moved[done]
    windows.quaternions[row[done], pair[done]] = product(rotation[:, None], windows.quaternions[row, pair])[done]
    windows.present[rows[done]] &= ~in_the_way[done]


def _length(vector: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
    return np.sqrt(np.einsum("...i,...i", vector, vector))
