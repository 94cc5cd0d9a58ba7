"""Runs our network on the author's batch fields, and returns every stage in the author's padded shapes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.dynamics.step import step
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.precision import Precision
from rigidformer_jax.networks.rigidformer.config import LAYERS, REGISTERS, SCALES
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.world.capacity import Capacity
from rigidformer_jax.world.packed import PackedFrames, origin_of, pack, slots_by_scene
from rigidformer_jax.world.placement import Placement

_PER_POINT = ("features", "vertex_features", "positions")


@functools.partial(jax.jit, static_argnames="precision")
def _teacher_forced(network: RigidFormer, packed: PackedFrames, precision: Precision) -> dict[str, Array]:
    stages: dict[str, Array] = {}
    mode = Mode(precision, stages=stages)
    bodies, frames = packed.unpack()
    previous, current, at_anchors = frames[:-2], frames[1:-1], bodies.layout.at_anchors
    result = step(network, bodies, network.context(bodies, mode), previous, current, mode)
    motion, scales = result.motion, stages.pop("scales")
    return stages | {
        "scale0_after_cross": stages["after_cross"][0],
        "scale0_after_within": stages["after_within"][0],
        **{f"scale{index}": scales[index] for index in range(SCALES)},
        "anchors_raw": motion.free_anchors,
        "anchors_rigid": motion.rigid_anchors,
        "anchor_accel_rigid": motion.rigid_anchors - 2 * at_anchors(current) + at_anchors(previous),
        "rotation": motion.pose.rotation,
        "translation": motion.pose.apply(-at_anchors(frames[1:2]).mean(axis=2, keepdims=True))[:, :, 0],
        "lift": (result.pose.translation - motion.pose.translation)[..., 2],
        "positions": result.points,
    }


def teacher_forced(
    network: RigidFormer, fields: Mapping[str, Any], precision: Precision = "highest", capacity: Capacity | None = None
) -> dict[str, np.ndarray]:
    """Each stage as [scenes, steps, body slots, ...], with zeros for padding. Step t predicts entry t + 2.

    Anchors are in order of rank. `registers_layer0` to `2` have the 16 registers in place of the body slots.
    """
    batch = as_batch(fields)
    if any(origin_of(scene).any() for scene in batch.scenes):
        raise ValueError("stages can be compared only for float32 scenes near the origin")
    packed, placement = pack(batch.scenes, capacity=capacity)
    stages = {name: np.asarray(x, np.float32) for name, x in _teacher_forced(network, packed, precision).items()}
    del stages["after_cross"], stages["after_within"]
    steps, slots = len(stages["accel"]), placement.layout.scene.shape[1]

    result = {}
    for depth in range(LAYERS):
        rows = stages[f"decoder_layer{depth}"]
        stages[f"decoder_layer{depth}"] = rows[:, :, -slots:]
        if rows.shape[2] > slots:
            result[f"registers_layer{depth}"] = _registers(rows[:, :, :-slots], batch, placement)
    for name, x in stages.items():
        if name in _PER_POINT:
            result[name] = padded_points(x, batch, placement)
        elif name.startswith("decoder"):
            result[name] = padded_bodies(x.reshape(steps, -1, x.shape[-1]), batch, placement)
        elif name.startswith(("query", "scale", "head")):
            result[name] = padded_bodies(x.reshape(steps, -1, 4, x.shape[-1]), batch, placement)
        else:
            result[name] = padded_bodies(x, batch, placement)
    return result


def padded_bodies(x: Float[np.ndarray, "T O ..."], batch: Batch, placement: Placement) -> np.ndarray:
    """Values in our slots, as [scenes, T, body slots, ...]."""
    real = batch.point_mask.any(axis=-1)
    padded = np.zeros((len(x), *real.shape, *x.shape[2:]), x.dtype)
    padded[:, real] = x[:, placement.slot]
    return padded.swapaxes(0, 1)


def padded_points(x: Float[np.ndarray, "T K P C"], batch: Batch, placement: Placement) -> np.ndarray:
    """Values in our tiles, as [scenes, T, body slots, point slots, C]."""
    layout = placement.layout
    bodies: Sequence[Any] = [body for scene in batch.scenes for body in scene.bodies]
    points = []
    for body, slot in zip(bodies, placement.slot, strict=True):
        place, tile = np.divmod(np.argsort(body.order), -(-len(body.order) // x.shape[2]))
        points.append(x[:, layout.tiles[slot][tile], place])
    padded = np.zeros((len(x), *batch.point_mask.shape, x.shape[-1]), x.dtype)
    padded[:, batch.point_mask] = np.concatenate(points, axis=1)
    return padded.swapaxes(0, 1)


def _registers(rows: Float[np.ndarray, "T G S*16 D"], batch: Batch, placement: Placement) -> np.ndarray:
    first_slots = [slots[0] for slots in slots_by_scene(batch.scenes, placement)]
    group, slot = np.divmod(first_slots, placement.layout.scene.shape[1])
    by_scene = rows.reshape(*rows.shape[:2], -1, REGISTERS, rows.shape[-1])
    return by_scene[:, group, placement.layout.scene[group, slot]].swapaxes(0, 1)
