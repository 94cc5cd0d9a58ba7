"""The benchmark's errors. Each belongs to one scene at one frame; scenes then count equally."""

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.evaluation.protocol import Poses

_CONJUGATE = np.array([1.0, -1.0, -1.0, -1.0])


def scene_errors(
    predicted: Poses, truth: Poses, bodies: Int[np.ndarray, " scenes"]
) -> dict[str, Float[np.ndarray, "entries scenes"]]:
    angles = angle_between(predicted.quaternions, truth.quaternions)
    return {
        "position_rmse": position_rmse(predicted.positions, truth.positions, bodies),
        "rotation_rmse_deg": np.sqrt(_scene_means(angles**2, bodies)),
        "rotation_mae_deg": _scene_means(angles, bodies),
    }


def position_rmse(
    predicted: Float[np.ndarray, "entries bodies 3"],
    truth: Float[np.ndarray, "entries bodies 3"],
    bodies: Int[np.ndarray, " scenes"],
) -> Float[np.ndarray, "entries scenes"]:
    offsets = np.subtract(predicted, truth, dtype=np.float64)
    return np.sqrt(_scene_means(np.einsum("...i,...i", offsets, offsets), bodies))


def angle_between(first: Float[np.ndarray, "*batch 4"], second: Float[np.ndarray, "*batch 4"]) -> np.ndarray:
    """The geodesic angle in degrees, from 0 to 180. The quaternions need not have unit length."""
    turn = product(conjugate(first), second)
    # The author's arcsine is the same angle, but loses digits near 180 degrees.
    sine = np.sqrt(np.einsum("...i,...i", turn[..., 1:], turn[..., 1:]))
    return np.degrees(2 * np.arctan2(sine, np.abs(turn[..., 0])))


def conjugate(wxyz: Float[np.ndarray, "*batch 4"]) -> Float[np.ndarray, "*batch 4"]:
    return wxyz * _CONJUGATE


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


def _scene_means(
    values: Float[np.ndarray, "entries bodies"], bodies: Int[np.ndarray, " scenes"]
) -> Float[np.ndarray, "entries scenes"]:
    return np.add.reduceat(values, np.cumsum(bodies) - bodies, axis=1) / bodies
