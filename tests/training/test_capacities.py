import itertools
import threading
from unittest import mock

import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.training import prefetcher as prefetcher_module
from rigidformer_jax.training.prefetcher import plan_capacities
from rigidformer_jax.training.recipe import make_batches
from rigidformer_jax.world.capacity import needed
from tests import recordings


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    cloud = Mesh(np.random.default_rng(0).normal(size=(300, 3)))
    shapes = [("cube", "cloud", "sphere", "cloud", "cloud", "cube")[: 1 + seed % 6] for seed in range(12)]
    scenes = {"train": [recordings.falling(seed, shape=shape, frames=200) for seed, shape in enumerate(shapes)]}
    meshes = recordings.MESHES | {"cloud": cloud}
    folder = recordings.write_dataset(tmp_path_factory.mktemp("own"), scenes=scenes, meshes=meshes)
    return make_batches(presets.movi_b(), [rf.open_dataset(folder, split="train")])


def test_the_first_capacity_holds_most_batches_and_the_last_holds_the_worst(batches):
    sampler, packer = batches
    capacities = plan_capacities(*batches, devices=4, most=3)
    assert len(capacities) == 3

    def holds(capacity, windows):
        return capacity.holds(needed(packer.sizes_of(windows), capacity.groups, capacity.scenes_per_group))

    def only(scene):
        return packer.tracks.windows(np.full(32, scene), np.zeros(32, int), np.ones(32, int), frames=3)

    drawn = [sampler.draw(update).split(4) for update in range(100)]
    assert np.mean([all(holds(capacities[0], shard) for shard in batch) for batch in drawn]) > 0.7
    assert all(holds(capacities[-1], only(scene)) for scene in range(12))
    assert not holds(capacities[1], only(5))


def test_shares_of_an_uneven_batch_are_the_same_windows(batches):
    draw = batches[0].draw(3)
    parts = draw.split(4)
    assert [len(part.scene) for part in parts] == [32, 32, 31, 31]
    np.testing.assert_equal([np.concatenate(field) for field in zip(*parts, strict=True)], list(draw))


@pytest.mark.parametrize("updates", [range(1), range(60)], ids=["one update", "many"])
def test_a_run_compiles_once_each_capacity_that_it_needs_and_no_other(batches, updates):
    devices = mock.Mock(count=4, local=[0], compile=lambda tiles: tiles)
    lowered = []
    devices.lower = lambda shard: lowered.append(shard) or len(shard.template)
    prefetcher = prefetcher_module.Prefetcher(*batches, plan_capacities(*batches, devices=4, most=3), devices, updates)
    prefetcher.compile_ahead()
    ahead = len(lowered)
    used = {capacity for capacity, _ in prefetcher.batches()}
    assert all(prefetcher.program(capacity) == capacity.tiles for capacity in used)
    assert ahead == len(lowered) == len(used) == min(len(updates), 2)


def test_the_first_update_waits_only_for_its_own_program(batches, monkeypatch):
    second_began, second_may_end = threading.Event(), threading.Event()

    def compile_update(number):
        if number:
            second_began.set()
        return (second_may_end if number else second_began).wait(10)

    monkeypatch.setattr(prefetcher_module, "_SECONDS_FROM_CACHE", 0)
    devices = mock.Mock(count=4, local=[0], lower=mock.Mock(side_effect=itertools.count()), compile=compile_update)
    capacities = plan_capacities(*batches, devices=4, most=3)
    prefetcher = prefetcher_module.Prefetcher(*batches, capacities, devices, range(60))
    prefetcher.wait_until_ready()
    second_may_end.set()
    assert all(program.result() for program in prefetcher.compile_ahead())
