import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rigidformer_jax as rf
from tests.physics import pairs

EVERY_PAIR = list(itertools.combinations_with_replacement(pairs.KINDS, 2))
SEEDS = st.integers(0, 2**16)
TOLERANCE = 1e-3  # the rim of the exact cylinder is out by 4e-4


def deepest(manifold):
    return manifold.gaps[manifold.real].min()


def apart_along(normal, shapes, rotations, offset):
    sides = zip(shapes, rotations, (1, -1), strict=True)
    return offset @ normal - sum(
        (pairs.core(own) @ turn.T @ normal * sign).max() + own.ball for own, turn, sign in sides
    )


@pytest.mark.parametrize("kinds", EVERY_PAIR, ids="-".join)
@settings(max_examples=10)
@given(
    seed=SEEDS, distance=st.sampled_from([0, 0.003, 0.1, 0.6]), aligned=st.booleans(), order=st.sampled_from([1, -1])
)
def test_the_least_gap_is_the_exact_distance(kinds, seed, distance, aligned, order):
    *posed, distance = pairs.pair(kinds[::order], seed, distance, aligned)
    manifold = pairs.manifold(*posed)
    assert deepest(manifold) == pytest.approx(distance, abs=TOLERANCE)
    assert apart_along(manifold.normal, *posed) == pytest.approx(distance, abs=TOLERANCE)


@pytest.mark.parametrize("kinds", EVERY_PAIR, ids="-".join)
@settings(max_examples=6)
@given(seed=SEEDS, depth=st.sampled_from([0.005, 0.02, 0.08]))
def test_an_overlap_is_a_true_way_out_and_no_longer_than_the_way_in(kinds, seed, depth):
    *posed, shortest = pairs.pair(kinds, seed, -depth)
    manifold = pairs.manifold(*posed)
    assert deepest(manifold) == pytest.approx(apart_along(manifold.normal, *posed), abs=TOLERANCE)
    assert -depth - TOLERANCE < deepest(manifold) < shortest + TOLERANCE


@pytest.mark.parametrize(
    ("upper", "turn", "height", "corners"),
    [
        (rf.Box((0.4, 0.6, 0.2)), np.eye(3), 0.1, [(0.2, -0.3), (0.2, 0.3), (0.5, -0.3), (0.5, 0.3)]),
        (rf.Capsule(0.1, 0.6), [[0, 0, 1], [0, 1, 0], [-1, 0, 0]], 0.1, [(0.1, 0), (0.5, 0)]),
        (rf.Cylinder(0.2, 0.6), [[0, 0, 1], [0, 1, 0], [-1, 0, 0]], 0.2, [(0.1, 0), (0.5, 0)]),
        (rf.Sphere(0.2), np.eye(3), 0.2, [(0.4, 0)]),
    ],
)
def test_a_body_that_overhangs_a_box_touches_it_at_the_corners_of_what_they_share(upper, turn, height, corners):
    shapes = [rf.Box((1, 1, 1)).swept, upper.swept]
    manifold = pairs.manifold(shapes, np.array([np.eye(3), turn], float), np.array([0.4, 0, 0.5 + height]))
    assert sorted(map(tuple, manifold.points[manifold.real, :2].astype(float).round(2) + 0)) == corners
    np.testing.assert_allclose(manifold.gaps[manifold.real], 0, atol=1e-6)
