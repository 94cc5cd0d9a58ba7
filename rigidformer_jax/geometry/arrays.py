"""The type of the arrays in a packed batch."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

# A NumPy array where the batch is built, and a JAX array once it is on a device.
Data: TypeAlias = Any


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def amin(x: Array, axis: int) -> Array:
    return x.min(axis=axis)


@amin.defjvp
def _amin_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    wins = jax.lax.broadcasted_iota(int, x.shape, axis % x.ndim) == jnp.argmin(x, axis=axis, keepdims=True)
    return amin(x, axis), jnp.where(wins, tangent, 0).sum(axis=axis)


def amax(x: Array, axis: int) -> Array:
    return -amin(-x, axis)
