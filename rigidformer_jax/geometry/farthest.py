"""Farthest-point order, with the author's rule for ties."""

import numpy as np
from jaxtyping import Float, Int

TIE_TOLERANCE = 1e-9
# Clouds are ordered together to share NumPy's cost per call, but only as many as stay in the CPU's cache.
_POINTS_AT_ONCE = 16_384
_STEPS_BETWEEN_SWEEPS = 64


def farthest_point_order(
    points: Float[np.ndarray, "*batch n 3"], count: int | None = None
) -> Int[np.ndarray, "*batch count"]:
    """Indices of the first `count` points (all by default), each the farthest from those before it.

    The first is the farthest from the mean. Squared distances within `TIE_TOLERANCE` of the largest tie, and a tie
    goes to the smallest x, then y, then z, then index.
    """
    clouds = np.asarray(points, dtype=np.float64)
    if clouds.ndim < 2 or clouds.shape[-1] != 3 or not np.isfinite(clouds).all():
        raise ValueError(f"points must be finite and of shape [..., n, 3]; their shape is {clouds.shape}")
    *batch, n, _ = clouds.shape
    count = n if count is None else count
    if not 0 <= count <= n:
        raise ValueError(f"cannot pick {count} of {n} points")

    order = np.empty((int(np.prod(batch)), count), dtype=np.int64)
    if order.size:
        clouds = clouds.reshape(-1, n, 3)
        together = max(1, _POINTS_AT_ONCE // n)
        for first in range(0, len(clouds), together):
            order[first : first + together] = _order(clouds[first : first + together], count)
    return order.reshape(*batch, count)


def _order(clouds: Float[np.ndarray, "clouds n 3"], count: int) -> Int[np.ndarray, "clouds count"]:
    rows = np.arange(len(clouds))
    # Once the points are sorted by the rule for ties, the winner is simply the first candidate.
    index = np.lexsort((clouds[..., 2], clouds[..., 1], clouds[..., 0]))
    xyz = np.ascontiguousarray(clouds[rows[:, None], index].transpose(2, 0, 1))
    distance = _squared_distance(xyz, clouds.mean(axis=1).T)

    order = np.empty((len(clouds), count), dtype=np.int64)
    for step in range(count):
        largest = distance.max(axis=1, keepdims=True)
        pick = (distance >= largest - TIE_TOLERANCE * np.maximum(1.0, largest)).argmax(axis=1)
        order[:, step] = index[rows, pick]
        to_pick = _squared_distance(xyz, xyz[:, rows, pick])
        distance = np.minimum(distance, to_pick, out=to_pick) if step else to_pick
        distance[rows, pick] = -np.inf
        if (step + 1) % _STEPS_BETWEEN_SWEEPS == 0:
            # Dropping the points already picked halves the work.
            left = np.flatnonzero(distance >= 0).reshape(len(clouds), -1)
            xyz, index, distance = xyz.reshape(3, -1).take(left, axis=1), index.take(left), distance.take(left)
    return order


def _squared_distance(
    xyz: Float[np.ndarray, "3 clouds n"], centre: Float[np.ndarray, "3 clouds"]
) -> Float[np.ndarray, "clouds n"]:
    offset = xyz - centre[..., None]
    return np.einsum("kcn,kcn->cn", offset, offset)
