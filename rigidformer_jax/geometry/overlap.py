"""How bodies of convex parts lie in and on each other, on the host.

Two hulls overlap where the hull of their corners' differences holds the origin. That hull is costly, so it is built
only for the pairs that bounds along a few axes leave in doubt.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial import ConvexHull, QhullError

Parts = Float[np.ndarray, "parts corners 3"]

# The axes, and the diagonals of a cube's faces and of the cube.
_AXES = (np.indices((3, 3, 3)).reshape(3, -1) - 1.0)[:, :13]
_AXES /= np.linalg.norm(_AXES, axis=0)
_UPRIGHT = 0.01  # a face whose normal is this near the horizontal carries nothing
_BOXES_AT_ONCE = 64
_TOUCH = 1e-6  # metres


def boxes_meet(first: Float[np.ndarray, "... 2 3"], second: Float[np.ndarray, "... 2 3"]) -> Bool[np.ndarray, "..."]:
    """Boxes are their least and greatest corners."""
    return np.asarray(((first[..., 0, :] <= second[..., 1, :]) & (second[..., 0, :] <= first[..., 1, :])).all(axis=-1))


def pairs_that_meet(boxes: Float[np.ndarray, "n 2 3"]) -> Iterator[tuple[int, int]]:
    for start in range(0, len(boxes), _BOXES_AT_ONCE):
        meet = boxes_meet(boxes[start : start + _BOXES_AT_ONCE, None], boxes[start:])
        yield from ((first, second) for first, second in (start + np.argwhere(meet)).tolist() if first < second)


def depth_beyond(first: Parts, second: Parts, least: float) -> float | None:
    """The shortest move that would separate the deepest pair of parts, if it is longer than `least`."""
    depths = (-planes[:, 3].max() for planes in _differences(first, second, least))
    return max((float(depth) for depth in depths if depth > least), default=None)


def room_to_fall(upper: Parts, lower: Parts, *, most: float, sunk: float) -> float:
    """How far `upper` can fall, up to `most`, before it lands on `lower`. It may be `sunk` into it already."""
    for planes in _differences(upper, lower, _TOUCH, fall=most):
        # After a fall of s they overlap if (0, 0, s) is behind every plane.
        slope, offset = planes[:, 2], planes[:, 3]
        lands, leaves, upright = slope < -_UPRIGHT, slope > _UPRIGHT, np.abs(slope) <= _UPRIGHT
        enter = np.max(-offset[lands] / slope[lands], initial=-np.inf)
        leave = np.min(-offset[leaves] / slope[leaves], initial=np.inf)
        if -sunk < enter and abs(enter) + _TOUCH < leave and (offset[upright] < -_TOUCH).all():
            most = min(most, max(float(enter), 0.0))
    return most


def _differences(first: Parts, second: Parts, least: float, fall: float = 0) -> Iterator[Float[np.ndarray, "planes 4"]]:
    """The hull's outward planes, for each pair of parts that may overlap by over `least` within a `fall` of `first`."""
    own, other = first @ _AXES, second @ _AXES
    bound = np.minimum(own.max(axis=1)[:, None] - other.min(axis=1), other.max(axis=1) - own.min(axis=1)[:, None])
    for i, j in np.argwhere((bound + fall * np.abs(_AXES[2])).min(axis=-1) > least):
        apart = first[i].mean(axis=0) - second[j].mean(axis=0)
        if (second[j] @ apart).max() - (first[i] @ apart).min() + fall * abs(apart[2]) >= least * np.linalg.norm(apart):
            differences = np.unique(first[i], axis=0)[:, None] - np.unique(second[j], axis=0)
            with contextlib.suppress(QhullError):  # Both are flat, and parallel.
                yield ConvexHull(differences.reshape(-1, 3)).equations
