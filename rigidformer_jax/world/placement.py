"""Builds a layout on the host, and moves values into it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.geometry.nearest import TilePairs
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.world.capacity import TILE, Capacity, Sizes, deal
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.segments import counting, filled, starts


class Placement(NamedTuple):
    """The host's side of a layout: how to move values into it."""

    layout: Layout
    slot: Int[np.ndarray, " bodies"]  # of each body, scene after scene
    body: Int[np.ndarray, " K"]  # of each tile, in that numbering
    rank: Int[np.ndarray, "K P"]  # of the point that fills each place

    def in_slots(self, values: Float[np.ndarray, "bodies ..."]) -> Float[np.ndarray, "O ..."]:
        return in_slots(values, self.slot, len(self.layout.points))

    def in_tiles(
        self, values: Float[np.ndarray, "points ..."], first: Int[np.ndarray, " bodies"]
    ) -> Float[np.ndarray, "K P ..."]:
        """Picks from a list in which body b's points stand in order of rank, from `first[b]` on."""
        return np.take(values, np.append(first, 0)[self.body, None] + self.rank, axis=0).astype(np.float32, copy=False)


def in_slots(
    values: Float[np.ndarray, "bodies ..."], slot: Int[np.ndarray, " bodies"], slots: int
) -> Float[np.ndarray, "O ..."]:
    placed = np.zeros((slots, *values.shape[1:]), np.float32)
    placed[slot] = values
    return placed


def seat(
    bodies: Int[np.ndarray, " scenes"], strides: Int[np.ndarray, " scenes"], capacity: Capacity
) -> tuple[Float[np.ndarray, "G S"], Int[np.ndarray, "G L"], Int[np.ndarray, " bodies"]]:
    """Deals scenes into groups. Returns a layout's `stride` and `scene`, and each body's slot."""
    groups, per_group = capacity.groups, capacity.scenes_per_group
    dealt = deal(bodies, groups, per_group)
    spare = (0, dealt.size - len(bodies))
    load = np.pad(bodies, spare)[dealt]
    seats = np.repeat(np.argsort(dealt, axis=None)[: len(bodies)], bodies)  # of each body's scene, among the G * S
    first_slot = np.cumsum(load, axis=1) - load + capacity.slots * np.arange(groups)[:, None]
    slot = first_slot.reshape(-1)[seats] + counting(bodies)
    scene = filled(groups * capacity.slots, slot, seats % per_group, -1).reshape(groups, -1)
    return np.pad(strides, spare, constant_values=1)[dealt].astype(np.float32), scene, slot


def place(sizes: Sizes, strides: Int[np.ndarray, " scenes"], capacity: Capacity) -> Placement:
    """Lays out scenes of these sizes."""
    stride, scene, slot = seat(sizes.bodies, strides, capacity)
    slots = scene.size

    # Real tiles are numbered body after body, and `tile` says where each one is kept.
    tiles, first_tile = sizes.tiles, starts(sizes.tiles)
    body, number = np.repeat(np.arange(len(tiles)), tiles), counting(tiles)
    tile = slot if capacity.tiles_per_body == 1 else np.arange(len(body))
    number = number.astype(np.int32)
    rank = number[:, None] + tiles[body, None].astype(np.int32) * np.arange(TILE, dtype=np.int32)
    real = rank < sizes.points[body, None]
    anchor_place, anchor_tile = np.divmod(np.arange(ANCHORS), tiles[:, None])
    own = np.arange(capacity.tiles_per_body)
    none = np.iinfo(np.int32).max

    layout = Layout(
        stride=stride,
        scene=scene,
        points=filled(slots, slot, sizes.points),
        anchors=filled((slots, ANCHORS), slot, tile[first_tile[:, None] + anchor_tile] * TILE + anchor_place),
        tiles=filled((slots, len(own)), slot, tile[first_tile[:, None] + np.where(own < tiles[:, None], own, 0)]),
        owner=filled(capacity.tiles, tile, slot[body]),
        rank=filled((capacity.tiles, TILE), tile, np.where(real, rank, none), none),
        alone=filled(capacity.tiles, tile, sizes.partners[body] == 0, 1).astype(bool),
        pairs=_pairs(sizes, body, tile, capacity),
    )
    filling = filled((capacity.tiles, TILE), tile, np.where(real, rank, number[:, None]))
    return Placement(layout, slot, filled(capacity.tiles, tile, body, len(tiles)), filling)


def _pairs(
    sizes: Sizes, body: Int[np.ndarray, " real"], tile: Int[np.ndarray, " real"], capacity: Capacity
) -> TilePairs:
    """Pairs each tile with those of the other bodies of its scene, in the bodies' order."""
    # Training does this for every batch, so each long list is made in as few passes as can be, and in 32 bits.
    first_tile, count = starts(sizes.tiles), sizes.partners[body]
    scene_start = first_tile[starts(sizes.bodies)[sizes.scene]][body]
    before = np.minimum(first_tile[body] - scene_start, count)
    # A tile's partners are two runs of tiles: those before its body's, and those after them.
    lengths = np.column_stack([before, count - before]).reshape(-1)
    firsts = np.column_stack([scene_start, scene_start + before + sizes.tiles[body]]).reshape(-1)
    partner = np.repeat((firsts - starts(lengths)).astype(np.int32), lengths)
    partner += np.arange(len(partner), dtype=np.int32)
    tile, spare = tile.astype(np.int32), (0, capacity.pairs - len(partner))
    first, last = (filled(capacity.tiles, tile, np.maximum(x, 0))[:, None] for x in (starts(count), count.cumsum() - 1))
    return TilePairs(
        query=np.pad(np.repeat(tile, count), spare),
        partner=np.pad(tile.take(partner), spare),
        of_tile=np.minimum(first + np.arange(capacity.partners, dtype=np.int32), last),
    )
