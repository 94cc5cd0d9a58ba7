"""Quaternions, w first. Each function takes NumPy or JAX arrays and returns the same kind, so none imports JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import jax

AnyArray = TypeVar("AnyArray", np.ndarray, "jax.Array")

IDENTITY = np.array([1.0, 0.0, 0.0, 0.0])
# Under a square root, this keeps the gradient finite at zero and is too small to change a float32 result.
_TINY = 1e-12


def _precise(array: AnyArray) -> AnyArray:
    """The host computes in float64, and a device in what it is given."""
    return array.astype(np.float64) if isinstance(array, np.ndarray) else array


def _components(vectors: Float[AnyArray, "... n"]) -> list[Float[AnyArray, "..."]]:
    return [vectors[..., index] for index in range(vectors.shape[-1])]


def _squared_length(vectors: Float[AnyArray, "... n"]) -> Float[AnyArray, "... 1"]:
    # A sum of terms fuses with what is around it on a GPU, where a reduction would be a kernel of its own.
    first, *rest = _components(vectors * vectors)
    return sum(rest, first)[..., None]


def normalised(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 4"]:
    return wxyz / wxyz.__array_namespace__().sqrt(_squared_length(wxyz))


def rotation_matrix(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 3 3"]:
    """The rotation of a quaternion of any length."""
    w, x, y, z = _components(normalised(_precise(wxyz)))
    first = 1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)
    second = 2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)
    third = 2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)
    return w.__array_namespace__().stack(first + second + third, axis=-1).reshape(*w.shape, 3, 3)


def rotate(vector: Float[AnyArray, "... 3"], wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 3"]:
    first, *rest = _components(rotation_matrix(wxyz) * vector[..., None, :])
    return sum(rest, first)


def conjugate(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 4"]:
    return _precise(wxyz) * np.array([1, -1, -1, -1], np.float32)


def product(first: Float[AnyArray, "... 4"], second: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 4"]:
    """The rotation `second` followed by `first`. Unlike SciPy's, it lets the NaN after a scene's end pass through."""
    (a, b, c, d), (w, x, y, z) = _components(first), _components(second)
    parts = (
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    )
    return parts[0].__array_namespace__().stack(parts, axis=-1)


def from_rotation_vector(vector: Float[AnyArray, "... 3"]) -> Float[AnyArray, "... 4"]:
    """The rotation about `vector` by its length in radians."""
    xp = vector.__array_namespace__()
    angle = xp.sqrt(_squared_length(vector) + _TINY)
    return xp.concatenate([xp.cos(angle / 2), vector * (xp.sin(angle / 2) / angle)], axis=-1)


def to_rotation_vector(wxyz: Float[AnyArray, "... 4"]) -> Float[AnyArray, "... 3"]:
    """The inverse of `from_rotation_vector`, with an angle of at most pi."""
    xp, cosine, axis = wxyz.__array_namespace__(), wxyz[..., :1], wxyz[..., 1:]
    sine = xp.sqrt(_squared_length(axis) + _TINY)
    return axis * (2 * xp.arctan2(sine, abs(cosine)) / xp.where(cosine < 0, -sine, sine))
