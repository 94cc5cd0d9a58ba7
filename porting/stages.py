"""Runs our network on the author's batch fields, and returns every stage in the author's padded shapes."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from porting.parity.scenes import Fields
from rigidformer_jax.backend import Precision
from rigidformer_jax.dynamics.advance import advance, context_of
from rigidformer_jax.geometry.arrays import matmul_f32, rotated
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.rigidformer.config import LAYERS, REGISTERS, SCALES
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.networks.rigidformer.tiles import lay_tiles
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.world.capacity import Capacity
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.packed import PackedState, PackedWorld, pack
from rigidformer_jax.world.segments import starts

_PER_POINT = ("features", "vertex_features", "positions")


class _GivenPoints(Points):
    """Shows the network the very numbers that the author's sees. Posed points would differ by their rounding."""

    frames: Float[Array, "T+2 K P 3"]

    def observe(self, world: PackedWorld, state: PackedState) -> tuple[Array, Array]:
        return self.frames[1:-1], self.frames[1:-1] - self.frames[:-2]


class GivenWindows(NamedTuple):
    """A batch of the author's, as the trainer takes it."""

    world: PackedWorld[Points]
    states: PackedState

    @classmethod
    def of(cls, batch: Batch, capacity: Capacity | None = None) -> tuple["GivenWindows", Placement]:
        if any(scene.origin.any() for scene in batch.scenes):
            raise ValueError("stages can be compared only for float32 scenes near the origin")
        world, states, placement = pack(batch.scenes, Points, capacity=capacity)
        points = np.concatenate([body.points[:, body.order] for scene in batch.scenes for body in scene.bodies], axis=1)
        _, source = lay_tiles(placement, starts(placement.sizes.points))
        shapes = _GivenPoints(**vars(world.shapes), frames=on_host(points[:, source]))
        return cls(world._replace(shapes=shapes), states), placement

    def unpack(self) -> tuple[PackedWorld[Points], PackedState]:
        return self.world, self.states


@functools.partial(jax.jit, static_argnames="precision")
def _teacher_forced(network: RigidFormer, windows: GivenWindows, precision: Precision) -> dict[str, Array]:
    stages: dict[str, Array] = {}
    mode, world, state = Mode(precision, stages=stages), windows.world, windows.states.at(slice(-1))
    step = advance(network, world, context_of(network, world, mode), state, mode)
    moved, anchors, scales = step.prediction.state, state.pose(world.shapes.anchors()), stages.pop("scales")
    rotation = matmul_f32(moved.pose.matrix, state.pose.matrix[:1].mT)
    return stages | {
        "scale0_after_cross": stages["after_cross"][0],
        "scale0_after_within": stages["after_within"][0],
        **{f"scale{index}": scales[index] for index in range(SCALES)},
        "anchors_raw": anchors + step.free,
        "anchors_rigid": anchors + step.rigid,
        "anchor_accel_rigid": step.rigid - world.anchor_steps(state),
        "rotation": rotation,
        "translation": moved.centres - rotated(state.centres[:1], rotation),
        "lift": (step.state.centres - moved.centres)[..., 2],
        "positions": world.shapes.mapped(step.state.pose),
    }


def teacher_forced(
    network: RigidFormer, fields: Fields, precision: Precision = "highest", capacity: Capacity | None = None
) -> dict[str, np.ndarray]:
    """Each stage as [scenes, steps, body slots, ...], with zeros for padding. Step t predicts entry t + 2.

    Anchors are in order of rank. `registers_layer0` to `2` have the 16 registers in place of the body slots.
    """
    batch = as_batch(fields)
    windows, placement = GivenWindows.of(batch, capacity)
    stages = {name: np.asarray(x, np.float32) for name, x in _teacher_forced(network, windows, precision).items()}
    del stages["after_cross"], stages["after_within"]
    steps, slots = len(stages["accel"]), placement.layout.scene.shape[1]

    result = {}
    for depth in range(LAYERS):
        rows = stages[f"decoder_layer{depth}"]
        stages[f"decoder_layer{depth}"] = rows[:, :, -slots:]
        if rows.shape[2] > slots:
            result[f"registers_layer{depth}"] = _registers(rows[:, :, :-slots], placement)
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
    bodies, counts = [body for scene in batch.scenes for body in scene.bodies], placement.sizes.points
    rank = np.concatenate([np.argsort(body.order) for body in bodies])
    place, number = np.divmod(rank, np.repeat(placement.sizes.tiles, counts))
    tile = lay_tiles(placement, starts(counts))[0].of_body[np.repeat(placement.slot, counts), number]
    padded = np.zeros((len(x), *batch.point_mask.shape, x.shape[-1]), x.dtype)
    padded[:, batch.point_mask] = x[:, tile, place]
    return padded.swapaxes(0, 1)


def _registers(rows: Float[np.ndarray, "T G S*16 D"], placement: Placement) -> np.ndarray:
    first_slots = placement.slot[starts(placement.sizes.bodies)]
    group, slot = np.divmod(first_slots, placement.layout.scene.shape[1])
    by_scene = rows.reshape(*rows.shape[:2], -1, REGISTERS, rows.shape[-1])
    return by_scene[:, group, placement.layout.scene[group, slot]].swapaxes(0, 1)
