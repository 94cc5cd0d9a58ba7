import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax.networks.rigidformer.tiles import lay_tiles
from rigidformer_jax.world.capacity import TILE, Sizes, needed, shared_capacity
from rigidformer_jax.world.layout import Placement
from rigidformer_jax.world.segments import starts

BATCHES = st.sampled_from([64, 400]).flatmap(
    lambda most: st.lists(st.lists(st.integers(4, most), min_size=1, max_size=12), min_size=1, max_size=14)
)


def sizes_of(batch):
    return Sizes(np.array([len(scene) for scene in batch]), np.concatenate(batch))


def laid_out(sizes):
    placement = Placement.of(sizes, np.ones(len(sizes.bodies), int), shared_capacity(sizes))
    return placement, lay_tiles(placement, starts(sizes.points))[0]


@given(BATCHES)
def test_every_point_has_one_place_and_subsets_lead_each_tile(batch):
    sizes = sizes_of(batch)
    capacity = shared_capacity(sizes)
    assert capacity.holds(needed(sizes, capacity.groups, capacity.scenes_per_group))
    placement, first = Placement.of(sizes, 1 + np.arange(len(batch)), capacity), starts(sizes.points)
    layout, (laid, numbers) = placement.layout, lay_tiles(placement, first)
    assert np.sum(laid.rank < laid.counts[laid.owner, None]) == sizes.points.sum()
    for body, slot in enumerate(placement.slot):
        tiles, count = laid.of_body[slot, : sizes.tiles[body]], sizes.points[body]
        rank, own = laid.rank[tiles], numbers[tiles] - first[body]
        assert set(own.ravel()) == set(range(count))
        np.testing.assert_array_equal(own[rank < count], rank[rank < count])
        np.testing.assert_array_equal(numbers.ravel()[laid.anchors[slot]], first[body] + np.arange(4))
        assert all(rank[:, TILE >> level :].min() >= count >> level for level in (1, 2, 3))
        group, place_in_group = divmod(slot, capacity.slots)
        assert layout.stride[group, layout.scene[group, place_in_group]] == 1 + sizes.scene[body]


@given(BATCHES)
def test_a_tile_searches_exactly_the_other_bodies_of_its_scene(batch):
    sizes = sizes_of(batch)
    placement, tiles = laid_out(sizes)
    body = np.full(len(tiles.owner), -1)
    for number, slot in enumerate(placement.slot):
        body[tiles.of_body[slot]] = number
    pairs, scene = tiles.pairs, np.append(sizes.scene, -1)[body]
    for tile in np.flatnonzero(scene >= 0):
        expected = np.flatnonzero((scene == scene[tile]) & (body != body[tile]))
        assert tiles.alone[tile] == (len(expected) == 0)
        if len(expected):
            assert set(pairs.partner[pairs.of_tile[tile]]) == set(expected)
            assert set(pairs.query[pairs.of_tile[tile]]) == {tile}


def test_scenes_of_similar_size_share_a_capacity():
    assert len({shared_capacity(sizes_of([[51] + [64] * others])) for others in range(8)}) == 1
    assert shared_capacity(sizes_of([[1142, 908, 64, 647]])) == shared_capacity(sizes_of([[682] * 3 + [523, 51]]))


@given(BATCHES)
def test_a_network_that_searches_no_points_gets_the_same_layout_without_pairs(batch):
    paired, unpaired = (laid_out(sizes)[1] for sizes in (sizes_of(batch), sizes_of(batch)._replace(paired=False)))
    assert unpaired.pairs.query.size == 1
    np.testing.assert_equal(*(tuple(each._replace(pairs=None, alone=None)) for each in (paired, unpaired)))
