"""What is shown: one scene's shapes, their predicted motion, and the true one where it is known."""

import colorsys
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.networks.model import Model

Colour = tuple[int, int, int]

MODEL, TRUTH, RECORDING, PYBULLET = "Learned model", "Truth", "Recording", "PyBullet"
# At stride 5 of 240 Hz this is 12 frames a second, slow enough to follow a bounce.
SLOW_MOTION = 4
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ((0, 114, 178), (230, 159, 0), (0, 158, 115), (213, 94, 0), (86, 180, 233), (204, 121, 167), (240, 228, 66))
COMPLETED = (40, 44, 52)  # Their eighth, nearly.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# A body that gets this many radii away from the given frames could not be seen in one picture with them.
_MOST_RADII = 200


class Cloud(NamedTuple):
    """What a partial view gives the model of one body, in its own frame and at its size."""

    points: Float[np.ndarray, "n 3"]
    predicted: Bool[np.ndarray, " n"]


class Track(NamedTuple):
    label: str
    positions: Float[np.ndarray, "frames bodies 3"]
    quaternions: Float[np.ndarray, "frames bodies 4"]  # wxyz

    def above(self, floor_height: float) -> "Track":
        """A clip's floor is at z = 0."""
        return self._replace(positions=self.positions - [0, 0, floor_height])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Clip:
    title: str
    shapes: tuple[Mesh, ...]  # each body in its own frame, at its size. One without faces is shown as points.
    prediction: Track
    truth: Track | None  # may end before the prediction does
    engine: Track | None = None  # to compare the prediction with
    warmup_frames: int
    seconds_per_frame: float
    slow_motion: int = SLOW_MOTION
    frame_step: int = 1  # between the numbers that two successive frames are shown with
    clouds: tuple[Cloud, ...] = ()  # of a partial view. They stand for the prediction's shapes.

    def shape_in(self, track: Track, body: int) -> tuple[Mesh, UInt8[np.ndarray, "vertices 3"]]:
        """What is drawn, and the colour of each vertex."""
        if not (self.clouds and track is self.prediction):
            return self.shapes[body], np.full((len(self.shapes[body].vertices), 3), colour_of(body), np.uint8)
        points, predicted = self.clouds[body]
        return Mesh(points), np.where(predicted[:, None], COMPLETED, colour_of(body)).astype(np.uint8)

    @property
    def cloud_legend(self) -> str:
        if not self.clouds:
            return ""
        return "Coloured points: seen." + " Black: completed." * any(cloud.predicted.any() for cloud in self.clouds)

    @property
    def tracks(self) -> list[Track]:
        """From left to right."""
        return [track for track in (self.truth, self.prediction, self.engine) if track is not None]

    @property
    def num_frames(self) -> int:
        return len(self.prediction.positions)

    @property
    def frames_per_second(self) -> float:
        return 1 / (self.slow_motion * self.seconds_per_frame)

    @functools.cached_property
    def radii(self) -> Float[np.ndarray, " bodies"]:
        return np.array([np.linalg.norm(shape.vertices, axis=-1).max() for shape in self.shapes])

    @functools.cached_property
    def framed(self) -> Float[np.ndarray, "frames bodies 3"]:
        """The positions that the picture holds, chosen so that a prediction which flies off does not shrink it.

        They are the truth where there is one. Otherwise a body that flies off counts as staying where it was given.
        """
        positions = self.tracks[0].positions.astype(np.float64)
        if self.truth is not None:
            return positions
        given = positions[: self.warmup_frames]
        stays = _distance(positions, given.min(axis=(0, 1)), given.max(axis=(0, 1))) <= _MOST_RADII * self.radii.max()
        positions[len(given) :] = np.where(stays.all(axis=0)[:, None], positions[len(given) :], given[-1])
        return positions

    @functools.cached_property
    def bounds(self) -> Float[np.ndarray, "2 3"]:
        """The corners of a box that stands on the floor and holds the action."""
        positions, radii = self.framed, self.radii[:, None]
        lower, upper = (positions - radii).min(axis=(0, 1)), (positions + radii).max(axis=(0, 1))
        return np.array([[*lower[:2], 0], [*upper[:2], max(upper[2], radii.max())]])

    @functools.cached_property
    def is_hidden(self) -> Bool[np.ndarray, "frames bodies"]:
        """When a predicted body is under the floor or far outside the bounds, and so cannot be seen."""
        positions = self.prediction.positions.astype(np.float64)
        near = _distance(positions, *self.bounds) <= np.ptp(self.bounds, axis=0).max() / 2
        return ~(near & (positions[..., 2] > -self.radii))

    def out_of_view(self, frame: int) -> str:
        """Explains the predicted bodies that are hidden at a frame. Empty if none is."""
        hidden, positions = self.is_hidden[frame], self.prediction.positions[frame].astype(np.float64)
        if not hidden.any():
            return ""
        counted = f"{hidden.sum()} of {len(hidden)} bodies out of view"
        if not np.isfinite(positions).all():
            return f"{counted}, at positions that are not finite"
        if (positions[hidden, 2] <= -self.radii[hidden]).all():
            return f"{counted}, under the floor"
        return f"{counted}, up to {np.linalg.norm(positions - self.bounds.mean(axis=0), axis=-1).max():.3g} m away"

    @property
    def tile(self) -> float:
        """The side of the floor's squares, in metres: the power of ten nearest to a body's width."""
        return float(10 ** np.round(np.log10(2 * np.median(self.radii))))


def _distance(points: Float[np.ndarray, "*n 3"], lower: np.ndarray, upper: np.ndarray) -> Float[np.ndarray, "*n"]:
    """From a box."""
    return np.linalg.norm(points - np.clip(points, lower, upper), axis=-1)


def body_meshes(recording: Recording, meshes: Mapping[str, Mesh]) -> tuple[Mesh, ...]:
    """Each body's mesh, at its size."""
    own = (meshes[shape] for shape in recording.shape)
    return tuple(Mesh(size * mesh.vertices, mesh.faces) for mesh, size in zip(own, recording.size, strict=True))


def label_of(model: Model | None) -> str:
    return "Free flight" if model is None else "Hybrid model" if model.network.limits.solver else MODEL


def colour_of(body: int) -> Colour:
    if body < len(_COLOURS):
        return _COLOURS[body]
    red, green, blue = colorsys.hsv_to_rgb(body * _GOLDEN_RATIO % 1, 0.55, 0.75)
    return round(255 * red), round(255 * green), round(255 * blue)
