import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from rigidformer_jax.geometry.closest import closest_points

CUBE = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
compiled = jax.jit(closest_points)


def closest(first, second):
    return jax.tree.map(lambda x: x[0], compiled(*(np.resize(x, (1, 64, 3)) for x in (first, second))))


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([0.1, 1.0, 3.0]))
def test_distances_are_those_of_an_exact_solver(seed, scale):
    random = np.random.default_rng(seed)
    first, second = random.uniform(-0.5, 0.5, (2, 20, 3)) + [[[0, 0, 0]], [[1.05, 0.3, -0.2]]]
    weights = nnls(np.block([[first.T, -second.T], [1e3 * np.repeat(np.eye(2), 20, axis=1)]]), [0, 0, 0, 1e3, 1e3])[0]
    between = weights[:20] @ first - weights[20:] @ second
    result = closest(scale * first, scale * second)
    assert result.distance == pytest.approx(scale * np.linalg.norm(between), abs=1e-3 * scale)
    assert result.normal @ between / np.linalg.norm(between) > 0.999


@pytest.mark.parametrize("gap", [0.002, -0.01])
def test_a_small_cube_on_a_large_one_touches_with_its_whole_face(gap):
    result = closest(0.2 * CUBE + [0.1, 0.2, 0.6 + gap], CUBE)
    assert result.distance == pytest.approx(gap, abs=2e-4)
    np.testing.assert_allclose(result.normal, [0, 0, 1], atol=1e-3)
    np.testing.assert_allclose(result.point, [0.1, 0.2, 0.5 + gap], atol=0.02)
    np.testing.assert_allclose(result.patch_spread, np.diag([0.01, 0.01, 0]), atol=1e-3)
