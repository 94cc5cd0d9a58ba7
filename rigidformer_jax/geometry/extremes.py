"""Minima and maxima whose gradients are always finite.

JAX's own find the winner by comparing each entry with the result. When the compiler computes the entries a second time
and rounds them differently, none is equal, and the gradient is 0 / 0.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def least(x: Array, axis: int) -> Array:
    return x.min(axis=axis)


@least.defjvp
def _least_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    wins = jax.lax.broadcasted_iota(int, x.shape, axis % x.ndim) == jnp.argmin(x, axis=axis, keepdims=True)
    return least(x, axis), jnp.where(wins, tangent, 0).sum(axis=axis)


def greatest(x: Array, axis: int) -> Array:
    return -least(-x, axis)
