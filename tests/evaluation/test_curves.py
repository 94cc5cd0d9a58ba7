import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import stats

from rigidformer_jax.evaluation.curves import curve_of

VALUES = st.one_of(st.just(np.nan), st.integers(0, 10**6).map(lambda count: count / 1000))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=7), elements=VALUES, fill=st.nothing()))
def test_each_frame_has_the_statistics_of_the_scenes_that_reach_it(values):
    curve = curve_of(5 * np.arange(len(values)), values)
    for step, row in enumerate(values):
        row, point = row[~np.isnan(row)], curve.at(5 * step)
        assert (point.pop("frame"), point.pop("scenes")) == (5 * step, len(row))
        if len(row) < 2:
            assert list(point.values()) == [row[0] if len(row) else None, *[None] * 5]
            continue
        low, high = row.mean() + stats.sem(row) * np.array(stats.t.interval(0.95, len(row) - 1))
        expected = [row.mean(), row.std(ddof=1), *np.percentile(row, [25, 75]), max(low, 0), high]
        np.testing.assert_allclose(list(point.values()), expected, atol=1e-9)
