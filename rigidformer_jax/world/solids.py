"""Bodies as convex parts, in arrays of static shape. N counts the parts of a batch, and Q those of one body."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.solid import CORNERS, Solid
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import round_up
from rigidformer_jax.world.placement import Placement
from rigidformer_jax.world.segments import filled, starts


class Shapes(NamedTuple):
    """Lengths are from the centre of mass, along the principal axes."""

    anchors: Float[Data, "O 4 3"]
    spread: Float[Data, "O 3"]  # the variance of the volume along each axis
    volume: Float[Data, " O"]
    radius: Float[Data, " O"]  # to the farthest corner


class Parts(NamedTuple):
    owner: Int[Data, " N"]
    first: Int[Data, " O"]  # a body's parts are consecutive
    counts: Int[Data, " O"]
    numbers: Int[Data, " Q"]  # 0 to Q - 1

    @classmethod
    def of(
        cls, counts: Int[np.ndarray, " bodies"], slot: Int[np.ndarray, " bodies"], *, slots: int, total: int, most: int
    ) -> "Parts":
        owner = filled(total, np.arange(counts.sum()), np.repeat(slot, counts))
        return cls(
            owner, filled(slots, slot, starts(counts)), filled(slots, slot, counts), np.arange(most, dtype=np.int32)
        )


class Solids(NamedTuple):
    shapes: Shapes
    parts: Parts
    corners: Float[Data, "N 64 3"]


def principal(solid: Solid, anchors: Float[np.ndarray, "4 3"]) -> tuple[Shapes, Float[np.ndarray, "parts 64 3"]]:
    """One body's shape and corners."""
    spread, axes = np.linalg.eigh(solid.spread)
    axes = axes * np.linalg.det(axes)
    corners = (solid.parts - solid.centre) @ axes
    radius = np.sqrt(np.square(corners).sum(axis=-1).max())
    return Shapes((anchors - solid.centre) @ axes, spread, solid.volume, radius), corners


def pack_solids(scenes: Sequence[Scene], placement: Placement) -> Solids:
    shapes, corners = [], []
    for body in (body for scene in scenes for body in scene.bodies):
        anchors = (body.rigid_points[0, body.order[:ANCHORS]] - body.positions[0]) @ body.rotations[0]
        shape, own = principal(body.solid, anchors)
        shapes.append(shape)
        corners.append(own)
    counts, slots = np.array([len(own) for own in corners]), len(placement.layout.points)
    # Rounded generously, so that similar scenes share a compiled program.
    total, most = (
        (slots, 1)
        if counts.max() == 1
        else (round_up(max(128, int(counts.sum())), 2), round_up(max(16, int(counts.max())), 1))
    )
    packed = np.zeros((total, CORNERS, 3), np.float32)
    packed[: counts.sum()] = np.concatenate(corners)
    in_slots = Shapes(*(placement.in_slots(np.array(field)) for field in zip(*shapes, strict=True)))
    return Solids(in_slots, Parts.of(counts, placement.slot, slots=slots, total=total, most=most), packed)
