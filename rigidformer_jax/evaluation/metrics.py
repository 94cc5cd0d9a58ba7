"""The benchmark's errors. Each belongs to one scene at one frame; scenes then count equally."""

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.evaluation.protocol import Poses
from rigidformer_jax.geometry.quaternions import conjugate, product
from rigidformer_jax.world.segments import starts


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


def _scene_means(
    values: Float[np.ndarray, "entries bodies"], bodies: Int[np.ndarray, " scenes"]
) -> Float[np.ndarray, "entries scenes"]:
    return np.add.reduceat(values, starts(bodies), axis=1) / bodies
