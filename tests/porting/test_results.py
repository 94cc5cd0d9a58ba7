import numpy as np
import pytest

from porting.parity.results import NUDGE, Results, Rounding, Updates, judge, nudged

START = {"large": np.ones(100, np.float32), "small": np.ones(3, np.float32), "running_mean": np.ones(3, np.float32)}


def results(accel=1e-4, small_gradient=1e-2, small_change=1.0):
    gradient = {"large": np.full(100, 1.0), "small": np.full(3, small_gradient)}
    state = {"large": np.full(100, 1e-4), "small": np.full(3, 1e-4 * small_change), "running_mean": np.full(3, 1e-4)}
    updates = Updates(np.ones((3, 5)), np.ones(3), np.ones(3), gradient, state, state)
    return Results({"accel": np.array([0, accel])}, {"positions": np.ones(3)}, updates)


def failures(theirs, ours, *nudged_runs):
    rows = judge(theirs, ours, nudged_runs, Rounding.of(START, theirs, nudged_runs) if nudged_runs else Rounding())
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


def test_a_change_within_the_weights_own_rounding_is_no_mismatch_but_one_past_it_is():
    theirs, unit = results(small_change=0), np.spacing(np.float32(1)) / 1e-4
    assert failures(theirs, results(small_change=3 * unit), theirs) == {}
    expected = {"parameter_changes": "mismatch", "ema_changes": "mismatch"}
    assert failures(theirs, results(small_change=8 * unit), theirs) == expected


def test_a_gradient_that_rounding_decides_is_held_to_the_typical_tensor():
    theirs, resampled = results(small_gradient=1e-5), results(small_gradient=2e-5)
    ours = results(small_gradient=-5e-5, small_change=-1)
    assert failures(theirs, ours, resampled) == {}
    assert failures(theirs, ours, theirs).keys() == {"first_gradient", "parameter_changes", "ema_changes"}
    assert failures(theirs, results(small_gradient=1e-2), resampled) == {"first_gradient": "mismatch"}


def test_chaos_is_not_called_agreement():
    assert failures(results(1.0), results(1.1), results(1.5)) == {"accel": "inconclusive"}


def test_nudges_are_small_and_opposite_and_spare_indices():
    arrays = {"values": np.ones(1000, np.float32), "indices": np.arange(5)}
    up, down = nudged(arrays, 1), nudged(arrays, -1)
    assert NUDGE / 2 < np.abs(up["values"] - 1).max() <= NUDGE
    assert np.abs(up["values"] + down["values"] - 2).max() < NUDGE / 8
    assert up["indices"] is arrays["indices"]
