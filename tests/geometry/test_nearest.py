import jax
import numpy as np
import pytest
from rigidformer_jax.world.placement import place
from scipy.spatial import KDTree

from rigidformer_jax.geometry.nearest import to_nearest
from rigidformer_jax.world.capacity import Sizes, shared_capacity
from rigidformer_jax.world.segments import starts


@pytest.mark.parametrize("written_for", ["cpu", "gpu"])
def test_each_point_finds_the_nearest_of_its_scenes_other_bodies_even_far_from_the_origin(written_for, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: written_for)
    sizes = Sizes(np.array([3, 2]), np.array([700, 5, 64, 65, 130]))
    points = (300 + np.random.default_rng(0).normal(size=(sizes.points.sum(), 3))).astype(np.float32)
    placement = place(sizes, np.array([1, 1]), shared_capacity(sizes))
    tiles = placement.in_tiles(points, starts(sizes.points))
    vectors = jax.jit(lambda *arguments: to_nearest(*arguments))(tiles, placement.layout.pairs)
    body = np.repeat(np.arange(5), sizes.points)
    for tile, own in enumerate(placement.body[: sizes.tiles.sum()]):
        others = points[(sizes.scene[body] == sizes.scene[own]) & (body != own)]
        np.testing.assert_array_equal(vectors[tile], others[KDTree(others).query(tiles[tile])[1]] - tiles[tile])
