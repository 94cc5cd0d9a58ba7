import numpy as np
import pytest

from porting.parity.differences import NUDGE, differences, judge, nudged
from porting.parity.results import Results, Updates


def results(accel=1e-4, small_gradient=1e-2):
    gradient = {"large": np.full(100, 1.0), "small": np.full(3, small_gradient)}
    state = {"large": np.ones(100), "small": np.ones(3), "running_mean": np.ones(3)}
    updates = Updates(np.ones((3, 5)), np.ones(3), np.ones(3), gradient, state, state)
    return Results({"accel": np.array([0, accel])}, {"positions": np.ones(3)}, updates)


def failures(theirs, ours, *nudged_runs):
    rows = judge(theirs, ours, [differences(theirs, run) for run in nudged_runs])
    return {row.name: row.verdict for row in rows if row.verdict != "ok"}


@pytest.mark.parametrize(("error", "fails"), [(1e-8, False), (3e-8, True), (np.nan, True)])
def test_the_fixed_tolerance(error, fails):
    assert failures(results(), results(1e-4 + error)) == ({"accel": "mismatch"} if fails else {})


def test_a_small_tensor_cannot_hide_behind_a_large_one():
    assert failures(results(), results(small_gradient=1.001e-2)) == {"first_gradient": "mismatch"}


@pytest.mark.parametrize("scale", [1e-7, 1e3])
def test_measured_tolerances_follow_the_scale_and_the_sensitivity(scale):
    theirs, steady, touchy = results(scale), results(scale * 1.00001), results(scale * 1.001)
    assert failures(theirs, results(scale * 1.00001), steady) == {}
    assert failures(theirs, results(scale * 1.001), steady) == {"accel": "mismatch"}
    assert failures(theirs, results(scale * 1.001), steady, touchy) == {}


def test_chaos_is_not_called_agreement():
    assert failures(results(1.0), results(1.1), results(1.5)) == {"accel": "inconclusive"}


def test_nudges_are_small_and_opposite_and_spare_indices():
    arrays = {"values": np.ones(1000, np.float32), "indices": np.arange(5)}
    up, down = nudged(arrays, 1), nudged(arrays, -1)
    assert NUDGE / 2 < np.abs(up["values"] - 1).max() <= NUDGE
    assert np.abs(up["values"] + down["values"] - 2).max() < NUDGE / 8
    assert up["indices"] is arrays["indices"]
