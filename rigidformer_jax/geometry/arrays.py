"""Operations on small arrays, in the forms that stay accurate and differentiable on every device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

import rigidformer_jax.jax_fixes  # noqa: F401  Every module that computes imports this one.

UP = np.array([0.0, 0.0, 1.0], np.float32)


def matmul_f32(left: Float[Array, "... i j"], right: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    """Written elementwise, so that a GPU cannot lower it to TF32."""
    terms = [left[..., :, j, None] * right[..., None, j, :] for j in range(left.shape[-1])]
    return sum(terms[1:], terms[0])


def rotated(vector: Float[Array, "... 3"], rotation: Float[Array, "... 3 3"]) -> Float[Array, "... 3"]:
    return matmul_f32(vector[..., None, :], rotation.mT)[..., 0, :]


def dot(first: Float[ArrayLike, "... n"], second: Float[ArrayLike, "... n"]) -> Float[Array, "..."]:
    return jnp.multiply(first, second).sum(axis=-1)


def length(vector: Float[Array, "... 3"]) -> Float[Array, "..."]:
    """Its gradient is finite at zero too."""
    return jnp.sqrt(dot(vector, vector) + 1e-24)


def unit(vector: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    return vector / length(vector)[..., None]


def tangents(normal: Float[Array, "... 3"]) -> Float[Array, "... 2 3"]:
    """Two unit vectors that make a right-handed frame with a unit normal."""
    first = unit(jnp.cross(normal, jnp.where(abs(normal[..., 2:]) < 0.7, UP, UP[::-1])))
    return jnp.stack([first, jnp.cross(normal, first)], axis=-2)


class AffineMap(NamedTuple):
    """`x -> matrix @ x + offset`"""

    matrix: Float[Array, "... 3 3"]
    offset: Float[Array, "... 3"]

    def __call__(self, points: Float[Array, "... points 3"]) -> Float[Array, "... points 3"]:
        return matmul_f32(points, self.matrix.mT) + self.offset[..., None, :]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def amin(x: Array, axis: int) -> Array:
    """A minimum whose gradient is always finite.

    JAX's own finds the winner by comparing each entry with the result. When the compiler computes the entries a second
    time and rounds them differently, none is equal, and the gradient is 0 / 0.
    """
    return x.min(axis=axis)


@amin.defjvp
def _amin_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    wins = jax.lax.broadcasted_iota(int, x.shape, axis % x.ndim) == jnp.argmin(x, axis=axis, keepdims=True)
    return amin(x, axis), jnp.where(wins, tangent, 0).sum(axis=axis)


def amax(x: Array, axis: int) -> Array:
    return -amin(-x, axis)
