"""How far apart two sets of results are, and how far they may be."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from porting.parity.results import Arrays, Results, Updates

# Sixteen float32 rounding units. Rounding itself then stays well inside what the nudge does.
NUDGE = 2.0**-19
# Where rounding tips a maximum or a ReLU over, one of two opposite nudges does too, and by the same amount.
_MARGIN = 2
# A tolerance past this share of the values themselves could hide a real fault.
_TELLING = 0.05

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
        return "ok" if self.tolerance <= _TELLING * self.size else "inconclusive"


def differences(theirs: Results, other: Results) -> dict[tuple[str, str], float]:
    found = {
        (section, name): float(np.abs(getattr(other, section)[name] - values).max())
        for section in ("stages", "rollout")
        for name, values in getattr(theirs, section).items()
    }
    return found | {("updates", name): value for name, value in _relative(theirs.updates, other.updates)}


def _relative(theirs: Updates, other: Updates) -> Iterator[tuple[str, float]]:
    for name in ("learning_rates", "losses", "gradient_norms"):
        expected = getattr(theirs, name)
        yield name, float(np.max(np.abs(getattr(other, name) - expected) / np.maximum(expected, 1e-30)))
    # BatchNorm cancels the biases in front of it, so their gradient is rounding alone.
    trained = [key for key in theirs.first_gradient if not ("hierarchical_layers" in key and key.endswith(".0.bias"))]
    yield "first_gradient", _worst_tensor(theirs.first_gradient, other.first_gradient, trained)
    yield (
        "statistics",
        _worst_tensor(theirs.weights, other.weights, [key for key in theirs.weights if "running" in key]),
    )
    yield "parameter_changes", _worst_tensor(theirs.weights, other.weights, trained)
    yield "ema_changes", _worst_tensor(theirs.ema, other.ema, [*trained, *(k for k in theirs.ema if "running" in k)])


def _worst_tensor(theirs: Arrays, other: Arrays, keys: Sequence[str]) -> float:
    """The largest relative L2 error. A tensor that is next to zero is measured against the typical one."""
    norms = np.array([np.linalg.norm(theirs[key]) for key in keys], float)
    errors = np.array([np.linalg.norm(other[key] - theirs[key]) for key in keys], float)
    return float(np.max(errors / np.maximum(norms, max(1e-3 * np.median(norms), 1e-30))))


def nudged(arrays: Mapping[str, np.ndarray], sign: int) -> Arrays:
    """Each floating value times 1 + u, with |u| < `NUDGE`. The two signs move it opposite ways."""
    rng = np.random.default_rng(0)
    return {
        name: x + x * (sign * NUDGE * (2 * rng.random(x.shape, np.float32) - 1)) if x.dtype == np.float32 else x
        for name, x in arrays.items()
    }


def judge(theirs: Results, ours: Results, sensitivities: Sequence[Mapping[tuple[str, str], float]]) -> list[Row]:
    """`sensitivities` are the `differences` of the author's nudged runs. Without any, the fixed tolerances hold."""
    rows = []
    for (section, name), difference in differences(theirs, ours).items():
        size = 1.0 if section == "updates" else float(np.abs(getattr(theirs, section)[name]).max())
        tolerance = _FIXED.get((section, name), _STAGE)
        if sensitivities:
            # An absolute tolerance means nothing at another scale, but a relative one still does.
            least = tolerance if section == "updates" else NUDGE * size
            tolerance = max(least, *(_MARGIN * moved[section, name] for moved in sensitivities))
        rows.append(Row(section, name, size, difference, tolerance))
    return rows
