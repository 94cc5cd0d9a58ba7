import functools

import numpy as np
import pytest

import rigidformer_jax as rf
from experiments import laws, plan_pushes
from experiments.laws import LAWS, Bench, Setting

# The corners of the stated range. Fine steps of large bodies are many, so only the short laws take them.
SETTINGS = [
    Setting(0.01, 9.81, 1, 24),
    Setting(0.37, 3.7, 1, 30),
    Setting(0.02, 24.8, 1, 1000),
    Setting(10, 24.8, 1, 24),
]
FINEST = Setting(10, 9.81, 1, 1000)
hybrid = functools.cache(lambda: rf.load("hybrid"))


@pytest.mark.parametrize("law", LAWS.values(), ids=lambda law: law.__name__)
def test_hybrid_holds_the_law_at_every_size_gravity_and_step(law):
    errors = {str(setting): law(Bench(hybrid(), setting)) for setting in SETTINGS}
    assert np.max(list(errors.values())) <= 1, errors


@pytest.mark.parametrize("law", [laws.free_flight, laws.collision, laws.wall], ids=lambda law: law.__name__)
def test_hybrid_holds_the_law_where_a_step_is_near_rounding(law):
    assert law(Bench(hybrid(), FINEST)) <= 1


def test_the_table_tells_holding_from_failing_and_from_refusing():
    pytest.importorskip("pybullet")
    assert laws.verdict(None, laws.slide, SETTINGS[:2]).startswith("2 of 2")
    assert laws.verdict(None, lambda bench: 30 * bench.setting.size, SETTINGS[:2]) == "1 of 2; 11"
    assert laws.verdict(rf.load("compact"), laws.ramp, laws.SETTINGS[:1]) == "refused"


def test_planned_pushes_move_the_box_alike_in_pybullet():
    pytest.importorskip("pybullet")
    target = np.array([0.25, 0.12, 0.7])
    planned, paths = plan_pushes.plan_pushes(target, samples=3, rounds=1)
    assert np.linalg.norm(planned[:2]) > 0.05
    np.testing.assert_allclose((plan_pushes.replay(paths) - planned) * [1, 1, 0.15], 0, atol=0.015)
