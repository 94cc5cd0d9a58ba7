"""Checks that a recording makes sense in metres with z up, and fits the gravity and the floor that it states."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import maximum_filter1d

from rigidformer_jax.data.importing.readers import FLOOR_KEYS, MIN_FRAMES, QUATERNION_TOLERANCE
from rigidformer_jax.data.importing.velocities import check_velocities
from rigidformer_jax.engines.recording import LOADS, VELOCITIES, Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.scene.checks import (
    MAX_SCENE_POINTS,
    check_finite,
    check_limit,
    check_mass_distribution,
    check_properties,
)

# A body touches the floor to within this fraction of its length. A real cube, tracked by cameras, sinks by up to 6%.
_TOUCH = 0.1
# A tracker's error does not shrink with the body, so a small one gets this many metres, up to this fraction.
_MIN_TOUCH, _MAX_TOUCH = 0.01, 0.3
# An engine may notice an impact this late, and push the body out this slowly.
_ENGINE_STEP, _RECOVERY = 0.02, 0.25  # s
_AT_REST = 0.3125  # m: bodies are at rest if they stay level for as long as this fall takes, which is 0.25 s on Earth
_LONGEST_LIKELY = 5.0  # m
_HEIGHTS_AT_ONCE = 2**20


class ConventionError(InputError):
    """Poses that would fit with other axes, other units or another floor."""


def check_recording(recording: Recording, meshes: Mapping[str, Mesh]) -> str | None:
    """Fails if the recording does not, and returns a warning if it only seems not to."""
    if recording.num_frames < MIN_FRAMES:
        raise InputError(
            f"it has {recording.num_frames} frames, but at least {MIN_FRAMES} are needed: two to start from, "
            "and one to predict."
        )
    if not 0 < recording.frame_rate < 2**31:
        raise InputError(f"its frame rate is {recording.frame_rate:g}, but it must be positive and below 2^31.")
    check_finite(np.array(recording.gravity), "gravity")
    check_finite(np.array(recording.floor.height), "floor_height")
    for key in FLOOR_KEYS:
        if not 0 <= (value := getattr(recording.environment, key)) < np.inf:
            raise InputError(f"its {key} is {value:g}, but it must be finite and not negative.")
    check_limit(sum(len(meshes[shape].vertices) for shape in recording.shape), MAX_SCENE_POINTS, "points in one scene")
    for body in range(recording.num_bodies):
        with naming(f"body {body}"):
            _check_body(recording, body, meshes[recording.shape[body]])
    fit = _FloorFit(recording, meshes)
    fit.check()
    check_velocities(recording, meshes)
    return _gravity_warning(recording, fit.is_clear)


def _conventions(recording: Recording) -> str:
    return (
        f"Lengths are read in metres with z up, `floor_height` as {recording.floor.height:g} "
        f"and `gravity` as {_vector(np.array(recording.gravity))}."
    )


def _check_body(recording: Recording, body: int, mesh: Mesh) -> None:
    check_properties(recording.mass[body], recording.friction[body], recording.restitution[body])
    size, positions, quaternions = recording.size[body], recording.positions[:, body], recording.quaternions[:, body]
    if not 0 < size < np.inf:
        raise InputError(f"its size is {size:g}, but it must be positive and finite.")
    check_finite(positions, "positions", "frame")
    check_finite(quaternions, "quaternions", "frame")
    details = recording.details
    for key in filter(details.__contains__, (*VELOCITIES, *LOADS)):
        check_finite(details[key][:, body], key, "frame")
    centre, inertia = (
        None if values is None or np.isnan(values[body]).all() else values[body]
        for values in (recording.centres_of_mass, recording.inertia)
    )
    check_mass_distribution(size * mesh.vertices, centre, inertia)
    if inertia is not None:
        # No mass is farther from the centre than the body is long. Too little is possible, with a heavy core.
        most = recording.mass[body] * np.sum((size * np.ptp(mesh.vertices, axis=0)) ** 2)
        if np.trace(inertia) / 2 > most:
            raise InputError(
                f"its inertia of {np.trace(inertia) / 3:.3g} is too large for its mass and size. Give it in kg m^2."
            )

    lengths = np.linalg.norm(quaternions.astype(np.float64), axis=1)
    if (wrong := np.abs(lengths - 1) > QUATERNION_TOLERANCE).any():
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
    steady &= ~recording.is_driven
    g = np.linalg.norm(recording.gravity)
    if (steady & (np.linalg.norm(acceleration[1:] - recording.gravity, axis=-1) < 0.1 * g)).any():
        return None
    # Friction slows a body steadily too, whether it slides on the floor or on another body.
    speeds_up = np.sum(acceleration[1:] * (positions[2:-1] - positions[1:-2]), axis=-1) > 0
    # Sideways, a body that rolls or is dragged on another speeds up too, but gently.
    speeds_up &= (np.abs(acceleration[1:, :, 2]) > magnitude / 2) | (magnitude > g / 2)
    clear = is_clear[::lag]
    odd = acceleration[1:][steady & speeds_up & clear[:-3] & clear[1:-2] & clear[2:-1] & clear[3:]]
    if not len(odd):
        return None
    return (
        f"its bodies accelerate at {_vector(np.median(odd, axis=0))} m/s^2, and none falls freely. "
        f"Check the axes, the units and frame_rate. {_conventions(recording)}"
    )


def _vector(values: Float[np.ndarray, " 3"]) -> str:
    return f"({', '.join(f'{value:g}' for value in values.round(2) + 0.0)})"


class _FloorFit:
    """Whether free bodies fit the floor. Where they do not, their meshes or conventions are other than stated."""

    def __init__(self, recording: Recording, meshes: Mapping[str, Mesh]) -> None:
        self._recording = recording
        self._points = [
            size * meshes[name].vertices for name, size in zip(recording.shape, recording.size, strict=True)
        ]
        self._lengths = np.array([np.ptp(points, axis=0).max() for points in self._points])
        self._radii = np.sqrt([np.einsum("ij,ij->i", points, points).max() for points in self._points])
        self._touch = np.maximum(_TOUCH * self._lengths, np.minimum(_MIN_TOUCH, _MAX_TOUCH * self._lengths))
        self._heights = recording.positions[..., 2].astype(np.float64) - recording.floor.height
        self._gaps = self._gaps_for(recording.quaternions)

    @property
    def is_clear(self) -> Bool[np.ndarray, "frames bodies"]:
        """Where a body does not touch the floor."""
        return self._gaps > self._touch

    def check(self) -> None:
        rate, is_free, conventions = (
            self._recording.frame_rate,
            ~self._recording.is_driven,
            _conventions(self._recording),
        )
        if (buried := is_free & (self._heights + self._radii < 0)).any():
            frame, body = np.argwhere(buried)[0]
            raise ConventionError(f"body {body}: it is wholly under the floor at frame {frame}. {conventions}")

        speeds = np.abs(np.diff(self._heights, axis=0, append=self._heights[-1:])) * rate
        nearby = 2 * min(math.ceil(_RECOVERY * rate), len(speeds)) + 1
        allowed = np.maximum(self._touch, _ENGINE_STEP * maximum_filter1d(speeds, nearby, axis=0))
        allowed[:, ~is_free] = np.inf
        if (sunk := -self._gaps > allowed).any():
            frame, body = np.unravel_index(np.where(sunk, self._gaps, 0).argmin(), sunk.shape)
            raise ConventionError(
                f"body {body}: it is {-self._gaps[frame, body]:.3g} m into the floor at frame {frame}. "
                + self._likely_cause(int(body), allowed)
            )

        # A driven body may hover, and carry the others.
        if not (is_free.all() and (g := -self._recording.gravity[2]) > 0):
            return
        # Only at the end, since a body may be held before it is dropped.
        last = max(3, math.ceil(min(math.sqrt(2 * _AT_REST / g) * rate, len(speeds))) + 1)
        is_level = len(speeds) >= last and np.ptp(self._heights[-last:], axis=0).max() < _MIN_TOUCH
        if is_level and self.is_clear[-last:].all():
            final = np.array([-1])
            lowest = min(self._gap(body, self._recording.quaternions, final)[0] for body in range(len(self._points)))
            raise ConventionError(
                f"its bodies come to rest {lowest:.3g} m above the floor. Their `floor_height` may be "
                f"{lowest + self._recording.floor.height:.4g}, or their meshes times `size` too small. {conventions}"
            )

    def _likely_cause(self, body: int, allowed: Float[np.ndarray, "frames bodies"]) -> str:
        for shift in (1, -1):
            if (-self._gaps_for(np.roll(self._recording.quaternions, shift, axis=-1)) <= allowed).all():
                return (
                    "All bodies fit with the quaternions in another order. "
                    "By default w is read first, and with --quaternions xyzw last."
                )
        # A mesh in millimetres dwarfs the height at which its origin stands.
        length, height = self._lengths[body], self._heights[:, body].max()
        if length > _LONGEST_LIKELY and 1e-4 * length < height < 0.1 * length:
            return (
                f"It is {length:.4g} m long, so its mesh is probably not in metres. "
                "`size` is the factor on the mesh, such as 0.001 for one in millimetres."
            )
        return (
            "Check that `positions` are those of the mesh's origin, and that `size` is a factor on the mesh. "
            + _conventions(self._recording)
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
