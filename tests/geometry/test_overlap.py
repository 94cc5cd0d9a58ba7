import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from rigidformer_jax.geometry.overlap import depth_beyond

CUBE = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
SQUARE = CUBE * [1, 1, 0]


def parts(*corners):
    return np.stack([np.resize(own, (64, 3)) for own in corners])


@given(st.integers(0, 9999), st.sampled_from([CUBE, SQUARE, CUBE * [3, 0.01, 0.01]]), st.booleans())
def test_the_depth_is_the_origins_in_the_minkowski_difference(seed, shape, aligned):
    random = np.random.default_rng(seed)
    rotation, other = Rotation.random(2, rng=random)
    first = [rotation.apply(shape) + random.normal(0, 0.3, 3) for _ in range(2)]
    second = (rotation if aligned else other).apply(CUBE)
    expected = max(-ConvexHull((own[:, None] - second).reshape(-1, 3)).equations[:, 3].max() for own in first)
    assert (depth_beyond(parts(*first), parts(second), 1e-3) or 1e-3) == pytest.approx(max(expected, 1e-3), abs=1e-8)


@given(st.integers(0, 9999), st.sampled_from([SQUARE, CUBE * [1, 0, 0]]))
def test_flat_parts_in_one_plane_have_no_depth(seed, shape):
    rotation = Rotation.random(rng=seed)
    first, second = rotation.apply(shape), rotation.apply(shape + [0.2, 0, 0])
    assert depth_beyond(parts(first), parts(second), 1e-3) is None
