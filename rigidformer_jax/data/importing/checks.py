"""Checks that a recording follows the model's conventions: metres, z up, its gravity and a floor at z = 0."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import maximum_filter1d

from rigidformer_jax.data.importing.readers import FLOOR_KEYS
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.scene.checks import MAX_SCENE_POINTS, check_finite, check_limit, check_properties
from rigidformer_jax.scene.environment import GRAVITY, GRAVITY_TOLERANCE

MIN_FRAMES = 3
_CONVENTIONS = f"The model expects z up, a floor at z = 0, lengths in metres and gravity (0, 0, {GRAVITY[2]:g})."
_LENGTH_TOLERANCE = 0.02  # admits quaternions written with two decimals
# A body touches the floor to within this fraction of its length. A real cube, tracked by cameras, sinks by up to 6%.
_TOUCH = 0.1
_MIN_TOUCH = 0.01  # m
# An engine may notice an impact this late, and push the body out this slowly.
_ENGINE_STEP, _RECOVERY = 0.02, 0.25  # s
_AT_REST = 0.25  # s, in which a body that nothing supports moves by 7 cm or more
_LONGEST_LIKELY = 10.0  # m
_HEIGHTS_AT_ONCE = 2**20


def check_recording(recording: Recording, meshes: Mapping[str, Mesh]) -> str | None:
    """Fails if the recording breaks those conventions, and returns a warning if it only seems to."""
    if recording.num_frames < MIN_FRAMES:
        raise InputError(
            f"it has {recording.num_frames} frames, but at least {MIN_FRAMES} are needed: two to start from, "
            "and one to predict."
        )
    if not 0 < recording.frame_rate < 2**31:
        raise InputError(f"its frame rate is {recording.frame_rate:g}, but it must be positive and below 2^31.")
    if not np.linalg.norm(np.subtract(recording.gravity, GRAVITY)) <= GRAVITY_TOLERANCE:
        raise InputError(
            f"its gravity is {_vector(np.array(recording.gravity))}. {_CONVENTIONS} Convert the recording."
        )
    for key in FLOOR_KEYS:
        if not 0 <= (value := getattr(recording.environment, key)) < np.inf:
            raise InputError(f"its {key} is {value:g}, but it must be finite and not negative.")
    check_limit(sum(len(meshes[shape].vertices) for shape in recording.shape), MAX_SCENE_POINTS, "points in one scene")
    for body in range(recording.num_bodies):
        with naming(f"body {body}"):
            _check_body(recording, body)
    fit = _FloorFit(recording, meshes)
    fit.check()
    return _gravity_warning(recording, fit.is_clear)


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


def _gravity_warning(recording: Recording, is_clear: Bool[np.ndarray, "frames bodies"]) -> str | None:
    """A warning if bodies that are clear of the floor speed up steadily, but never as they would in free fall.

    That is the mark of other axes, other units or a wrong frame rate. It is no error, since a ramp does the same.
    """
    # Over single frames, the second difference would be mostly rounding.
    lag = max(1, round(recording.frame_rate / 30))
    positions = recording.positions[::lag].astype(np.float64)
    acceleration = np.diff(positions, n=2, axis=0) * (recording.frame_rate / lag) ** 2
    magnitude = np.linalg.norm(acceleration[1:], axis=-1)
    change = np.linalg.norm(np.diff(acceleration, axis=0), axis=-1)
    steady = (magnitude > 0.1) & (change < 0.05 * magnitude)
    if (steady & (np.linalg.norm(acceleration[1:] - recording.gravity, axis=-1) < 2 * GRAVITY_TOLERANCE)).any():
        return None
    # Friction slows a body steadily too, whether it slides on the floor or on another body.
    speeds_up = np.sum(acceleration[1:] * (positions[2:-1] - positions[1:-2]), axis=-1) > 0
    # Sideways, a body that rolls or is dragged on another speeds up too, but gently.
    speeds_up &= (np.abs(acceleration[1:, :, 2]) > magnitude / 2) | (magnitude > -GRAVITY[2] / 2)
    clear = is_clear[::lag]
    odd = acceleration[1:][steady & speeds_up & clear[:-3] & clear[1:-2] & clear[2:-1] & clear[3:]]
    if not len(odd):
        return None
    return (
        f"its bodies accelerate at {_vector(np.median(odd, axis=0))} m/s^2, and none falls freely. "
        f"Check the axes, the units and frame_rate. {_CONVENTIONS}"
    )


def _vector(values: Float[np.ndarray, " 3"]) -> str:
    return f"({', '.join(f'{value:g}' for value in values.round(2) + 0.0)})"


class _FloorFit:
    """Whether bodies fit the floor. Where they do not, their meshes or conventions are other than stated."""

    def __init__(self, recording: Recording, meshes: Mapping[str, Mesh]) -> None:
        self._recording = recording
        self._points = [
            size * meshes[name].vertices for name, size in zip(recording.shape, recording.size, strict=True)
        ]
        self._lengths = np.array([np.ptp(points, axis=0).max() for points in self._points])
        self._radii = np.sqrt([np.einsum("ij,ij->i", points, points).max() for points in self._points])
        self._touch = np.maximum(_TOUCH * self._lengths, _MIN_TOUCH)
        self._heights = recording.positions[..., 2].astype(np.float64)
        self._gaps = self._gaps_for(recording.quaternions)

    @property
    def is_clear(self) -> Bool[np.ndarray, "frames bodies"]:
        """Where a body does not touch the floor."""
        return self._gaps > self._touch

    def check(self) -> None:
        rate = self._recording.frame_rate
        if (buried := self._heights + self._radii < 0).any():
            frame, body = np.argwhere(buried)[0]
            raise InputError(f"body {body}: it is wholly under the floor at frame {frame}. {_CONVENTIONS}")

        speeds = np.abs(np.diff(self._heights, axis=0, append=self._heights[-1:])) * rate
        nearby = 2 * min(math.ceil(_RECOVERY * rate), len(speeds)) + 1
        allowed = np.maximum(self._touch, _ENGINE_STEP * maximum_filter1d(speeds, nearby, axis=0))
        if (sunk := -self._gaps > allowed).any():
            frame, body = np.unravel_index(np.where(sunk, self._gaps, 0).argmin(), sunk.shape)
            raise InputError(
                f"body {body}: it is {-self._gaps[frame, body]:.3g} m into the floor at frame {frame}. "
                + self._likely_cause(int(body), allowed)
            )

        # Only at the end, since a body may be held before it is dropped.
        last = max(3, math.ceil(_AT_REST * rate) + 1)
        is_level = len(speeds) >= last and np.ptp(self._heights[-last:], axis=0).max() < _MIN_TOUCH
        if is_level and self.is_clear[-last:].all():
            final = np.array([-1])
            lowest = min(self._gap(body, self._recording.quaternions, final)[0] for body in range(len(self._points)))
            raise InputError(
                f"its bodies come to rest {lowest:.3g} m above the floor. Their floor may be elsewhere, "
                f"or their meshes times `size` too small. {_CONVENTIONS}"
            )

    def _likely_cause(self, body: int, allowed: Float[np.ndarray, "frames bodies"]) -> str:
        for shift in (1, -1):
            if (-self._gaps_for(np.roll(self._recording.quaternions, shift, axis=-1)) <= allowed).all():
                return (
                    "All bodies fit with the quaternions in another order. "
                    "By default w is read first, and with --quaternions xyzw last."
                )
        if self._lengths[body] > _LONGEST_LIKELY:
            return (
                f"It is {self._lengths[body]:.4g} m long, so its mesh is probably not in metres. "
                "`size` is the factor on the mesh, such as 0.001 for one in millimetres."
            )
        return (
            "Check that `positions` are those of the mesh's origin, and that `size` is a factor on the mesh. "
            + _CONVENTIONS
        )

    def _gaps_for(self, quaternions: Float[np.ndarray, "frames bodies 4"]) -> Float[np.ndarray, "frames bodies"]:
        """The height of each body's lowest vertex, or a lower bound where even that is clear of the floor."""
        gaps = self._heights - self._radii
        for body, points in enumerate(self._points):
            near = np.flatnonzero(gaps[:, body] <= self._touch[body])
            for frames in np.array_split(near, 1 + len(near) * len(points) // _HEIGHTS_AT_ONCE):
                gaps[frames, body] = self._gap(body, quaternions, frames)
        return gaps

    def _gap(self, body: int, quaternions: Float[np.ndarray, "frames bodies 4"], frames: np.ndarray) -> np.ndarray:
        up = rotation_matrix(quaternions[frames, body])[:, 2]
        return self._heights[frames, body] + (self._points[body] @ up.T).min(axis=0)
