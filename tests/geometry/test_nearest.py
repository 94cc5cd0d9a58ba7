from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from rigidformer_jax.geometry import nearest
from rigidformer_jax.geometry.nearest import to_nearest
from rigidformer_jax.networks.rigidformer import tiles as tiles_module
from rigidformer_jax.networks.rigidformer.tiles import lay_tiles
from rigidformer_jax.world.capacity import Capacity, Sizes
from rigidformer_jax.world.layout import Placement
from rigidformer_jax.world.segments import starts
from tests.world.test_placement import laid_out


@pytest.mark.parametrize("written_for", ["cpu", "gpu"])
def test_each_point_finds_the_nearest_of_its_scenes_other_bodies_even_far_from_the_origin(written_for, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: written_for)
    sizes = Sizes(np.array([3, 2]), np.array([700, 5, 64, 65, 130]))
    points = (300 + np.random.default_rng(0).normal(size=(sizes.points.sum(), 3))).astype(np.float32)
    laid, source = lay_tiles(laid_out(sizes)[0], starts(sizes.points))
    tiles = points[source]
    vectors = jax.jit(lambda *arguments: to_nearest(*arguments))(tiles, laid.pairs)
    body = np.repeat(np.arange(5), sizes.points)
    for tile, own in enumerate(np.repeat(np.arange(5), sizes.tiles)):
        others = points[(sizes.scene[body] == sizes.scene[own]) & (body != own)]
        np.testing.assert_array_equal(vectors[tile], others[KDTree(others).query(tiles[tile])[1]] - tiles[tile])


# Bodies of several tiles, and bodies that are one tile each, with spare tiles between the scenes.
ROOMS = {150: Capacity(2, 2, 12, 48, 3, 18, 900), 64: Capacity(2, 2, 12, 24, 1, 5, 120)}
SEARCH = jax.jit(jax.vmap(to_nearest, (0, None)))


@settings(max_examples=60)
@given(
    most=st.sampled_from(list(ROOMS)),
    bodies=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    spacing=st.sampled_from([0, 3, 12, 100]),
    seed=st.integers(0, 10**6),
)
def test_the_pruned_search_finds_what_brute_force_does_even_among_ties(most, bodies, spacing, seed):
    random = np.random.default_rng(seed)
    sizes = Sizes(np.array(bodies), random.integers(4, most + 1, sum(bodies)))
    placement = Placement.of(sizes, np.ones(len(bodies)), ROOMS[most])
    with mock.patch.object(tiles_module, "prunes_search", lambda _: True):
        laid, source = lay_tiles(placement, starts(sizes.points))
    # Whole numbers make every distance exact, and many of them equal.
    body = np.repeat(np.arange(sum(bodies)), sizes.points)
    extent, centre = random.integers(1, 9, (sum(bodies), 3)), spacing * random.integers(3, size=(2, sum(bodies), 3))
    frames = (300 + centre[:, body] + random.integers(extent[body])).astype(np.float32)[:, source]
    with mock.patch.object(nearest, "_BUNDLES_PER_TILE", 1):
        found = np.asarray(SEARCH(frames, laid.pairs))

    owner = np.where(laid.rank[:, 0] < sizes.points.max(), body[source[:, 0]], -1)
    scene = np.append(sizes.scene, -1)[owner]
    for points, vectors in zip(frames, found, strict=True):
        for tile in np.flatnonzero(~laid.alone):
            others = points[(scene == scene[tile]) & (owner != owner[tile])].reshape(-1, 3)
            first = cdist(points[tile], others, "sqeuclidean").argmin(axis=1)
            np.testing.assert_array_equal(vectors[tile], others[first] - points[tile])
    assert np.isfinite(found).all()


def test_a_large_scene_lists_no_pairs_and_still_has_a_gradient():
    sizes = Sizes(np.array([2000]), np.full(2000, 64))
    laid, source = lay_tiles(laid_out(sizes)[0], starts(sizes.points))
    assert sum(x.size for x in laid.pairs) <= 4 * len(source)
    gradient = jax.eval_shape(jax.grad(lambda x: to_nearest(x, laid.pairs).sum()), np.zeros((*source.shape, 3)))
    assert gradient.shape == (*source.shape, 3)
