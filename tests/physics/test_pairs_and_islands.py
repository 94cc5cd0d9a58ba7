import itertools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rigidformer_jax.physics.broad_phase import Boxes, find_pairs
from rigidformer_jax.physics.islands import BatchShape, Islands, find_islands, most_batches

find_pairs, find_islands = jax.jit(find_pairs, static_argnames="capacity"), jax.jit(find_islands, static_argnums=(3, 4))
batch_of = jax.jit(Islands.batch, static_argnums=2)
SHAPES = (BatchShape(1, 4, 4), BatchShape(4, 2, 8), BatchShape(8, 1, 16))


@given(seed=st.integers(0, 2**16), width=st.sampled_from([0.3, 2, 6]))
def test_the_sweep_finds_just_the_boxes_that_meet_or_says_that_it_had_no_room(seed, width):
    random, count = np.random.default_rng(seed), 40
    sizes = random.uniform(0, width, (count, 3)), random.uniform(0.1, 0.6, (count, 3)), np.zeros((count, 3))
    boxes = Boxes(*sizes, random.integers(-1, 2, count), random.integers(0, 30, count))
    expected = {
        (a, b)
        for a, b in itertools.combinations(range(count), 2)
        if boxes.scene[a] == boxes.scene[b] >= 0
        and boxes.group[a] != boxes.group[b]
        and (abs(boxes.centre[a] - boxes.centre[b]) <= boxes.half_extents[[a, b]].sum(axis=0)).all()
    }
    swept = jax.device_get(find_pairs(boxes, capacity=100))
    pairs = {tuple(sorted(pair)) for pair in swept.parts[: swept.found].tolist()}
    assert swept.found == len(expected)
    assert pairs <= expected
    assert len(pairs) == min(100, len(expected))
    assert all(swept.dropped[[a, b]].any() for a, b in expected - pairs)


@given(seed=st.integers(0, 2**16), linked=st.sampled_from([0.1, 0.3, 0.9]))
def test_batches_hold_each_island_whole_and_once(seed, linked):
    random, bodies, count = np.random.default_rng(seed), 24, 30
    pairs = np.array([random.choice(bodies, 2, replace=False) for _ in range(count)])
    free = np.stack([random.uniform(size=count) < linked, np.ones(count, bool)], axis=1)
    links = pairs[free[:, 0]]
    labels = connected_components(coo_array((np.ones(len(links)), tuple(links.T)), (bodies, bodies)), directed=False)[1]
    islands = find_islands(pairs, free, np.ones(count, bool), bodies, SHAPES)

    first, seen, batches = 0, [], 0
    while first < islands.solved:
        shape = SHAPES[islands.shape[first]]
        batch = jax.device_get(batch_of(islands, first, shape))
        real = batch.island < shape.islands
        own = batch.manifolds[real]
        assert (batch.bodies[batch.places[real][free[own]]] == pairs[own][free[own]]).all()
        for members in batch.bodies.reshape(shape.islands, -1)[: batch.end - first]:
            assert sorted(members[members < bodies]) == np.flatnonzero(labels == labels[members[0]]).tolist()
        first, seen, batches = int(batch.end), seen + own.tolist(), batches + 1
    too_large = (np.bincount(labels)[labels] > 8) | (np.bincount(labels[pairs[:, 1]], minlength=bodies)[labels] > 16)
    assert (islands.too_large == too_large).all()
    assert sorted(seen) == np.flatnonzero(~too_large[pairs[:, 1]]).tolist()
    assert batches <= most_batches(SHAPES, bodies, count)
