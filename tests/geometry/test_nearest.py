import jax
import numpy as np
import pytest
from scipy.spatial import KDTree

from rigidformer_jax.geometry.nearest import to_nearest
from rigidformer_jax.networks.rigidformer.tiles import lay_tiles
from rigidformer_jax.world.capacity import Sizes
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
