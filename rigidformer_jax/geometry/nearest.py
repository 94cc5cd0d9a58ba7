"""Exact nearest points between tiles of points, without a matrix of all point pairs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.backend import search_blocking

_ROUNDING = 8  # units in the last place by which two ways to compute a squared distance may differ
_BUNDLE = 8  # partners of one tile that a pruned search takes together
_BUNDLES_PER_TILE = 4  # in a chunk. Most scenes then need one or two chunks.

Found = tuple[Int[Array, "... places"], Int[Array, "... places"]]  # a squared distance, and the point that has it


class TilePairs(NamedTuple):
    """Which tiles each tile searches. Spare entries repeat real ones."""

    query: Int[Array, " pairs"]
    partner: Int[Array, " pairs"]
    of_tile: Int[Array, "tiles partners"]


class TileRanges(NamedTuple):
    """The same for scenes with too many pairs to list. Each body's tiles are consecutive, and so are each scene's."""

    body_start: Int[Array, " tiles"]  # the first tile of this one's body; for a spare tile, itself
    scene_start: Int[Array, " tiles"]
    scene_tiles: Int[Array, " tiles"]
    offsets: Int[Array, " most"]  # 0, 1, 2, ... for as many tiles as a scene may have


def _bits(x: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """For a positive number, the integer with the same bits sorts the same way, and has a cheaper minimum."""
    return x.view(f"int{8 * x.itemsize}")


@jax.jit
def _squared_distance(a: Float[Array, "3 ..."], b: Float[Array, "3 ..."]) -> Int[Array, "..."]:
    # Subtracting first stays accurate far from the origin, where |a|^2 + |b|^2 - 2 a.b does not.
    return _bits((a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2)


def _distance_to_partners(coordinates: Float[Array, "3 tiles places"], pairs: TilePairs) -> Int[Array, "pairs places"]:
    """The squared distance from each point of a pair's query to the nearest point of its partner."""
    query_parts, partner_parts, at_once = search_blocking()

    def search(pair: tuple[Array, Array]) -> Array:
        queries, partners = coordinates[:, pair[0], None, :], coordinates[:, pair[1], :, None]
        # One thread takes a block of point pairs, and so loads each coordinate once for many distances.
        minima = [
            functools.reduce(jnp.minimum, [_squared_distance(a, b) for b in jnp.split(partners, partner_parts, -2)])
            for a in jnp.split(queries, query_parts, -1)
        ]
        most = [jnp.array(jnp.iinfo(part.dtype).max, part.dtype) for part in minima]
        lowest = jax.lax.reduce(minima, most, lambda a, b: list(map(jnp.minimum, a, b)), [minima[0].ndim - 2])
        return jnp.concatenate(lowest, axis=-1)

    count = len(pairs.query)
    if count <= at_once:
        return search((pairs.query, pairs.partner))
    # Equal chunks, with no remainder for the compiler to treat as a program of its own.
    chunks = -(-count // at_once)
    query, partner = (jnp.pad(x, (0, -count % chunks)).reshape(chunks, -1) for x in (pairs.query, pairs.partner))
    return jax.lax.map(search, (query, partner)).reshape(-1, coordinates.shape[-1])[:count]


def _nearest_in_pairs(coordinates: Float[Array, "3 tiles places"], pairs: TilePairs) -> Int[Array, "tiles places"]:
    # A minimum is much cheaper than its index, so the index is sought only in the tile that wins.
    best = jnp.argmin(_distance_to_partners(coordinates, pairs)[pairs.of_tile], axis=1)
    tile = pairs.partner[jnp.take_along_axis(pairs.of_tile, best, axis=1, mode="promise_in_bounds")]
    place = jnp.argmin(_squared_distance(coordinates[..., None], coordinates[:, tile]), axis=-1)
    return tile * coordinates.shape[-1] + place.astype(tile.dtype)


def _morton_order(coordinates: Float[Array, "3 tiles places"], ranges: TileRanges) -> Int[Array, "tiles places"]:
    """Assigns each body's points to its tiles anew, so that those of a tile lie close together."""
    bits = min(8, (31 - coordinates.shape[1].bit_length()) // 3)
    # Every tile spans most of its body, so the first one gives the grid.
    low, high = (extreme(coordinates, axis=-1)[:, ranges.body_start, None] for extreme in (jnp.min, jnp.max))
    cell = (coordinates - low) / ((high - low).max(axis=0) + 1e-30) * 2**bits
    cell = jnp.clip(cell.astype(jnp.int32), 0, 2**bits - 1)
    spread = sum(((cell >> bit) & 1) << 3 * bit for bit in range(bits))
    keys = (ranges.body_start[:, None] << 3 * bits) + jnp.sum(spread * jnp.array([1, 2, 4])[:, None, None], axis=0)
    return jnp.argsort(keys.reshape(-1), dtype=jnp.int32).reshape(keys.shape)


def _nearer(first: Found, second: Found) -> Found:
    wins = (first[0] < second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))
    return jnp.where(wins, first[0], second[0]), jnp.where(wins, first[1], second[1])


def _nearest_along(candidates: Found, axis: int) -> Found:
    worst = tuple(jnp.array(jnp.iinfo(x.dtype).max, x.dtype) for x in candidates)
    # Distances are later compared for equality, so the compiler must not compute them twice.
    return jax.lax.optimization_barrier(jax.lax.reduce(candidates, worst, _nearer, [axis]))


def _search(coordinates: Array, order: Array, query: Int[Array, " n"], partners: Int[Array, "n partners"]) -> Found:
    """For each point of a query, the nearest one of its partners. `order` says which point each place holds."""
    # A GPU gives a short reduction to one thread, which is faster than sharing a long one.
    theirs, points = (x.reshape(*x.shape[:-2], -1, 16, 1) for x in (coordinates[:, partners], order[partners]))
    distance = _squared_distance(coordinates[:, query, None, None, :], theirs)
    return _nearest_along(_nearest_along((distance, jnp.broadcast_to(points, distance.shape)), 2), 1)


def _candidates(coordinates: Array, order: Array, ranges: TileRanges) -> Bool[Array, "tiles most"]:
    """Searches the partner whose centre is nearest. Then only those whose bounding boxes are as near can matter."""
    tiles = jnp.arange(len(order))
    partners = jnp.minimum(ranges.scene_start[:, None] + ranges.offsets, len(order) - 1)
    is_other = ranges.body_start[partners] != ranges.body_start[:, None]
    allowed = is_other & (ranges.offsets < ranges.scene_tiles[:, None])
    low, high = coordinates.min(axis=-1), coordinates.max(axis=-1)
    apart = _squared_distance((low + high)[..., None], (low + high)[:, partners])
    closest = jnp.argmin(jnp.where(allowed, apart, jnp.iinfo(apart.dtype).max), axis=1)
    bound, _ = _search(coordinates, order, tiles, partners[tiles, closest, None])
    gap = jnp.maximum(0, jnp.maximum(low[:, partners] - high[..., None], low[..., None] - high[:, partners]))
    least = _squared_distance(gap, jnp.zeros(3, gap.dtype)) - _ROUNDING
    return allowed & (least <= bound.max(axis=1, keepdims=True))


@jax.jit
def _nearest_in_ranges(coordinates: Float[Array, "3 tiles places"], ranges: TileRanges) -> Int[Array, "tiles places"]:
    """Lists each tile's candidates in bundles, and searches as many chunks of that list as there are."""
    order = _morton_order(coordinates, ranges)
    coordinates = coordinates.reshape(3, -1)[:, order]
    near = _candidates(coordinates, order, ranges)
    counted, counts = jnp.cumsum(near.reshape(-1)), near.sum(axis=1)
    last, bundles = jnp.cumsum(counts), jnp.cumsum(-(-counts // _BUNDLE))
    at_once = min(search_blocking()[2] // _BUNDLE, _BUNDLES_PER_TILE * len(order))

    def search_chunk(chunk: Array, found: Found) -> Found:
        bundle = chunk * at_once + jnp.arange(at_once)
        # Past the list's end, the query is past the last tile, and its result is dropped.
        query = jnp.searchsorted(bundles, bundle, side="right", method="scan_unrolled")
        # Bundles count back from a tile's last candidate. Its first one fills up the last bundle.
        back = (bundles[query] - 1 - bundle)[:, None] * _BUNDLE + jnp.arange(_BUNDLE)
        numbers = last[query, None] - jnp.minimum(back, counts[query, None] - 1)
        offset = jnp.searchsorted(counted, numbers, method="scan_unrolled") % near.shape[1]
        distance, point = _search(coordinates, order, query, ranges.scene_start[query, None] + offset)
        least = found[0].at[query].min(distance, mode="drop")
        kept = jnp.where(least == found[0], found[1], order.size)
        return least, kept.at[query].min(jnp.where(distance == least[query], point, order.size), mode="drop")

    nothing = _bits(jnp.full(order.shape, jnp.inf, coordinates.dtype)), jnp.zeros_like(order)
    _, nearest = jax.lax.fori_loop(0, -(-bundles[-1] // at_once), search_chunk, nothing)
    return jnp.zeros(order.size, jnp.int32).at[order].set(nearest, unique_indices=True).reshape(order.shape)


def to_nearest(points: Float[Array, "tiles places 3"], pairs: TilePairs | TileRanges) -> Float[Array, "tiles places 3"]:
    """The vector from each point to the nearest point of its tile's partners. The first of equals wins."""
    coordinates = jax.lax.stop_gradient(jnp.moveaxis(points, -1, 0))
    if isinstance(pairs, TileRanges):
        return points.reshape(-1, 3)[_nearest_in_ranges(coordinates, pairs)] - points
    return points.reshape(-1, 3)[_nearest_in_pairs(coordinates, pairs)] - points
