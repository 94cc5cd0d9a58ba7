from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax.geometry.farthest import farthest_point_order

GOLDEN = dict(np.load(Path(__file__).parents[1] / "golden" / "fps.npz"))


def by_definition(points):
    order, distance = [], ((points - points.mean(axis=0)) ** 2).sum(axis=1)
    while left := [i for i in range(len(points)) if i not in order]:
        largest = distance[left].max()
        tied = [i for i in left if distance[i] >= largest - 1e-9 * max(1, largest)]
        order.append(min(tied, key=lambda i: (*points[i], i)))
        distance = ((points[:, None] - points[order]) ** 2).sum(axis=2).min(axis=1)
    return order


@pytest.mark.parametrize("case", [key.removesuffix("_order") for key in GOLDEN if key.endswith("_order")])
def test_matches_the_author(case):
    np.testing.assert_array_equal(farthest_point_order(GOLDEN[f"{case}_points"]), GOLDEN[f"{case}_order"])


@given(seed=st.integers(0, 2**31), n=st.integers(1, 140))
def test_follows_the_definition_on_batches_full_of_ties_and_duplicates(seed, n):
    points = np.random.default_rng(seed).integers(-2, 3, (2, 1, n, 3)).astype(float)
    order = farthest_point_order(points)
    assert order.tolist() == [[by_definition(cloud)] for cloud in points[:, 0]]
    np.testing.assert_array_equal(farthest_point_order(points, n // 2), order[..., : n // 2])


def test_a_batch_too_large_for_one_pass_gives_each_cloud_its_own_order():
    clouds = np.random.default_rng(0).normal(size=(5, 7000, 3))
    np.testing.assert_array_equal(farthest_point_order(clouds, 8), [farthest_point_order(cloud, 8) for cloud in clouds])


@pytest.mark.parametrize(
    ("points", "count"), [(np.ones((3, 3)), 4), (np.ones((5, 2)), 1), (np.full((5, 3), np.nan), 1)]
)
def test_refuses_what_has_no_order(points, count):
    with pytest.raises(ValueError, match="points"):
        farthest_point_order(points, count)
