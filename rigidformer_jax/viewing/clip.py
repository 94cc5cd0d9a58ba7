"""What is shown: one scene's shapes, their predicted motion, and the true one where it is known."""

import colorsys
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.mesh import Mesh

Colour = tuple[int, int, int]

MODEL, TRUTH = "Learned model", "Truth"
# At stride 5 of 240 Hz this is 12 frames a second, slow enough to follow a bounce.
SLOW_MOTION = 4
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ((0, 114, 178), (230, 159, 0), (0, 158, 115), (213, 94, 0), (86, 180, 233), (204, 121, 167), (240, 228, 66))
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Track(NamedTuple):
    label: str
    positions: Float[np.ndarray, "frames bodies 3"]
    quaternions: Float[np.ndarray, "frames bodies 4"]  # wxyz


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Clip:
    title: str
    shapes: tuple[Mesh, ...]  # each body in its own frame, at its size. One without faces is shown as points.
    prediction: Track
    truth: Track | None  # may end before the prediction does
    warmup_frames: int
    seconds_per_frame: float

    @property
    def tracks(self) -> list[Track]:
        """From left to right."""
        return [self.prediction] if self.truth is None else [self.truth, self.prediction]

    @property
    def num_frames(self) -> int:
        return len(self.prediction.positions)

    @property
    def frames_per_second(self) -> float:
        return 1 / (SLOW_MOTION * self.seconds_per_frame)

    @functools.cached_property
    def radii(self) -> Float[np.ndarray, " bodies"]:
        return np.array([np.linalg.norm(shape.vertices, axis=-1).max() for shape in self.shapes])

    @functools.cached_property
    def bounds(self) -> Float[np.ndarray, "2 3"]:
        """The corners of a box that stands on the floor and holds the action.

        It follows the truth where there is one, so that a prediction which flies off does not shrink the picture.
        """
        positions, radii = self.tracks[0].positions.astype(np.float64), self.radii[:, None]
        lower, upper = (positions - radii).min(axis=(0, 1)), (positions + radii).max(axis=(0, 1))
        return np.array([[*lower[:2], 0], [*upper[:2], max(upper[2], radii.max())]])

    @property
    def tile(self) -> float:
        """The side of the floor's squares, in metres: the power of ten nearest to a body's width."""
        return float(10 ** np.round(np.log10(2 * np.median(self.radii))))


def sized_shapes(recording: Recording, meshes: Mapping[str, Mesh]) -> tuple[Mesh, ...]:
    own = (meshes[shape] for shape in recording.shape)
    return tuple(Mesh(size * mesh.vertices, mesh.faces) for mesh, size in zip(own, recording.size, strict=True))


def colour_of(body: int) -> Colour:
    if body < len(_COLOURS):
        return _COLOURS[body]
    red, green, blue = colorsys.hsv_to_rgb(body * _GOLDEN_RATIO % 1, 0.55, 0.75)
    return round(255 * red), round(255 * green), round(255 * blue)
