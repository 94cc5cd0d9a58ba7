"""Statistics over scenes, frame by frame: the mean, the spread, and a confidence interval on the mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

_LEAST_PIECE = 512  # steps


class Curve(NamedTuple):
    """One metric at one stride. Where there is only one scene, the spread and the interval are NaN."""

    frame: Int[np.ndarray, " frames"]
    scenes: Int[np.ndarray, " frames"]  # how many have a value
    mean: Float[np.ndarray, " frames"]
    std: Float[np.ndarray, " frames"]
    q25: Float[np.ndarray, " frames"]
    q75: Float[np.ndarray, " frames"]
    ci95_low: Float[np.ndarray, " frames"]
    ci95_high: Float[np.ndarray, " frames"]

    def at(self, frame: int) -> dict[str, float | None]:
        """Each statistic at one frame, or None where there is none."""
        if frame not in self.frame:
            return dict.fromkeys(self._fields) | {"frame": frame, "scenes": 0}
        index = np.searchsorted(self.frame, frame)
        return {name: or_none(values[index]) for name, values in self._asdict().items()}


Curves = dict[int, dict[str, Curve]]  # by stride and metric


def curve_of(frames: Int[np.ndarray, " frames"], values: Float[np.ndarray, "frames scenes"]) -> Curve:
    """A scene counts where its value is not NaN. Frames at which none has a value are left out.

    The interval is Student's, with scenes as the independent samples. It stops at 0, since no metric is negative.
    """
    counts = np.isfinite(values).sum(axis=1)
    frames, values, counts = frames[counts > 0], values[counts > 0], counts[counts > 0]
    mean, ordered = np.nansum(values, axis=1) / counts, np.sort(values, axis=1)
    std, q25, q75 = np.full((3, len(frames)), np.nan)
    # NaN sorts last. `nanquantile` would take the frames one at a time, in Python.
    for count in np.unique(counts[counts > 1]):
        rows = counts == count
        std[rows] = ordered[rows, :count].std(axis=1, ddof=1)
        q25[rows], q75[rows] = np.quantile(ordered[rows, :count], [0.25, 0.75], axis=1)
    margin = stdtrit(counts - 1, 0.975) * std / np.sqrt(counts)
    return Curve(frames, counts, mean, std, q25, q75, np.maximum(mean - margin, 0), mean + margin)


def ragged_curve(first: int, stride: int, rows: Sequence[Float[np.ndarray, " _steps"]]) -> Curve:
    """From step `first` on, of one row of values for each scene. No row is padded to more than twice its length."""
    pieces, longest = [], max(map(len, rows))
    while first < longest:
        stop = min(max(2 * first, _LEAST_PIECE), longest)
        reached = [row[first:stop] for row in rows if len(row) > first]
        values = np.full((stop - first, len(reached)), np.nan)
        for column, row in zip(values.T, reached, strict=True):
            column[: len(row)] = row
        pieces.append(curve_of(np.arange(first, stop) * stride, values))
        first = stop
    return Curve(*map(np.concatenate, zip(*pieces, strict=True)))


def or_none(value: np.float64) -> float | None:
    return None if math.isnan(value) else value.item()
