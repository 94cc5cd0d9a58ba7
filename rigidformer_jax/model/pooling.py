"""Maxima and means over the points of each body."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rigidformer_jax.model.precision import widen
from rigidformer_jax.scene.layout import Layout


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _max(x: Float[Array, "T N length C"], length: int) -> Float[Array, "T N C"]:
    # A chain of elementwise operations fuses with its neighbours and reads `x` once. A reduction does neither as well.
    return functools.reduce(jnp.maximum, jnp.unstack(x, axis=2)) if length <= 64 else x.max(axis=2)


def _max_forward(x: Array, length: int) -> tuple[Array, Array]:
    return x.max(axis=2), jnp.argmax(x, axis=2)


def _max_backward(length: int, winner: Array, gradient: Array) -> tuple[Array]:
    # The first maximum takes the whole gradient, so repeats that fill spare places get none and `x` need not be kept.
    return (jnp.where(jnp.arange(length)[:, None] == winner[:, :, None], gradient[:, :, None], 0),)


_max.defvjp(_max_forward, _max_backward)


def body_max(x: Float[Array, "T K places C"], layout: Layout) -> Float[Array, "T O C"]:
    by_tile = _max(x, x.shape[2])
    return by_tile if layout.tiles_are_bodies else _max(layout.to_bodies(by_tile), layout.tiles.shape[1])


def body_sum(x: Float[Array, "T K places C"], layout: Layout) -> Float[Array, "T O C"]:
    return layout.sum_over_tiles(widen(x).sum(axis=2))


def subset(layout: Layout, halvings: int) -> tuple[Bool[Array, "K places"], Float[Array, "O 1"]]:
    """The first `1 / 2^halvings` of each body's farthest-point order: its leading places in each tile, and its size."""
    size = jnp.maximum(1, layout.points >> halvings)
    places = layout.rank.shape[1] >> halvings
    return layout.rank[:, :places] < layout.to_tiles(size[None])[0, :, None], size[:, None].astype(jnp.float32)
