"""What each side computes, in the author's names and padded shapes, and how far apart the two may be."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]

WARMUP_FRAMES = 4
ROLLOUT_STEPS = 8
UPDATES = 3
# Our name and the author's for each term of the loss.
LOSSES = {
    "position_free": "pos_before_icp",
    "position_rigid": "pos_after_icp",
    "acceleration_free": "accel_before_icp",
    "acceleration_rigid": "accel_after_icp",
    "loss": "loss",
}

# Sixteen float32 rounding units. Rounding itself then stays well inside what the nudge does.
NUDGE = 2.0**-19
# Where rounding tips a maximum or a ReLU over, one of two opposite nudges does too, and by the same amount.
_MARGIN = 2
# A tolerance past this fraction of the values themselves could hide a real fault.
_MAX_RELATIVE_TOLERANCE = 0.05
# A gradient is noisy if the nudge moves it by this fraction, 500 times the nudge's own.
_NOISY = 1e-3
# Between them, the two sides round a weight up to four times in an update, by half a unit each time.
_UNITS_PER_UPDATE = 2

# For the synthetic weights on the built-in scenes: about ten times the distance from float32 to float64.
_STAGE = 1e-4
_FIXED = {
    ("stages", "accel"): 2e-8,
    **{("stages", name): 5e-6 for name in ("anchors_raw", "anchors_rigid", "positions")},
    ("rollout", "accel"): 1e-7,
    ("rollout", "positions"): 1e-4,
    ("updates", "learning_rates"): 1e-6,
    ("updates", "losses"): 2e-5,
    ("updates", "gradient_norms"): 2e-5,
    ("updates", "first_gradient"): 2e-4,
    ("updates", "statistics"): 1e-5,
    ("updates", "parameter_changes"): 2e-2,
    ("updates", "ema_changes"): 2e-2,
}


class Updates(NamedTuple):
    """Each update is an epoch of its own, so that the learning rate moves."""

    losses: np.ndarray  # [updates, terms]
    gradient_norms: np.ndarray  # [updates], before clipping
    learning_rates: np.ndarray  # [updates]
    first_gradient: Arrays
    # These two hold the change since the start.
    weights: Arrays
    ema: Arrays


class Results(NamedTuple):
    stages: Arrays  # [scenes, steps, ...], from the true frames
    rollout: Arrays
    updates: Updates


@dataclasses.dataclass(frozen=True)
class Row:
    """One compared quantity. Differences of `updates` are relative, and their `size` is 1."""

    section: str
    name: str
    size: float
    difference: float
    tolerance: float

    @property
    def verdict(self) -> Literal["ok", "mismatch", "inconclusive"]:
        if not self.difference <= self.tolerance:
            return "mismatch"
        return "ok" if self.tolerance <= _MAX_RELATIVE_TOLERANCE * self.size else "inconclusive"


@dataclasses.dataclass(frozen=True)
class Rounding:
    """What float32 leaves undecided in the updates of trained weights. It is found from the author's side alone."""

    # A change smaller than this is lost in the rounding of the weight, as weight decay's is.
    resolution: Arrays = dataclasses.field(default_factory=dict)
    # Small gradients that are what remains where large terms cancel, as in a saturated softmax.
    noisy: tuple[str, ...] = ()

    @classmethod
    def of(cls, start: Mapping[str, np.ndarray], theirs: Results, nudged_runs: Sequence[Results]) -> "Rounding":
        gradient, keys = theirs.updates.first_gradient, _trained(theirs.updates)
        norms = _norms(gradient, keys)
        moved = np.max([_errors(gradient, run.updates.first_gradient, keys) for run in nudged_runs], axis=0)
        noisy = (moved > _NOISY * norms) & (norms < np.median(norms))
        resolution = {key: _UNITS_PER_UPDATE * UPDATES * np.spacing(np.abs(start[key])) for key in theirs.updates.ema}
        return cls(resolution, tuple(itertools.compress(keys, noisy)))


def differences(theirs: Results, other: Results, rounding: Rounding) -> dict[tuple[str, str], float]:
    found = {
        (section, name): float(np.abs(getattr(other, section)[name] - values).max())
        for section in ("stages", "rollout")
        for name, values in getattr(theirs, section).items()
    }
    return found | {("updates", name): value for name, value in _relative(theirs.updates, other.updates, rounding)}


def _relative(theirs: Updates, other: Updates, rounding: Rounding) -> Iterator[tuple[str, float]]:
    for name in ("learning_rates", "losses", "gradient_norms"):
        expected = getattr(theirs, name)
        yield name, float(np.max(np.abs(getattr(other, name) - expected) / np.maximum(expected, 1e-30)))

    def worst_tensor(part: str, keys: Sequence[str], resolution: Arrays) -> float:
        """The largest relative L2 error. A tensor that is noisy or next to zero is measured against the typical one."""
        norms = _norms(getattr(theirs, part), keys)
        minimum = np.where(np.isin(keys, rounding.noisy), 1, 1e-3) * np.median(norms) + 1e-30
        errors = _errors(getattr(theirs, part), getattr(other, part), keys, resolution)
        return float(np.max(errors / np.maximum(norms, minimum)))

    trained, statistics = _trained(theirs), [key for key in theirs.weights if "running" in key]
    # Adam would turn a noisy gradient into a step of full size.
    steady = [key for key in trained if key not in rounding.noisy]
    yield "first_gradient", worst_tensor("first_gradient", trained, {})
    yield "statistics", worst_tensor("weights", statistics, {})
    yield "parameter_changes", worst_tensor("weights", steady, rounding.resolution)
    yield "ema_changes", worst_tensor("ema", steady + statistics, rounding.resolution)


def _trained(updates: Updates) -> list[str]:
    # BatchNorm cancels the biases in front of it, so their gradient is rounding alone.
    return [key for key in updates.first_gradient if not ("hierarchical_layers" in key and key.endswith(".0.bias"))]


def _norms(arrays: Arrays, keys: Sequence[str]) -> np.ndarray:
    return np.array([np.linalg.norm(arrays[key]) for key in keys], float)


def _errors(theirs: Arrays, other: Arrays, keys: Sequence[str], resolution: Arrays | None = None) -> np.ndarray:
    beyond = (np.maximum(np.abs(other[key] - theirs[key]) - (resolution or {}).get(key, 0), 0) for key in keys)
    return np.array([np.linalg.norm(each) for each in beyond], float)


def nudged(arrays: Mapping[str, np.ndarray], sign: int) -> Arrays:
    """Each floating value times 1 + u, with |u| < `NUDGE`. The two signs move it opposite ways."""
    rng = np.random.default_rng(0)
    return {
        name: x + x * (sign * NUDGE * (2 * rng.random(x.shape, np.float32) - 1)) if x.dtype == np.float32 else x
        for name, x in arrays.items()
    }


def judge(theirs: Results, ours: Results, nudged_runs: Sequence[Results], rounding: Rounding) -> list[Row]:
    """`nudged_runs` are the author's. Without any, the fixed tolerances hold."""
    rows, sensitivities = [], [differences(theirs, run, rounding) for run in nudged_runs]
    for (section, name), difference in differences(theirs, ours, rounding).items():
        size = 1.0 if section == "updates" else float(np.abs(getattr(theirs, section)[name]).max())
        tolerance = _FIXED.get((section, name), _STAGE)
        if sensitivities:
            # An absolute tolerance means nothing at another scale, but a relative one still does.
            minimum = tolerance if section == "updates" else NUDGE * size
            tolerance = max(minimum, *(_MARGIN * moved[section, name] for moved in sensitivities))
        rows.append(Row(section, name, size, difference, tolerance))
    return rows
