"""Maxima and means over the points of each body."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.backend import unrolls_reduction
from rigidformer_jax.networks.precision import widen
from rigidformer_jax.networks.rigidformer.tiles import Tiles


def _chain(operation: Callable[[Array, Array], Array], x: Float[Array, "T N length C"]) -> Float[Array, "T N C"]:
    return functools.reduce(operation, jnp.unstack(x, axis=2))


@jax.custom_jvp
def _max(x: Float[Array, "T N length C"]) -> Float[Array, "T N C"]:
    return _chain(jnp.maximum, x) if unrolls_reduction(x.shape[2]) else x.max(axis=2)


@_max.defjvp
def _max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    largest = _max(x)
    if unrolls_reduction(x.shape[2]):
        winner = jnp.zeros(largest.shape, jnp.int8)
        for place, value in reversed(list(enumerate(jnp.unstack(x, axis=2)))):
            winner = jnp.where(value == largest, place, winner)
    else:
        winner = jnp.argmax(x, axis=2)
    return largest, _pick(tangent, winner)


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
