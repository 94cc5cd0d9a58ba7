"""Draws shaded bodies and their shadows on a tiled floor, with a camera that keeps the whole clip in view.

The depth buffer is in NumPy, so that pictures need no display, GPU or browser.
"""

import math

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image, ImageFilter

from rigidformer_jax.geometry.camera import Camera
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.viewing.clip import Clip, Track
from rigidformer_jax.world.segments import counting

BACKGROUND = (246, 247, 250)
_TILES = np.array([(232, 235, 241), (218, 223, 232)])
_SHADOW, _SHADOW_OPACITY = (70, 82, 108), 0.36
_SUN = np.array([-4, -3, 9]) / math.hypot(4, 3, 9)
_AZIMUTH, _ELEVATION = math.radians(20), math.radians(36)
_SUPERSAMPLING = 2
_INDEX_BITS = 32
_OCTAHEDRON = np.array([np.diag([x, y, z]) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])


def nearest_triangles(camera: Camera, triangles: Float[np.ndarray, "n 3 3"]) -> Int[np.ndarray, "height width"]:
    """The index of the triangle that each pixel sees, or -1."""
    corners = camera.project(triangles)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    shown = np.flatnonzero(np.abs(normals[:, 2]) > 1e-9)  # neither edge-on nor behind the eye
    corners, slopes = corners[shown], -normals[shown, :2] / normals[shown, 2:]

    triangle, rows = _pixels_between(corners[..., 1].min(axis=1), corners[..., 1].max(axis=1), camera.height)
    starts, ends, heights = corners[triangle], np.roll(corners, 1, axis=1)[triangle], rows[:, None] + 0.5
    crosses = (starts[..., 1] <= heights) != (ends[..., 1] <= heights)
    fraction = (heights - starts[..., 1]) / np.where(crosses, ends[..., 1] - starts[..., 1], 1)
    crossings = starts[..., 0] + fraction * (ends[..., 0] - starts[..., 0])
    left, right = crossings.min(1, where=crosses, initial=np.inf), crossings.max(1, where=crosses, initial=-np.inf)
    span, columns = _pixels_between(left, right, camera.width)

    at_column_0 = starts[:, 0, 2] + np.sum(slopes[triangle] * (np.c_[0 * rows, rows] + 0.5 - starts[:, 0, :2]), axis=1)
    inverse_depth = (at_column_0[span] + slopes[triangle, 0][span] * columns).astype(np.float32)
    # Positive floats sort as their bits do, so one maximum finds the nearest depth and its triangle together.
    keys = inverse_depth.view(np.int32).astype(np.int64) << _INDEX_BITS | (shown[triangle] + 1)[span]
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


class Renderer:
    """Draws any frame of a clip's tracks, `width` by `height` pixels."""

    def __init__(self, clip: Clip, width: int, height: int) -> None:
        self._clip = clip
        # For the prediction and for any other track: each body's triangles, and their colours.
        self._bodies = {
            track is clip.prediction: [
                _triangles(*clip.shape_in(track, body), radius) for body, radius in enumerate(clip.radii)
            ]
            for track in clip.tracks
        }
        self._camera = _fitted_camera(clip, width, height)
        self._fine_camera = _fitted_camera(clip, _SUPERSAMPLING * width, _SUPERSAMPLING * height)
        self._floor = Image.fromarray(_floor(clip, self._fine_camera)).reduce(_SUPERSAMPLING)

    def draw(self, track: Track, frame: int) -> Image.Image:
        picture = self._floor.copy()
        if frame >= len(track.positions):
            return picture
        shapes, colours = zip(*self._bodies[track is self._clip.prediction], strict=True)
        poses = zip(shapes, rotation_matrix(track.quaternions[frame]), track.positions[frame], strict=True)
        triangles = np.concatenate([own @ rotation.T + position for own, rotation, position in poses])

        flattened = triangles - np.maximum(triangles[..., 2:], 0) * _SUN / _SUN[2]
        shadow = (nearest_triangles(self._camera, flattened) >= 0) * np.uint8(255 * _SHADOW_OPACITY)
        picture.paste(_SHADOW, mask=Image.fromarray(shadow).filter(ImageFilter.GaussianBlur(2)))

        seen, normals = nearest_triangles(self._fine_camera, triangles), self._normals(triangles)
        # Index -1, where no body is, takes the last row, which is transparent.
        palette = np.concatenate([self._shades(normals, np.concatenate(colours)), np.zeros((1, 4), np.uint8)])
        pixels = palette.view(np.uint32)[seen].view(np.uint8)
        _darken_creases(pixels, seen, normals)
        bodies = Image.fromarray(pixels).reduce(_SUPERSAMPLING)
        picture.paste(bodies, mask=bodies)
        return picture

    def _normals(self, triangles: Float[np.ndarray, "n 3 3"]) -> Float[np.ndarray, "n 3"]:
        normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
        # A user's triangles may be wound either way, so each is lit on the side that faces the camera.
        normals *= np.sign(np.sum(normals * (self._camera.eye - triangles[:, 0]), axis=-1, keepdims=True))
        return normals / np.maximum(np.linalg.norm(normals, axis=-1, keepdims=True), 1e-30)

    def _shades(self, normals: Float[np.ndarray, "n 3"], colours: UInt8[np.ndarray, "n 3"]) -> UInt8[np.ndarray, "n 4"]:
        towards_eye = -self._camera.axes[2]
        halfway = (_SUN + towards_eye) / np.linalg.norm(_SUN + towards_eye)
        light = 0.46 + 0.56 * ((1 + normals @ _SUN) / 2) ** 2 + 0.08 * np.maximum(normals @ towards_eye, 0)
        gloss = 0.16 * np.maximum(normals @ halfway, 0) ** 10
        shades = np.clip(colours / 255 * light[:, None] + gloss[:, None], 0, 1)
        return np.round(255 * np.c_[shades, np.ones(len(shades))]).astype(np.uint8)


def _darken_creases(
    pixels: UInt8[np.ndarray, "height width 4"],
    seen: Int[np.ndarray, "height width"],
    normals: Float[np.ndarray, "n 3"],
) -> None:
    """Two sides of a cube that catch the same light would otherwise look like one."""
    for here, there in ((seen[:-1], seen[1:]), (seen[:, :-1], seen[:, 1:])):
        rows, columns = np.nonzero(here != there)
        first, second = here[rows, columns], there[rows, columns]
        sharp = (np.minimum(first, second) >= 0) & (np.sum(normals[first] * normals[second], axis=-1) < 0.6)
        pixels[rows[sharp], columns[sharp], :3] = 0.6 * pixels[rows[sharp], columns[sharp], :3]


def _triangles(
    shape: Mesh, colours: UInt8[np.ndarray, "vertices 3"], radius: float
) -> tuple[Float[np.ndarray, "n 3 3"], UInt8[np.ndarray, "n 3"]]:
    """With the colour of each. A point cloud becomes a bead at each point."""
    if len(shape.faces):
        return shape.vertices[shape.faces], colours[shape.faces[:, 0]]
    bead = _OCTAHEDRON * radius / math.sqrt(max(len(shape.vertices), 64))
    return (shape.vertices[:, None, None] + bead).reshape(-1, 3, 3), colours.repeat(len(bead), axis=0)


def _fitted_camera(clip: Clip, width: int, height: int) -> Camera:
    right = np.array([math.cos(_AZIMUTH), math.sin(_AZIMUTH), 0])
    forward = math.cos(_ELEVATION) * np.array([-right[1], right[0], 0]) - [0, 0, math.sin(_ELEVATION)]
    eye = clip.bounds.mean(axis=0) - 1.8 * np.linalg.norm(np.ptp(clip.bounds, axis=0)) * forward
    camera = Camera(eye, np.stack([right, np.cross(forward, right), forward]), 1.0, np.zeros(2), width, height)

    positions = clip.framed
    seen = camera.project(np.concatenate([positions, positions * [1, 1, 0]]))
    reach = clip.radii[:, None] * seen[..., 2:]
    lower, upper = np.nanmin(seen[..., :2] - reach, axis=(0, 1)), np.nanmax(seen[..., :2] + reach, axis=(0, 1))
    focal = 0.94 * float(np.min([width, height] / (upper - lower)))
    return camera._replace(focal=focal, centre=np.array([width, height]) / 2 - focal * (lower + upper) / 2)


def _floor(clip: Clip, camera: Camera) -> UInt8[np.ndarray, "height width 3"]:
    """Tiles that fade into the background away from the action."""
    points = camera.floor_points()
    tiles = _TILES[(np.floor(points / clip.tile).sum(axis=-1) % 2).astype(int)]
    distance = np.linalg.norm(points - clip.bounds.mean(axis=0)[:2], axis=-1) / np.ptp(clip.bounds, axis=0).max()
    fade = np.exp(-((distance[..., None] / 0.75) ** 4))
    return np.round(BACKGROUND + fade * (tiles - BACKGROUND)).astype(np.uint8)
