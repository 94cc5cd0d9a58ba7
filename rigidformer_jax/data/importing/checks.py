"""Whether a recording can be one of the model's world: metres, z up, gravity of 10 m/s^2 and a floor at z = 0."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float

from rigidformer_jax.data.importing.floor_fit import WORLD, FloorFit
from rigidformer_jax.data.importing.npz import FLOOR_KEYS
from rigidformer_jax.engines.recording import GRAVITY, Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.scene.checks import MAX_SCENE_POINTS, check_finite, check_limit, check_properties

MIN_FRAMES = 3
_GRAVITY_TOLERANCE = 0.5  # m/s^2; admits the Earth's 9.81
_LENGTH_TOLERANCE = 0.02  # admits quaternions written with two decimals


def check_recording(recording: Recording, meshes: Mapping[str, Mesh]) -> str | None:
    """Fails if the recording is not of that world, and returns a warning if it only seems not to be."""
    if recording.num_frames < MIN_FRAMES:
        raise InputError(
            f"it has {recording.num_frames} frames, but at least {MIN_FRAMES} are needed: two to start from, "
            "and one to predict."
        )
    if not 0 < recording.frame_rate < 2**31:
        raise InputError(f"its frame rate is {recording.frame_rate:g}, but it must be positive and below 2^31.")
    if not np.linalg.norm(np.subtract(recording.gravity, GRAVITY)) <= _GRAVITY_TOLERANCE:
        raise InputError(f"its gravity is {_vector(np.array(recording.gravity))}. {WORLD} Convert the recording.")
    for key in FLOOR_KEYS:
        if not 0 <= (value := getattr(recording.environment, key)) < np.inf:
            raise InputError(f"its {key} is {value:g}, but it must be finite and not negative.")
    check_limit(sum(len(meshes[shape].vertices) for shape in recording.shape), MAX_SCENE_POINTS, "points in one scene")
    for body in range(recording.num_bodies):
        with naming(f"body {body}"):
            _check_body(recording, body)
    fit = FloorFit(recording, meshes)
    fit.check()
    return _doubt_about_gravity(recording, fit.is_clear)


def _check_body(recording: Recording, body: int) -> None:
    check_properties(recording.mass[body], recording.friction[body], recording.restitution[body])
    size, positions, quaternions = recording.size[body], recording.positions[:, body], recording.quaternions[:, body]
    if not 0 < size < np.inf:
        raise InputError(f"its size is {size:g}, but it must be positive and finite.")
    check_finite(positions, "positions", "frame")
    check_finite(quaternions, "quaternions", "frame")

    lengths = np.linalg.norm(quaternions.astype(np.float64), axis=1)
    if (wrong := np.abs(lengths - 1) > _LENGTH_TOLERANCE).any():
        raise InputError(
            f"its quaternion at frame {wrong.argmax()} has length {lengths[wrong.argmax()]:.3g}, but it must be 1."
        )


def _doubt_about_gravity(recording: Recording, is_clear: Bool[np.ndarray, "frames bodies"]) -> str | None:
    """A warning if bodies that are clear of the floor speed up steadily, but never as they would in free fall.

    That is the mark of other axes, other units or a wrong frame rate. It is no error, since a ramp does the same.
    """
    # Over single frames, the second difference would be mostly rounding.
    lag = max(1, round(recording.frame_rate / 30))
    positions = recording.positions[::lag].astype(np.float64)
    acceleration = np.diff(positions, n=2, axis=0) * (recording.frame_rate / lag) ** 2
    strength = np.linalg.norm(acceleration[1:], axis=-1)
    change = np.linalg.norm(np.diff(acceleration, axis=0), axis=-1)
    steady = (strength > 0.1) & (change < 0.05 * strength)
    if (steady & (np.linalg.norm(acceleration[1:] - recording.gravity, axis=-1) < 2 * _GRAVITY_TOLERANCE)).any():
        return None
    # Friction slows a body steadily too, whether it slides on the floor or on another body.
    speeds_up = np.sum(acceleration[1:] * (positions[2:-1] - positions[1:-2]), axis=-1) > 0
    # Sideways, a body that rolls or is dragged on another speeds up too, but gently.
    speeds_up &= (np.abs(acceleration[1:, :, 2]) > strength / 2) | (strength > -GRAVITY[2] / 2)
    clear = is_clear[::lag]
    odd = acceleration[1:][steady & speeds_up & clear[:-3] & clear[1:-2] & clear[2:-1] & clear[3:]]
    if not len(odd):
        return None
    return (
        f"its bodies accelerate at {_vector(np.median(odd, axis=0))} m/s^2, and none falls freely. "
        f"Check the axes, the units and frame_rate. {WORLD}"
    )


def _vector(values: Float[np.ndarray, " 3"]) -> str:
    return f"({', '.join(f'{value:g}' for value in values.round(2) + 0.0)})"
