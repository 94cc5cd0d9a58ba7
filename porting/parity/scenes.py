"""The scenes that both sides get, as the author's batch fields."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from rigidformer_jax.errors import InputError
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.scene.body import ROUNDING, Body
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.environment import GRAVITY
from rigidformer_jax.scene.scene import Scene

Fields = dict[str, np.ndarray]

WINDOW = 8
_POINT_COUNTS = ((40, 23), (16, 5, 33, 9), (24, 12, 7, 70, 18), (8, 51, 27))


def made_scenes(strides: Sequence[int], frame_rate: float) -> list[Scene]:
    """Four scenes of spinning ellipsoids that pass through each other and bounce off the floor."""
    rng = np.random.default_rng(0)
    scenes = []
    for counts, stride in zip(_POINT_COUNTS, itertools.cycle(strides)):
        # The first frame is the reference, and precedes the window.
        seconds = np.r_[-0.1, np.arange(WINDOW) * stride / frame_rate]
        # One body lands inside the window, so that even the shortest stride has a bounce in its loss.
        landings = np.r_[seconds[1:].mean(), rng.uniform(0.05, 0.3, len(counts) - 1)]
        paths = [_flight(rng, count, seconds - landing) for count, landing in zip(counts, landings, strict=True)]
        mass, friction, restitution = rng.uniform([0.3, 0.3, 0.2], [3, 0.9, 0.8], (len(counts), 3)).T
        scenes.append(
            Scene.from_points(
                [path[1:] for path in paths],
                reference=[path[0] for path in paths],
                mass=mass,
                friction=friction,
                restitution=restitution,
                stride=stride,
                frame_rate=frame_rate,
            )
        )
    return scenes


def _flight(rng: np.random.Generator, count: int, seconds: Float[np.ndarray, " T"]) -> Float[np.ndarray, "T count 3"]:
    """A body that reaches the floor at time 0."""
    directions = rng.normal(size=(count, 3))
    shape = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(0.25, 0.6, 3)
    rotated = shape @ Rotation.from_rotvec(seconds[:, None] * rng.normal(0, 2, 3)).as_matrix().mT
    centres = rng.uniform([-1.2, -1.2, 0], [1.2, 1.2, 0]) + seconds[:, None] * rng.uniform([-2, -2, -3], [2, 2, -1])
    clearance = np.abs(centres[:, 2] + GRAVITY[2] * seconds**2 / 2)
    # Bodies bounce a little below the floor, so that the lift acts.
    centres[:, 2] = clearance - 0.03 - rotated[..., 2].min(axis=1)
    return rotated + centres[:, None]


def author_fields(scenes: Sequence[Scene], body_slots: int = 0) -> Fields:
    """Up to a window of each scene, in float32 and near the origin, with at least `body_slots` slots."""
    for index, scene in enumerate(scenes):
        if len(scene.bodies) < 2:
            raise InputError(f"scene {index} has one body, but the author's code needs at least two.")
    mask = as_batch(scenes).point_mask
    mask = np.pad(mask, [(0, 0), (0, max(0, body_slots - mask.shape[1])), (0, 0)])
    frames = min(WINDOW, *(max(3, scene.num_frames) for scene in scenes))
    count, slots, points = mask.shape
    fields: dict[str, Any] = {
        "obj_positions": np.zeros((count, frames, slots, points, 3), np.float32),
        "ref_obj_positions": np.zeros((count, slots, points, 3), np.float32),
        "valid_obj_mask": mask.any(axis=-1),
        "valid_vtx_mask": np.repeat(mask[:, None], frames, axis=1),
        "anchor_idx": np.zeros((count, slots, ANCHORS), np.int64),
        "vtx_rank": np.full(mask.shape, points, np.int64),
        "phys_params": np.zeros((count, slots, 3), np.float32),
        "skip_step_size": np.array([scene.stride for scene in scenes], np.int64),
    }
    for index, scene in enumerate(scenes):
        for slot, body in enumerate(scene.bodies):
            real = slice(len(body.order))
            fields["obj_positions"][index, :, slot, real] = _three_or_more_frames(body)[:frames] - scene.origin
            fields["ref_obj_positions"][index, slot, real] = body.reference - scene.origin
            fields["anchor_idx"][index, slot] = body.order[:ANCHORS]
            fields["vtx_rank"][index, slot, real] = np.argsort(body.order)
            fields["phys_params"][index, slot] = body.properties
    return fields


def _three_or_more_frames(body: Body) -> Float[np.ndarray, "frames points 3"]:
    """A loss needs a third frame. Where there is none, the body repeats its motion."""
    points = body.shape @ body.rotations.mT + body.positions[:, None]
    points = body.points if np.abs(points - body.points).max() < ROUNDING else points
    if len(points) > 2:
        return points
    rotation = body.rotations[1] @ body.rotations[0].T
    third = (points[1] - body.positions[1]) @ rotation.T + 2 * body.positions[1] - body.positions[0]
    return np.concatenate([points, third[None]])
