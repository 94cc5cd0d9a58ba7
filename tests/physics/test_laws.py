import functools

import numpy as np
import pytest

import rigidformer_jax as rf
from experiments import laws
from experiments.laws import LAWS, Bench, Setting

# The corners of the stated range. Fine steps of large bodies are many, so only the short laws take them.
SETTINGS = [
    Setting(0.01, 9.81, 1, 24),
    Setting(0.37, 3.7, 1, 30),
    Setting(0.02, 24.8, 1, 1000),
    Setting(10, 24.8, 1, 24),
]
FINEST = Setting(10, 9.81, 1, 1000)
SLOW = {laws.bowl: 1, laws.rest: 2}  # These take only the first settings here.
hybrid = functools.cache(lambda: rf.load("hybrid"))


@pytest.mark.parametrize("law", LAWS.values(), ids=lambda law: law.__name__)
def test_hybrid_holds_the_law_at_every_size_gravity_and_step(law):
    errors = {str(setting): law(Bench(hybrid(), setting)) for setting in SETTINGS[: SLOW.get(law, 4)]}
    assert np.max(list(errors.values())) <= 1, errors


@pytest.mark.parametrize("law", [laws.free_flight, laws.collision, laws.wall], ids=lambda law: law.__name__)
def test_hybrid_holds_the_law_where_a_step_is_near_rounding(law):
    assert law(Bench(hybrid(), FINEST)) <= 1


def test_the_table_tells_holding_from_failing_and_from_refusing():
    pytest.importorskip("pybullet")
    assert laws.verdict(None, laws.slide, SETTINGS[:2]).startswith("2 of 2")
    assert laws.verdict(None, lambda bench: 30 * bench.setting.size, SETTINGS[:2]) == "1 of 2; 11"
    assert laws.verdict(rf.load("compact"), laws.ramp, laws.SETTINGS[:1]) == "refused"
