"""Whether a recording's bodies fit the floor. Where they do not, its meshes or its conventions are other than said."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import maximum_filter1d

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix

WORLD = "The model's world has z up, a floor at z = 0, lengths in metres and gravity (0, 0, -10)."
# A body touches the floor to within this share of its length. A real cube, tracked by cameras, sinks by up to 6%.
_TOUCH = 0.1
_LEAST_TOUCH = 0.01  # m
# An engine may notice an impact this late, and push the body out this slowly.
_ENGINE_STEP, _RECOVERY = 0.02, 0.25  # s
_AT_REST = 0.25  # s, in which a body that nothing supports moves by 7 cm or more
_LONGEST_LIKELY = 10.0  # m
_HEIGHTS_AT_ONCE = 2**20


class FloorFit:
    def __init__(self, recording: Recording, meshes: Mapping[str, Mesh]) -> None:
        self._recording = recording
        self._points = [
            size * meshes[name].vertices for name, size in zip(recording.shape, recording.size, strict=True)
        ]
        self._lengths = np.array([np.ptp(points, axis=0).max() for points in self._points])
        self._radii = np.sqrt([np.einsum("ij,ij->i", points, points).max() for points in self._points])
        self._touch = np.maximum(_TOUCH * self._lengths, _LEAST_TOUCH)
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
            raise InputError(f"body {body}: it is wholly under the floor at frame {frame}. {WORLD}")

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
        is_level = len(speeds) >= last and np.ptp(self._heights[-last:], axis=0).max() < _LEAST_TOUCH
        if is_level and self.is_clear[-last:].all():
            final = np.array([-1])
            lowest = min(self._gap(body, self._recording.quaternions, final)[0] for body in range(len(self._points)))
            raise InputError(
                f"its bodies come to rest {lowest:.3g} m above the floor. Their floor may be elsewhere, "
                f"or their meshes times `size` too small. {WORLD}"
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
            f"Check that `positions` are those of the mesh's origin, and that `size` is a factor on the mesh. {WORLD}"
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
