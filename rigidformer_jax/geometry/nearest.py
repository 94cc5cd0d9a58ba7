"""Exact nearest points between tiles of points, without a matrix of all point pairs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Bounds the memory of a backend that writes out the distances before it takes their minimum.
_PAIRS_AT_ONCE = {"gpu": 2**19}
_PAIRS_AT_ONCE_ELSEWHERE = 2**8


class TilePairs(NamedTuple):
    """Which tiles each tile searches. Spare entries repeat real ones."""

    query: Int[Array, " pairs"]
    partner: Int[Array, " pairs"]
    of_tile: Int[Array, "tiles partners"]


def _squared_distances(
    queries: Float[Array, "3 ... places"], candidates: Float[Array, "3 ... candidates places"]
) -> Float[Array, "... candidates places"]:
    # Subtracting first stays accurate far from the origin, where |p|^2 + |q|^2 - 2 p.q does not.
    x, y, z = ((candidates[axis] - queries[axis][..., None, :]) ** 2 for axis in range(3))
    return x + y + z


def _distance_to_partners(
    coordinates: Float[Array, "3 tiles places"], pairs: TilePairs
) -> Float[Array, "pairs places"]:
    """The squared distance from each point of a pair's query to the nearest point of its partner."""

    def search(pair: tuple[Array, Array]) -> Array:
        query, partner = pair
        return _squared_distances(coordinates[:, query], coordinates[:, partner, :, None]).min(axis=-2)

    at_once = _PAIRS_AT_ONCE.get(jax.default_backend(), _PAIRS_AT_ONCE_ELSEWHERE)
    if len(pairs.query) <= at_once:
        return search((pairs.query, pairs.partner))
    return jax.lax.map(search, (pairs.query, pairs.partner), batch_size=at_once)


def to_nearest(points: Float[Array, "tiles places 3"], pairs: TilePairs) -> Float[Array, "tiles places 3"]:
    """The vector from each point to the nearest point of its tile's partners. The first of equals wins."""
    coordinates = jax.lax.stop_gradient(jnp.moveaxis(points, -1, 0))
    # A minimum is much cheaper than its index, so the index is sought only in the tile that wins.
    best = jnp.argmin(_distance_to_partners(coordinates, pairs)[pairs.of_tile], axis=1)
    tile = pairs.partner[jnp.take_along_axis(pairs.of_tile, best, axis=1, mode="promise_in_bounds")]
    place = jnp.argmin(_squared_distances(coordinates, coordinates[:, tile].mT), axis=-2)
    return points[tile, place] - points
