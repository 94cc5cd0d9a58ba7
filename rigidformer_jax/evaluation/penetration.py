"""How deep bodies are inside each other, which errors of position do not show.

The depth of two bodies is the largest, over a convex part of each, of the shortest translation that separates those
parts. Where a closed piece is concave, the distance to its surface from the other body's deepest vertex counts too.
So it is exact for convex bodies, and never more than the translation that would separate the whole bodies.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.evaluation.convex import Convex, overlap_depth
from rigidformer_jax.evaluation.protocol import Poses
from rigidformer_jax.evaluation.solids import Solid
from rigidformer_jax.geometry.quaternions import rotation_matrix

# The overlap along any direction is an upper bound on the depth. These 13 rule out most pairs of parts at once.
_AXES = np.array([axis for axis in itertools.product((-1.0, 0.0, 1.0), repeat=3) if axis > (0, 0, 0)])
_AXES /= np.linalg.norm(_AXES, axis=1, keepdims=True)
_MOST_PAIRS = 2**20


class Placed(NamedTuple):
    solid: Solid
    rotation: Float[np.ndarray, "3 3"]
    position: Float[np.ndarray, "3"]
    size: float

    def in_world(self, points: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        return points @ (self.size * self.rotation.T) + self.position

    def from_world(self, points: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        return (points - self.position) @ (self.rotation / self.size)

    def reach(self, axis: Float[np.ndarray, "3"]) -> float:
        """How far the body extends from its position in this direction."""
        return self.size * (self.solid.vertices @ (axis @ self.rotation)).max()

    def part(self, index: int) -> Convex:
        return self.solid.part(index).placed(self.rotation, self.position, self.size)

    def extents(self, axes: Float[np.ndarray, "axes 3"]) -> tuple[np.ndarray, np.ndarray]:
        """Where each part begins and ends along each axis."""
        along = self.in_world(self.solid.corners) @ axes.T
        return np.minimum.reduceat(along, self.solid.starts), np.maximum.reduceat(along, self.solid.starts)


def scene_penetration(recording: Recording, solids: Mapping[str, Solid], poses: Poses) -> Float[np.ndarray, " entries"]:
    """The depth of the scene's deepest pair of bodies, in metres. The floor is not a body.

    Bodies whose shape is not in `solids` are left out. The depth is NaN if that leaves no pair, where there was one.
    """
    bodies = [body for body, shape in enumerate(recording.shape) if shape in solids]
    if len(bodies) < 2:
        return np.full(len(poses.positions), 0.0 if len(bodies) == recording.num_bodies else np.nan)
    own, sizes = [solids[recording.shape[body]] for body in bodies], recording.size[bodies]
    positions, rotations = poses.positions[:, bodies], rotation_matrix(poses.quaternions[:, bodies])
    centres = positions + np.einsum("tbij,bj->tbi", rotations, sizes[:, None] * [solid.centre for solid in own])
    radii = sizes * [solid.radius for solid in own]
    reach = np.triu(radii[:, None] + radii, k=1)

    depths = np.zeros(len(positions))
    for entry in range(len(depths)):
        bounds = reach - cdist(centres[entry], centres[entry])
        for pair in sorted(zip(*np.nonzero(bounds > 0), strict=True), key=bounds.item, reverse=True):
            if bounds[pair] <= depths[entry]:
                break
            placed = (Placed(own[body], rotations[entry, body], positions[entry, body], sizes[body]) for body in pair)
            depths[entry] = pair_depth(*placed, beyond=depths[entry])
    return depths


def pair_depth(first: Placed, second: Placed, *, beyond: float = 0.0) -> float:
    """The depth of two bodies, or `beyond` if that is more."""
    # Most pairs are plainly apart, which the line between them shows at little cost.
    between = second.position - first.position
    axis = between / distance if (distance := np.sqrt(between @ between)) else _AXES[0]
    if first.reach(axis) + second.reach(-axis) - distance <= beyond:
        return beyond
    if len(first.solid.starts) == len(second.solid.starts) == 1:
        return overlap_depth(first.part(0), second.part(0), beyond=beyond)

    for outer, inner in ((first, second), (second, first)):
        for surface in outer.solid.concave:
            points = outer.from_world(inner.in_world(inner.solid.vertices))
            beyond = outer.size * surface.deepest(points, beyond=beyond / outer.size)

    axes = np.concatenate([_AXES, axis[None]])
    (low, high), (other_low, other_high) = first.extents(axes), second.extents(axes)
    if not (len(low) and len(other_low)):
        return beyond
    near = np.flatnonzero(_overlap(low, high, other_low.min(axis=0), other_high.max(axis=0)) > beyond)
    other_near = np.flatnonzero(_overlap(other_low, other_high, low.min(axis=0), high.max(axis=0)) > beyond)
    for own, other in _close_parts(first, near, second, other_near, beyond):
        bounds = _overlap(low[own], high[own], other_low[other], other_high[other])
        for pair in np.argsort(-bounds):
            if bounds[pair] <= beyond:
                break
            beyond = overlap_depth(first.part(own[pair]), second.part(other[pair]), beyond=beyond)
    return beyond


def _overlap(low: np.ndarray, high: np.ndarray, other_low: np.ndarray, other_high: np.ndarray) -> np.ndarray:
    return np.minimum(high - other_low, other_high - low).min(axis=-1)


def _close_parts(
    first: Placed, own: Int[np.ndarray, " m"], second: Placed, other: Int[np.ndarray, " n"], beyond: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pairs of these parts whose spheres overlap by more than `beyond`, in lots that bound the memory."""
    if not len(other):
        return
    centres, radii = second.in_world(second.solid.centres[other]), second.size * second.solid.radii[other]
    together = max(1, _MOST_PAIRS // len(other))
    for start in range(0, len(own), together):
        some = own[start : start + together]
        reach = first.size * first.solid.radii[some, None] + radii
        rows, columns = np.nonzero(cdist(first.in_world(first.solid.centres[some]), centres) < reach - beyond)
        yield some[rows], other[columns]
