"""Quaternions, w first. Each function takes NumPy or JAX arrays and returns the same kind, so NumPy needs no JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from jaxtyping import Float, Int

if TYPE_CHECKING:
    import jax

AnyArray = TypeVar("AnyArray", np.ndarray, "jax.Array")
Function = TypeVar("Function", bound=Callable[..., Any])

IDENTITY = np.array([1.0, 0.0, 0.0, 0.0])
# Under a square root, this keeps the gradient finite at zero and is too small to change a float32 result.
_TINY = 1e-12
# `q[_INDICES] * _SIGNS` is the matrix that multiplies by q from the right. Its lower right is minus a cross product's.
_INDICES = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]], np.int32)
_SIGNS = np.array([[1, -1, -1, -1], [1, 1, 1, -1], [1, -1, 1, 1], [1, 1, -1, 1]], np.float32)
_OTHER_AXES = np.array([[1, 2], [0, 2], [0, 1]], np.int32)


def _traced_once(function: Function) -> Function:
    """`jax.jit` for JAX's arrays, so that a program traces and lowers `function` once for each shape."""

    @functools.cache
    def jitted() -> Callable[..., Any]:
        import jax

        return jax.jit(function)

    @functools.wraps(function)
    def either(*arrays: Any) -> Any:
        return (function if all(isinstance(array, np.ndarray) for array in arrays) else jitted())(*arrays)

    return cast(Function, either)


def _precise(array: AnyArray) -> AnyArray:
    """The host computes in float64, and a device in what it is given."""
    return array.astype(np.float64) if isinstance(array, np.ndarray) else array


def _sum(terms: Float[AnyArray, "... n"]) -> Float[AnyArray, "..."]:
    # Written out, this fuses with what is around it on a GPU, where a reduction would be a kernel of its own.
    return sum((terms[..., index] for index in range(1, terms.shape[-1])), terms[..., 0])


def _take(values: Float[AnyArray, "... n"], indices: Int[np.ndarray, "i j"]) -> Float[AnyArray, "... i j"]:
    """`values[..., indices]`, whose gradient would be a scatter. To make that reproducible, a GPU sorts its entries."""
    if isinstance(values, np.ndarray):
        return values[..., indices]
    taken = values[..., 0, None, None]
    for index in range(1, indices.max() + 1):
        taken = values.__array_namespace__().where(indices == index, values[..., index, None, None], taken)
    return taken


def normalised(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 4"]:
    return wxyz / wxyz.__array_namespace__().sqrt(_sum(wxyz**2)[..., None])


@_traced_once
def rotation_matrix(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 3 3"]:
    """The rotation of a quaternion of any length."""
    unit = normalised(_precise(wxyz))
    w, v = unit[..., :1, None], unit[..., 1:]
    diagonal = 1 - 2 * _sum(_take(v, _OTHER_AXES) ** 2)[..., None]
    others = 2 * (v[..., None] * v[..., None, :] + w * _take(unit, _INDICES[1:, 1:]) * -_SIGNS[1:, 1:])
    return unit.__array_namespace__().where(np.eye(3, dtype=bool), diagonal, others)


def rotate(vector: Float[AnyArray, "... 3"], wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 3"]:
    return _sum(rotation_matrix(wxyz) * vector[..., None, :])


def conjugate(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 4"]:
    return _precise(wxyz) * np.array([1, -1, -1, -1], np.float32)


@_traced_once
def product(first: Float[AnyArray, "... 4"], second: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 4"]:
    """The rotation `second` followed by `first`. Unlike SciPy's, it lets the NaN after a scene's end pass through."""
    return _sum(first[..., None, :] * _take(second, _INDICES) * _SIGNS)


@_traced_once
def from_rotation_vector(vector: Float[AnyArray, "... 3"]) -> Float[AnyArray, "... 4"]:
    """The rotation about `vector` by its length in radians."""
    xp = vector.__array_namespace__()
    angle = xp.sqrt(_sum(vector**2)[..., None] + _TINY)
    return xp.concatenate([xp.cos(angle / 2), vector * (xp.sin(angle / 2) / angle)], axis=-1)


def to_rotation_vector(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 3"]:
    """The inverse of `from_rotation_vector`, with an angle of at most pi."""
    xp, cosine, axis = wxyz.__array_namespace__(), wxyz[..., :1], wxyz[..., 1:]
    sine = xp.sqrt(_sum(axis**2)[..., None] + _TINY)
    return axis * (2 * xp.arctan2(sine, abs(cosine)) / xp.where(cosine < 0, -sine, sine))
