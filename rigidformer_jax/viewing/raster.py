"""A camera and a depth buffer in NumPy, so that pictures need no display, GPU or browser."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.world.segments import counting

_INDEX_BITS = 32


class Camera(NamedTuple):
    eye: Float[np.ndarray, "3"]
    axes: Float[np.ndarray, "3 3"]  # rows: right, down, forward
    focal: float  # in pixels
    centre: Float[np.ndarray, "2"]  # the pixel straight ahead
    width: int
    height: int

    def project(self, points: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3"]:
        """Column, row and the inverse of the depth, which is linear across a triangle's image. NaN behind the eye."""
        local = (points - self.eye) @ self.axes.T
        nearness = 1 / np.where(local[..., 2:] > 1e-6, local[..., 2:], np.nan)
        return np.concatenate([self.focal * local[..., :2] * nearness + self.centre, nearness], axis=-1)

    def floor_points(self) -> Float[np.ndarray, "height width 2"]:
        """Where each pixel's ray meets z = 0. A ray that does not descend ends far away."""
        pixels = np.stack(np.meshgrid(np.arange(self.width), np.arange(self.height)), axis=-1) + 0.5
        rays = (pixels - self.centre) / self.focal @ self.axes[:2] + self.axes[2]
        return self.eye[:2] + rays[..., :2] * self.eye[2] / np.maximum(-rays[..., 2:], 1e-6)


def nearest_triangles(camera: Camera, triangles: Float[np.ndarray, "n 3 3"]) -> Int[np.ndarray, "height width"]:
    """The index of the triangle that each pixel sees, or -1."""
    corners = camera.project(triangles)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    shown = np.flatnonzero(np.abs(normals[:, 2]) > 1e-9)  # neither edge-on nor behind the eye
    corners, slopes = corners[shown], -normals[shown, :2] / normals[shown, 2:]

    triangle, rows = _pixels_between(corners[..., 1].min(axis=1), corners[..., 1].max(axis=1), camera.height)
    starts, ends, heights = corners[triangle], np.roll(corners, 1, axis=1)[triangle], rows[:, None] + 0.5
    crosses = (starts[..., 1] <= heights) != (ends[..., 1] <= heights)
    share = (heights - starts[..., 1]) / np.where(crosses, ends[..., 1] - starts[..., 1], 1)
    crossings = starts[..., 0] + share * (ends[..., 0] - starts[..., 0])
    left, right = crossings.min(1, where=crosses, initial=np.inf), crossings.max(1, where=crosses, initial=-np.inf)
    span, columns = _pixels_between(left, right, camera.width)

    at_column_0 = starts[:, 0, 2] + np.sum(slopes[triangle] * (np.c_[0 * rows, rows] + 0.5 - starts[:, 0, :2]), axis=1)
    nearness = (at_column_0[span] + slopes[triangle, 0][span] * columns).astype(np.float32)
    # Positive floats sort as their bits do, so one maximum finds the nearest depth and its triangle together.
    keys = nearness.view(np.int32).astype(np.int64) << _INDEX_BITS | (shown[triangle] + 1)[span]
    buffer = np.zeros(camera.height * camera.width, np.int64)
    np.maximum.at(buffer, (rows * camera.width)[span] + columns, keys)
    return (buffer & (2**_INDEX_BITS - 1)).reshape(camera.height, camera.width) - 1


def _pixels_between(
    lows: Float[np.ndarray, " n"], highs: Float[np.ndarray, " n"], size: int
) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
    """For every pixel whose centre lies in one of the intervals: that interval's index, and the pixel's."""
    first, stop = (np.clip(np.ceil(edge - 0.5), 0, size).astype(int) for edge in (lows, highs))
    counts = np.maximum(stop - first, 0)
    interval = np.repeat(np.arange(len(counts)), counts)
    return interval, first[interval] + counting(counts)
