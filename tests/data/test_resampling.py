import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax.data.importing.resampling import Clock, Samples, resample, usual_rate

RATES = st.sampled_from([30, 50, 100, 120, 148, 240, 360])


def bounce(times, impact):
    since = times[:, None] - impact
    return since * [1, 0, 0] + (np.where(since < 0, -3, 1.5) * since - 5 * since**2) * [0, 0, 1]


@given(st.integers(0, 999), RATES, st.floats(0, 0.3), st.floats(0, 0.3))
def test_the_nominal_rate_survives_jitter_and_lost_frames(seed, rate, jitter, lost):
    random = np.random.default_rng(seed)
    frames = np.flatnonzero(random.random(300) >= lost)
    clock = Clock.of(7 + (frames + random.uniform(-jitter, jitter, len(frames))) / rate)
    assert clock.nominal == rate
    np.testing.assert_array_equal(clock.frames, frames - frames[0])


def test_rates_behind_rounded_drifting_or_unsteady_times():
    assert Clock.of(np.arange(999) * 1001 / 30000).nominal == 30 / 1.001
    assert [Clock.of(np.round(np.arange(999) / rate, 3)).nominal for rate in (360, 480)] == [360, 480]
    assert Clock.of(np.arange(999) / 62.5).nominal == 62.5
    assert Clock.of(np.arange(50000) / 100.003).nominal == 100
    assert Clock.of(np.cumsum(np.random.default_rng(0).uniform(0.005, 0.015, 999))).nominal == 100


def test_short_takes_give_their_rate_together():
    times = (np.arange(20) + np.random.default_rng(0).uniform(-0.15, 0.15, (40, 20))) / 148
    assert {Clock.of(own).nominal for own in times} >= {148, 150}
    assert usual_rate([Samples(own, None, None, None) for own in times]) == 148


@given(st.integers(0, 999), st.floats(0.1, 0.3), st.floats(0.02, 0.3), st.integers(0, 3))
def test_a_bounce_is_exact_even_if_its_frames_are_lost(seed, impact, jitter, lost):
    frames = np.arange(41) + np.pad(np.random.default_rng(seed).uniform(-jitter, jitter, 39), 1)
    times = np.delete(frames, int(100 * impact) + np.arange(lost)) / 100
    samples = Samples(times, bounce(times, impact), np.eye(4)[np.zeros(len(times), int)], np.arange(len(times)))
    positions, _ = resample([samples], 100)
    np.testing.assert_allclose(positions[:, 0], bounce(np.arange(41) / 100, impact), atol=1e-5)
