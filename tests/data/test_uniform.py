import dataclasses

import jax
import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.data.sampling.packing import PointPacker
from rigidformer_jax.data.sampling.samplers import UniformSampler, UniformSettings
from rigidformer_jax.data.sampling.tracks import Tracks
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.world.capacity import Capacity
from rigidformer_jax.world.packed import pack
from tests import recordings

SETTINGS = UniformSettings(**{key: value for key, value in presets.movi_a().windows.items() if key != "sampler"})
observed = jax.jit(lambda world, states: world.shapes.observe(world, states))
ONE = Capacity(1, 1, 3, 3, 1, 2, 6)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    def near_origin(scene):
        return dataclasses.replace(scene, positions=scene.positions - np.float32([27, 27, 0]))

    scenes = [near_origin(recordings.falling(seed, shape=("cube", "sphere", "cube"), frames=480)) for seed in range(4)]
    return rf.open_dataset(
        recordings.write_dataset(tmp_path_factory.mktemp("own"), scenes={"train": scenes}), split="train"
    )


def test_draws_follow_the_authors_recipe(dataset):
    sampler = UniformSampler(Tracks([dataset]), SETTINGS, batch_size=157, seed=0)
    assert sampler.updates_per_epoch == 4 * 471 // 157
    scene, start, stride, bodies, *_, angle = map(np.concatenate, zip(*map(sampler.draw, range(240)), strict=True))
    np.testing.assert_array_equal(np.bincount(scene[: 4 * 471]), [471] * 4)
    assert not np.array_equal(scene[:157], scene[4 * 471 :][:157])
    for value, share, last in ((1, 0.34, 472), (5, 0.33, 444), (10, 0.33, 409)):
        assert np.mean(stride == value) == pytest.approx(share, abs=0.01)
        assert (start[stride == value].min(), start[stride == value].max()) == (2, last)
    np.testing.assert_allclose(np.unique(np.degrees(angle).round(6)), np.arange(0, 360, 5))
    assert np.mean(angle > 0) == pytest.approx(0.5, abs=0.01)
    # One permutation in six leaves three bodies as they were.
    assert np.mean((np.diff(bodies) != 1).any(axis=1)) == pytest.approx(0.5 * 5 / 6, abs=0.01)


def test_a_draw_depends_on_the_seed_and_the_update_alone(dataset):
    first, again, other = (UniformSampler(Tracks([dataset]), SETTINGS, batch_size=8, seed=seed) for seed in (0, 0, 1))
    first.draw(900)
    np.testing.assert_equal(first.draw(5), again.draw(5))
    assert not np.array_equal(first.draw(5).start, other.draw(5).start)


def test_packed_windows_are_the_datasets_own_turned_and_permuted(dataset):
    sampler = UniformSampler(Tracks([dataset]), SETTINGS, batch_size=8, seed=0)
    assert sampler.draw(0).angle.any()
    assert (np.diff(sampler.draw(0).bodies) != 1).any()
    for draw in sampler.draw(0).split(8):
        world, states = jax.jit(lambda windows: windows.unpack())(PointPacker(Tracks([dataset])).pack(draw, ONE))
        window = dataset.window(f"movi_{draw.scene[0]}", start=draw.start[0], frames=8, stride=draw.stride[0])
        (expected, true_states, _), order = pack(as_batch(window).scenes, Points, capacity=ONE), draw.bodies[0] % 3
        cos, sin = np.cos(draw.angle[0]), np.sin(draw.angle[0])
        turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        for ours, theirs in zip(observed(world, states), observed(expected, true_states), strict=True):
            np.testing.assert_allclose(ours, theirs[:, order] @ turn, atol=1e-5)
        np.testing.assert_allclose(world.shapes.reference, expected.shapes.reference[order] @ turn, atol=1e-5)
        for name in ("mass", "friction", "restitution"):
            np.testing.assert_array_equal(getattr(world, name), getattr(expected, name)[order])
        np.testing.assert_array_equal(world.layout.stride, expected.layout.stride)
