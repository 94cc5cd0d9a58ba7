"""Exact nearest points between tiles of points, without a matrix of all point pairs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rigidformer_jax.backend import search_blocking


class TilePairs(NamedTuple):
    """Which tiles each tile searches. Spare entries repeat real ones."""

    query: Int[Array, " pairs"]
    partner: Int[Array, " pairs"]
    of_tile: Int[Array, "tiles partners"]


def _squared_distance(a: Float[Array, "3 ..."], b: Float[Array, "3 ..."]) -> Int[Array, "..."]:
    """As the integer with the same bits, which sorts the same way and has a cheaper minimum."""
    # Subtracting first stays accurate far from the origin, where |a|^2 + |b|^2 - 2 a.b does not.
    squared = (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2
    return squared.view(f"int{8 * squared.itemsize}")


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


def to_nearest(points: Float[Array, "tiles places 3"], pairs: TilePairs) -> Float[Array, "tiles places 3"]:
    """The vector from each point to the nearest point of its tile's partners. The first of equals wins."""
    coordinates = jax.lax.stop_gradient(jnp.moveaxis(points, -1, 0))
    # A minimum is much cheaper than its index, so the index is sought only in the tile that wins.
    best = jnp.argmin(_distance_to_partners(coordinates, pairs)[pairs.of_tile], axis=1)
    tile = pairs.partner[jnp.take_along_axis(pairs.of_tile, best, axis=1, mode="promise_in_bounds")]
    place = jnp.argmin(_squared_distance(coordinates[..., None], coordinates[:, tile]), axis=-1)
    return points[tile, place] - points
