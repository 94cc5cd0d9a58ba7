"""Where each body's points sit, in tiles of 64, and maxima and sums over them.

A body with t tiles keeps its point of rank r in tile `r % t`, at place `r // t`. So the first half of its
farthest-point order lies in the first half of every tile, and likewise the first quarter and eighth.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rigidformer_jax.backend import prunes_search, unrolls_reduction
from rigidformer_jax.geometry.nearest import TilePairs, TileRanges
from rigidformer_jax.networks.precision import widen
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.world.capacity import TILE
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.segments import counting, filled, starts


class Tiles(NamedTuple):
    """Index arrays. Spare places repeat a real point of their tile, and spare indices point at real entries."""

    counts: Int[Array, " O"]  # of each body's points
    anchors: Int[Array, "O 4"]  # into the K * P places
    of_body: Int[Array, "O t"]
    owner: Int[Array, " K"]
    rank: Int[Array, "K P"]  # of each place's point; past every count for a spare place
    alone: Bool[Array, " K"]  # whether the tile has no partners
    pairs: TilePairs | TileRanges

    @property
    def are_bodies(self) -> bool:
        return self.of_body.shape[-1] == 1

    def to_tiles(self, values: Float[Array, "T O ..."]) -> Float[Array, "T K ..."]:
        """Each body's value, once for each of its tiles."""
        return values if self.are_bodies else values[:, self.owner]

    def to_bodies(self, values: Float[Array, "T K ..."]) -> Float[Array, "T O t ..."]:
        """The values of each body's tiles. Spare entries repeat the first, and have no derivative."""
        if self.are_bodies:
            return values[:, :, None]
        return _gather_tiles(values, self.of_body, self.owner, self.rank[:, 0])

    def sum_over_tiles(self, values: Float[Array, "T K ..."]) -> Float[Array, "T O ..."]:
        if self.are_bodies:
            return values
        own = jnp.arange(self.of_body.shape[1]) * TILE < self.counts[:, None]
        return jnp.where(own.reshape(own.shape + (1,) * (values.ndim - 2)), self.to_bodies(values), 0).sum(axis=2)

    def at_anchors(self, values: Float[Array, "T K P C"]) -> Float[Array, "T O 4 C"]:
        if self.are_bodies:
            return values[:, :, :ANCHORS]
        return values.reshape(len(values), -1, values.shape[-1])[:, self.anchors]


@jax.custom_jvp
def _gather_tiles(values: Array, tiles: Array, owner: Array, number: Array) -> Array:
    return values[:, tiles]


@_gather_tiles.defjvp
def _gather_tiles_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    gathered = _gather_tiles(*primals)
    return gathered, _scatter_tiles(tangents[0], *primals[2:], gathered.shape)


# Each tile is gathered once, so a scatter does the same. As the tangent, it makes the gradient a gather, where a
# scatter would be slow or not reproducible. The checkpoint makes a gradient keep only the indices.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=3)
def _scatter_tiles(values: Array, owner: Array, number: Array, shape: tuple[int, ...]) -> Array:
    real = (number < shape[2]).reshape(number.shape + (1,) * (values.ndim - 2))
    places = jnp.zeros(shape, values.dtype).at[:, owner, jnp.minimum(number, shape[2] - 1)]
    return places.add(jnp.where(real, values, 0), mode="promise_in_bounds")


def lay_tiles(placement: Placement, first: Int[np.ndarray, " bodies"]) -> tuple[Tiles, Int[np.ndarray, "K P"]]:
    """The tiles, and each place's index into a list in which body b's points stand by rank from `first[b]` on."""
    _, slot, sizes, capacity = placement
    # Real tiles are numbered body after body, and `tile` says where each one is kept.
    slots, tiles, first_tile = placement.num_slots, sizes.tiles, starts(sizes.tiles)
    body, number = np.repeat(np.arange(len(tiles)), tiles), counting(tiles).astype(np.int32)
    tile = slot if capacity.tiles_per_body == 1 else np.arange(len(body))
    rank = number[:, None] + tiles[body, None].astype(np.int32) * np.arange(TILE, dtype=np.int32)
    real = rank < sizes.points[body, None]
    anchor_place, anchor_tile = np.divmod(np.arange(ANCHORS), tiles[:, None])
    own, none = np.arange(capacity.tiles_per_body), np.iinfo(np.int32).max
    arrays = {
        "counts": filled(slots, slot, sizes.points),
        "anchors": filled((slots, ANCHORS), slot, tile[first_tile[:, None] + anchor_tile] * TILE + anchor_place),
        "of_body": filled((slots, len(own)), slot, tile[first_tile[:, None] + np.where(own < tiles[:, None], own, 0)]),
        "owner": filled(capacity.tiles, tile, slot[body]),
        "rank": filled((capacity.tiles, TILE), tile, np.where(real, rank, none), none),
        "alone": filled(capacity.tiles, tile, sizes.partners[body] == 0, 1).astype(bool),
    }
    source = np.zeros((capacity.tiles, TILE), np.intp)
    source[tile] = np.where(real, rank, number[:, None]) + first[body, None]
    pairs = (_ranges if prunes_search(capacity.partners) else _pairs)(placement, body, tile)
    return Tiles(**jax.tree.map(on_host, arrays), pairs=pairs), source


def _ranges(placement: Placement, body: Int[np.ndarray, " real"], tile: Int[np.ndarray, " real"]) -> TileRanges:
    sizes, capacity = placement.sizes, placement.capacity
    body_start, scene = np.arange(capacity.tiles, dtype=np.int32), sizes.scene[body]
    body_start[tile] = tile[starts(sizes.tiles)[body]]
    return TileRanges(
        body_start=on_host(body_start),
        scene_start=on_host(filled(capacity.tiles, tile, tile[starts(sizes.scene_tiles)[scene]])),
        scene_tiles=on_host(filled(capacity.tiles, tile, sizes.scene_tiles[scene])),
        offsets=on_host(np.arange(min(capacity.tiles, capacity.partners + capacity.tiles_per_body), dtype=np.int32)),
    )


def _pairs(placement: Placement, body: Int[np.ndarray, " real"], tile: Int[np.ndarray, " real"]) -> TilePairs:
    """Pairs each tile with those of the other bodies of its scene, in the bodies' order."""
    # Training does this for every batch, so each long list is made in as few passes as can be, and in 32 bits.
    sizes, capacity = placement.sizes, placement.capacity
    first_tile, count = starts(sizes.tiles), sizes.partners[body]
    scene_start = first_tile[starts(sizes.bodies)[sizes.scene]][body]
    before = np.minimum(first_tile[body] - scene_start, count)
    # A tile's partners are two segments of tiles: those before its body's, and those after them.
    lengths = np.column_stack([before, count - before]).reshape(-1)
    firsts = np.column_stack([scene_start, scene_start + before + sizes.tiles[body]]).reshape(-1)
    partner = np.repeat((firsts - starts(lengths)).astype(np.int32), lengths)
    partner += np.arange(len(partner), dtype=np.int32)
    tile, spare = tile.astype(np.int32), (0, capacity.pairs - len(partner))
    first, last = (filled(capacity.tiles, tile, np.maximum(x, 0))[:, None] for x in (starts(count), count.cumsum() - 1))
    return TilePairs(
        query=on_host(np.pad(np.repeat(tile, count), spare)),
        partner=on_host(np.pad(tile.take(partner), spare)),
        of_tile=on_host(np.minimum(first + np.arange(capacity.partners, dtype=np.int32), last)),
    )


def _chain(operation: Callable[[Array, Array], Array], x: Float[Array, "T N length C"]) -> Float[Array, "T N C"]:
    return functools.reduce(operation, jnp.unstack(x, axis=2))


@jax.custom_jvp
def _max(x: Float[Array, "T N length C"]) -> Float[Array, "T N C"]:
    return _chain(jnp.maximum, x) if unrolls_reduction(x.shape[2]) else x.max(axis=2)


@_max.defjvp
def _max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    if not unrolls_reduction(x.shape[2]):
        return _max(x), _pick(tangent, jnp.argmax(x, axis=2))
    largest, winner = _tournament([(value, np.int8(place)) for place, value in enumerate(jnp.unstack(x, axis=2))])
    return largest, _pick(tangent, winner)


def _tournament(entries: list[tuple[Array, ArrayLike]]) -> tuple[Array, ArrayLike]:
    """The largest value and its first place. Unlike a search for the maximum's place, this fuses into one pass."""
    if not (half := len(entries) // 2):
        return entries[0]
    (first, first_place), (second, second_place) = _tournament(entries[:half]), _tournament(entries[half:])
    return jnp.maximum(first, second), jnp.where(second > first, second_place, first_place)


# The checkpoint makes a gradient keep `winner`, and not a mask as large as `x`.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _pick(x: Float[Array, "T N length C"], winner: Int[Array, "T N C"]) -> Float[Array, "T N C"]:
    # The first maximum takes the whole gradient, so repeats that fill spare places get none.
    wins = jnp.arange(x.shape[2])[:, None] == winner[:, :, None]
    return jax.lax.reduce_sum(jnp.where(wins, x, 0), (2,))


@jax.custom_jvp
def _sum(x: Float[Array, "T N length C"]) -> Float[Array, "T N C"]:
    return _chain(jnp.add, x) if unrolls_reduction(x.shape[2]) else x.sum(axis=2)


_sum.defjvps(lambda tangent, *_: tangent.sum(axis=2))


def _max_over_tiles(x: Float[Array, "T K C"], tiles: Tiles) -> Float[Array, "T O C"]:
    return x if tiles.are_bodies else _max(tiles.to_bodies(x))


def body_max(x: Float[Array, "T K places C"], tiles: Tiles) -> Float[Array, "T O C"]:
    # The barriers here keep each pass over the points a kernel of its own.
    return _max_over_tiles(jax.lax.optimization_barrier(_max(x)), tiles)


def body_max_and_sum(x: Float[Array, "T K places C"], tiles: Tiles) -> tuple[Array, Array]:
    largest, total = jax.lax.optimization_barrier((_max(x), _sum(widen(x))))
    return _max_over_tiles(largest, tiles), tiles.sum_over_tiles(total)


def body_sum(x: Float[Array, "T K places C"], tiles: Tiles) -> Float[Array, "T O C"]:
    return tiles.sum_over_tiles(x.sum(axis=2))


def subset(tiles: Tiles, halvings: int) -> tuple[Bool[Array, "K places"], Float[Array, "O 1"]]:
    """The first `1 / 2^halvings` of each body's farthest-point order: its leading places in each tile, and its size."""
    size = jnp.maximum(1, tiles.counts >> halvings)
    places = tiles.rank.shape[1] >> halvings
    return tiles.rank[:, :places] < tiles.to_tiles(size[None])[0, :, None], size[:, None].astype(jnp.float32)
