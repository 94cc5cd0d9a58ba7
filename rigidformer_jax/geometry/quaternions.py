"""Quaternions on the host, w first."""

import numpy as np
from jaxtyping import Float, Float64


def rotation_matrix(wxyz: Float[np.ndarray, "*batch 4"]) -> Float64[np.ndarray, "*batch 3 3"]:
    """The rotation of a quaternion of any length, in float64."""
    wxyz = wxyz.astype(np.float64)
    w, x, y, z = np.moveaxis(wxyz / np.linalg.norm(wxyz, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def conjugate(wxyz: Float[np.ndarray, "*batch 4"]) -> Float[np.ndarray, "*batch 4"]:
    return wxyz * np.array([1.0, -1.0, -1.0, -1.0])


def product(first: Float[np.ndarray, "*#batch 4"], second: Float[np.ndarray, "*#batch 4"]) -> np.ndarray:
    """The rotation `second` followed by `first`. Unlike SciPy's, it lets the NaN after a scene's end pass through."""
    (a, b, c, d), (w, x, y, z) = np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0)
    parts = (
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    )
    return np.moveaxis(np.stack(parts), 0, -1)
