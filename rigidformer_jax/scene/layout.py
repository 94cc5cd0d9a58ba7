"""Where each body and point of a batch sits in arrays of static shape.

Letters in shapes, here and in the model:

    T  time steps computed together      G  groups of scenes           S  scenes in a group
    L  body slots in a group             O  all body slots, G * L      K  tiles
    P  places in a tile, 64              D  token width                C  width of a point's features

A body with t tiles keeps its point of rank r in tile `r % t`, at place `r // t`. So the first half of its
farthest-point order lies in the first half of every tile, and likewise the first quarter and eighth.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.nearest import TilePairs
from rigidformer_jax.scene.capacity import TILE, Capacity, Sizes, deal
from rigidformer_jax.scene.checks import ANCHORS


class Layout(NamedTuple):
    """Index arrays. Spare places repeat a real point of their tile, and spare indices point at real entries."""

    stride: Float[Array, "G S"]
    scene: Int[Array, "G L"]  # which of its group's scenes a body belongs to; -1 for a spare slot
    points: Int[Array, " O"]  # how many a body has
    anchors: Int[Array, "O 4"]  # into the K * P places
    tiles: Int[Array, "O t"]
    owner: Int[Array, " K"]
    rank: Int[Array, "K P"]  # of each place's point; past every count for a spare place
    alone: Bool[Array, " K"]  # whether the tile's scene has no other body
    pairs: TilePairs

    @property
    def real(self) -> Bool[Array, " O"]:
        return self.points > 0

    @property
    def body_stride(self) -> Float[Array, " O"]:
        return jnp.take_along_axis(self.stride, jnp.maximum(self.scene, 0), axis=1).reshape(-1)

    @property
    def tiles_are_bodies(self) -> bool:
        return self.tiles.shape[-1] == 1

    def to_tiles(self, values: Float[Array, "T O ..."]) -> Float[Array, "T K ..."]:
        """Each body's value, once for each of its tiles."""
        return values if self.tiles_are_bodies else values[:, self.owner]

    def to_bodies(self, values: Float[Array, "T K ..."]) -> Float[Array, "T O t ..."]:
        """The values of each body's tiles. Spare entries repeat the first, and must receive no gradient."""
        if self.tiles_are_bodies:
            return values[:, :, None]
        return _gather_tiles(values, self.tiles, self.owner, self.rank[:, 0])

    def sum_over_tiles(self, values: Float[Array, "T K ..."]) -> Float[Array, "T O ..."]:
        if self.tiles_are_bodies:
            return values
        own = jnp.arange(self.tiles.shape[1]) * TILE < self.points[:, None]
        return jnp.where(own.reshape(own.shape + (1,) * (values.ndim - 2)), self.to_bodies(values), 0).sum(axis=2)

    def at_anchors(self, values: Float[Array, "T K P C"]) -> Float[Array, "T O 4 C"]:
        if self.tiles_are_bodies:
            return values[:, :, :ANCHORS]
        return values.reshape(len(values), -1, values.shape[-1])[:, self.anchors]


@jax.custom_vjp
def _gather_tiles(values: Array, tiles: Array, owner: Array, number: Array) -> Array:
    return values[:, tiles]


def _gather_tiles_forward(
    values: Array, tiles: Array, owner: Array, number: Array
) -> tuple[Array, tuple[Array, Array]]:
    return values[:, tiles], (owner, number)


def _gather_tiles_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None, None, None]:
    # Each tile is gathered once, so the gradient is the inverse gather. A scatter would be slow or not reproducible.
    owner, number = saved
    real = (number < gradient.shape[2]).reshape(number.shape + (1,) * (gradient.ndim - 3))
    return jnp.where(real, gradient[:, owner, jnp.minimum(number, gradient.shape[2] - 1)], 0), None, None, None


_gather_tiles.defvjp(_gather_tiles_forward, _gather_tiles_backward)


class Placement(NamedTuple):
    """The host's side of a layout: how to move values into it."""

    layout: Layout
    slot: Int[np.ndarray, " bodies"]  # of each body, scene after scene
    body: Int[np.ndarray, " K"]  # of each tile, in that numbering
    rank: Int[np.ndarray, "K P"]  # of the point that fills each place

    def in_slots(self, values: Float[np.ndarray, "bodies ..."]) -> Float[np.ndarray, "O ..."]:
        slots = np.zeros((len(self.layout.points), *values.shape[1:]), np.float32)
        slots[self.slot] = values
        return slots

    def in_tiles(
        self, values: Float[np.ndarray, "points ..."], first: Int[np.ndarray, " bodies"]
    ) -> Float[np.ndarray, "K P ..."]:
        """Picks from a list in which body b's points stand in order of rank, from `first[b]` on."""
        return np.take(values, np.append(first, 0)[self.body, None] + self.rank, axis=0).astype(np.float32, copy=False)


def starts(lengths: Int[np.ndarray, " runs"]) -> Int[np.ndarray, " runs"]:
    """Where each of several runs begins when they stand one after another."""
    return np.cumsum(lengths) - lengths


def counting(lengths: Int[np.ndarray, " runs"]) -> Int[np.ndarray, " total"]:
    """0, 1, 2, ... within each run."""
    return np.arange(lengths.sum()) - np.repeat(starts(lengths), lengths)


def _filled(shape: int | tuple[int, ...], index: np.ndarray, values: np.ndarray, spare: int = 0) -> np.ndarray:
    array = np.full(shape, spare, np.int32)
    array[index] = values
    return array


def place(sizes: Sizes, strides: Int[np.ndarray, " scenes"], capacity: Capacity) -> Placement:
    """Lays out scenes of these sizes."""
    groups, per_group, slots = capacity.groups, capacity.scenes_per_group, capacity.groups * capacity.slots
    dealt = deal(sizes.bodies, groups, per_group)
    spare = (0, dealt.size - len(sizes.bodies))
    load = np.pad(sizes.bodies, spare)[dealt]
    seat = np.argsort(dealt, axis=None)[sizes.scene]  # of each body's scene, among the G * S
    first_slot = np.cumsum(load, axis=1) - load + capacity.slots * np.arange(groups)[:, None]
    slot = first_slot.reshape(-1)[seat] + counting(sizes.bodies)

    # Real tiles are numbered body after body, and `tile` says where each one is kept.
    tiles, first_tile = sizes.tiles, starts(sizes.tiles)
    body, number = np.repeat(np.arange(len(tiles)), tiles), counting(tiles)
    tile = slot if capacity.tiles_per_body == 1 else np.arange(len(body))
    rank = number[:, None] + tiles[body, None] * np.arange(TILE)
    real = rank < sizes.points[body, None]
    anchor_place, anchor_tile = np.divmod(np.arange(ANCHORS), tiles[:, None])
    own = np.arange(capacity.tiles_per_body)
    none = np.iinfo(np.int32).max

    layout = Layout(
        stride=np.pad(strides, spare, constant_values=1)[dealt].astype(np.float32),
        scene=_filled(slots, slot, seat % per_group, -1).reshape(groups, -1),
        points=_filled(slots, slot, sizes.points),
        anchors=_filled((slots, ANCHORS), slot, tile[first_tile[:, None] + anchor_tile] * TILE + anchor_place),
        tiles=_filled((slots, len(own)), slot, tile[first_tile[:, None] + np.where(own < tiles[:, None], own, 0)]),
        owner=_filled(capacity.tiles, tile, slot[body]),
        rank=_filled((capacity.tiles, TILE), tile, np.where(real, rank, none), none),
        alone=_filled(capacity.tiles, tile, sizes.partners[body] == 0, 1).astype(bool),
        pairs=_pairs(sizes, body, tile, capacity),
    )
    filling = _filled((capacity.tiles, TILE), tile, np.where(real, rank, number[:, None]))
    return Placement(layout, slot, _filled(capacity.tiles, tile, body, len(tiles)), filling)


def _pairs(
    sizes: Sizes, body: Int[np.ndarray, " real"], tile: Int[np.ndarray, " real"], capacity: Capacity
) -> TilePairs:
    """Pairs each tile with those of the other bodies of its scene, in the bodies' order."""
    first_tile = starts(sizes.tiles)
    scene_start = first_tile[starts(sizes.bodies)[sizes.scene]]
    count = sizes.partners[body]
    partner = np.repeat(scene_start[body], count) + counting(count)
    partner += np.where(partner >= np.repeat(first_tile[body], count), np.repeat(sizes.tiles[body], count), 0)
    of_tile = starts(count)[:, None] + np.minimum(np.arange(capacity.partners), count[:, None] - 1)
    listed = np.arange(len(partner))
    return TilePairs(
        query=_filled(capacity.pairs, listed, np.repeat(tile, count)),
        partner=_filled(capacity.pairs, listed, tile[partner]),
        of_tile=_filled((capacity.tiles, capacity.partners), tile, np.maximum(of_tile, 0)),
    )
