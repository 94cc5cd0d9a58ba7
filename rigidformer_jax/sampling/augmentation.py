"""Changes to windows that show a network more than was recorded. Each edits the rows that it is given in place."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from rigidformer_jax.geometry.quaternions import conjugate, product
from rigidformer_jax.sampling.tracks import Tracks, Windows
from rigidformer_jax.scene.units import FRAME_RATE

TOUCH = 2e-5 * FRAME_RATE**2  # in m/s², off gravity: what counts as more than free flight
LATEST = 6  # frames by which a response to a collision may be late
_RESTING, _JITTER = 1e-4, 5e-5  # in metres per frame


def press(windows: Windows, tracks: Tracks, random: np.random.Generator, *, share: float) -> None:
    """In a `share` of the windows, bodies at rest have sunk into what they stand on, and are to rise again.

    Simulated bodies never overlap, so without this nothing would stop a stack that has begun to sink.
    """
    poses, stride = windows.poses[:, :, 1:], windows.stride
    chosen, for_depth, for_speed = random.random((3, len(stride)))
    jitter = random.standard_normal((*windows.bodies.shape, 6), np.float32) * _JITTER * stride[:, None, None]
    at_rest = np.ptp(poses[..., :3], axis=2).max(axis=-1) < _RESTING * stride[:, None]
    row, body = np.nonzero(at_rest & (chosen < share)[:, None])
    # The share of its height that a body's centre has lost in each frame.
    lost = 0.9 ** (np.sqrt(stride)[:, None] * (np.arange(poses.shape[2]) - 1))
    lost[:, 0] = 1.2 - 0.6 * for_speed
    poses[row, body, :, 2] *= 1 - (3e-4 * 100 ** for_depth[:, None] * lost)[row]
    shift, turn = np.split(jitter[row, body], 2, axis=-1)
    poses[row, body, 0, :3] += shift
    turn /= tracks.radius[windows.bodies[row, body], None] + 1e-6
    poses[row, body, 0, 3:] = product(_quaternion(turn), poses[row, body, 0, 3:])


def delay(
    windows: Windows,
    tracks: Tracks,
    random: np.random.Generator,
    rows: Int[np.ndarray, " n"],
    hit: Int[np.ndarray, " n"],
) -> None:
    """Bodies that collide in the air at frame `hit` have responded late, or in part, and are to make up the rest.

    A rollout often misses the very frame of a hit. Recordings never show what to do then, and so the bodies would
    pass through each other. The window's first step restores the true velocities, and leaves the poses as late as
    they are.
    """
    bodies, stride = windows.bodies[rows], windows.stride[rows, None]
    around = tracks.poses(bodies, hit[:, None] + np.array([-2, -1, 1, 2])).astype(np.float64)
    earlier, later = around[:, :, 0::2], around[:, :, 1::2]
    spins = Rotation.from_quat(product(conjugate(earlier[..., 3:]), later[..., 3:]), scalar_first=True).as_rotvec()
    change = np.diff(np.concatenate([later[..., :3] - earlier[..., :3], spins], axis=-1), axis=2)
    change[..., :3] -= 3 * tracks.fall[windows.scene[rows], None, None]

    wait, withheld = random.random((2, len(rows), 1))
    wait, withheld = LATEST * wait, np.maximum(0, 2 * withheld - 1)
    since = (windows.start[rows] - hit)[:, None] + stride * np.minimum(1, np.arange(windows.poses.shape[2] - 1))
    frames_behind = np.clip(since, 0, wait) + withheld * np.maximum(0, since - wait)
    in_the_air = around[..., 2].min(axis=-1) > tracks.radius[bodies]
    lag = change * frames_behind[:, None, :, None] * in_the_air[..., None, None]
    windows.poses[rows, :, 1:, :3] -= lag[..., :3]
    windows.poses[rows, :, 1:, 3:] = product(windows.poses[rows, :, 1:, 3:], _quaternion(-lag[..., 3:]))


def roll(
    windows: Windows,
    tracks: Tracks,
    random: np.random.Generator,
    rows: Int[np.ndarray, " n"],
    hit: Int[np.ndarray, " n"],
    pair: Int[np.ndarray, "n 2"],
) -> None:
    """Rotates a `pair` of bodies that collide in the air about their line of approach, which gives a new collision.

    That is exact, since their centre of mass falls freely, and in its frame no direction is up. Bodies in free flight
    that the pair might then meet are left out. A window stays as it is if the floor or a third body takes part.
    """
    bodies, poses, each = windows.bodies[rows], windows.poses[rows].astype(np.float64), np.arange(len(rows))[:, None]
    radius, own, mass = tracks.radius[bodies], poses[each, pair], tracks.properties[bodies[each, pair], 0]
    centre = np.einsum("nb,nbfi->nfi", mass / mass.sum(axis=1, keepdims=True), own[..., :3])[:, None]
    approach = np.diff(tracks.poses(bodies[each, pair], hit[:, None] + np.array([-2, -1]))[..., :3], axis=2)
    axis = (approach[:, 0] - approach[:, 1]).astype(np.float64)
    angle = 2 * np.pi * random.random((len(rows), 1, 1))
    rotation = Rotation.from_rotvec(angle * axis / (np.linalg.norm(axis, axis=-1, keepdims=True) + 1e-12))
    moved = centre + (own[..., :3] - centre) @ rotation.as_matrix().mT
    turned = product(rotation.as_quat(scalar_first=True)[:, None], own[..., 3:])

    heights = np.minimum(own[..., 2], moved[..., 2])
    in_the_air = (heights[..., 1:].min(axis=-1) > radius[each, pair]) & (heights[..., 0] > 0)
    # From each body to the pair's two, in both their old and their new places.
    offsets = poses[:, :, None, 1:, :3] - np.concatenate([own[..., :3], moved], axis=1)[:, None, :, 1:]
    gap = np.linalg.norm(offsets, axis=-1).min(axis=-1) - radius[..., None] - np.tile(radius[each, pair], 2)[:, None]
    in_the_way = (gap.min(axis=-1) < 0) & windows.present[rows]
    in_the_way[each, pair] = False
    squared = windows.stride[rows, None, None, None] ** 2
    jolt = np.diff(poses[:, :, 1:, :3], 2, axis=2) / squared - tracks.fall[windows.scene[rows], None, None]
    touched = np.linalg.norm(jolt, axis=-1).max(axis=-1) * tracks.frame_rate**2 > TOUCH
    done = in_the_air.all(axis=1) & ~(in_the_way & touched).any(axis=1)
    windows.poses[rows[done, None], pair[done]] = np.concatenate([moved, turned], axis=-1)[done]
    windows.present[rows[done]] &= ~in_the_way[done]


def _quaternion(vector: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 4"]:
    angle = np.linalg.norm(vector, axis=-1, keepdims=True)
    return np.concatenate([np.cos(angle / 2), vector * np.sinc(angle / (2 * np.pi)) / 2], axis=-1)
