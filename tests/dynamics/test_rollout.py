"""What a rollout depends on, and what it does not, for both networks."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from porting.stages import GivenWindows
from rigidformer_jax.dynamics import rollout as rollout_module
from rigidformer_jax.dynamics.chunks import CHUNK, _compiled_chunk
from rigidformer_jax.networks.rigidformer.points import point_inputs
from rigidformer_jax.scene.batch import as_batch
from tests import golden
from tests.models import converted
from tests.scenes import MATERIAL, tumbling

ROUNDING = {"rtol": 0, "atol": 1e-4}


@pytest.fixture(params=["released", "compact"])
def model(request):
    return converted() if request.param == "released" else rf.load("compact")


@pytest.fixture
def paths():
    """Three bodies that are about to hit each other and the floor."""
    first, second, third = tumbling(3, (30, 12, 50))
    closing = np.arange(4)[:, None, None] * [0.02, 0, 0.01]
    return [first - [0, 0, 0.57], second - [0.35, 0, 0.5] - closing, third]


def points(model, paths, frames=16):
    return rf.rollout(model, rf.Scene.from_points(paths, **MATERIAL), frames)["obj_positions"][0]


def test_padding_does_not_matter_even_in_between_and_with_nan():
    fields = {name: value[1:2] for name, value in golden.case("inputs", "mixed").items()}
    expected = rf.rollout(converted(), fields, 12, 4)["obj_positions"]

    def spread(array, axes, fill):
        for axis in axes:
            array = np.insert(array, np.arange(array.shape[axis]), fill, axis=axis)
        return array

    holes = np.where(fields["valid_vtx_mask"][..., None], fields["obj_positions"], np.nan)
    padded = fields | {
        "obj_positions": spread(holes, (2, 3), np.nan),
        "ref_obj_positions": spread(fields["ref_obj_positions"], (1, 2), np.nan),
        "valid_obj_mask": spread(fields["valid_obj_mask"], (1,), False),
        "valid_vtx_mask": spread(fields["valid_vtx_mask"], (2, 3), False),
        "vtx_rank": spread(fields["vtx_rank"], (1, 2), -7),
        "anchor_idx": spread(2 * fields["anchor_idx"] + 1, (1,), 999),
        "phys_params": spread(fields["phys_params"], (1,), np.nan),
    }
    result = rf.rollout(converted(), padded, 12, 4)["obj_positions"]
    np.testing.assert_array_equal(result[:, :, 1::2, 1::2], expected)
    assert not result[:, :, ::2].any()


def test_the_order_of_bodies_and_of_points_does_not_matter(model, paths):
    expected, random = points(model, paths), np.random.default_rng(0)
    orders = [random.permutation(path.shape[1]) for path in paths]
    result = points(model, [paths[body][:, orders[body]] for body in (2, 0, 1)])
    for slot, body in enumerate((2, 0, 1)):
        np.testing.assert_allclose(result[:, slot, : len(orders[body])], expected[:, body, orders[body]], **ROUNDING)


def test_other_scenes_of_the_batch_do_not_matter(model, paths):
    others = [rf.Scene.from_points(tumbling(seed, (200, 9)[: 1 + seed % 2]), stride=5, **MATERIAL) for seed in range(4)]
    result = rf.rollout(model, [*others, rf.Scene.from_points(paths, **MATERIAL)], 16)["obj_positions"]
    np.testing.assert_allclose(result[-1, :, :3, :50], points(model, paths), **ROUNDING)


def test_a_batch_too_large_for_one_program_comes_back_in_order(monkeypatch):
    scenes = [rf.Scene.from_points(tumbling(seed, (20, 30, 10)), **MATERIAL) for seed in range(3)]
    monkeypatch.setattr(rollout_module, "_MOST_TILES", 3)
    together = rf.rollout(converted(), scenes, 8)["obj_positions"]
    for result, scene in zip(together, scenes, strict=True):
        np.testing.assert_array_equal(result, rf.rollout(converted(), scene, 8)["obj_positions"][0])


def test_a_scene_300_m_away_moves_as_it_does_at_the_origin(model, paths):
    shift = np.array([300.37, -299.1, 0])
    result = points(model, [path + shift for path in paths], 100)
    np.testing.assert_allclose(result[:, :, :12] - shift, points(model, paths, 100)[:, :, :12], rtol=0, atol=1e-6)


def test_bodies_stay_rigid_and_on_the_floor_for_480_frames(model, paths):
    result = points(model, paths, 480)
    for slot, path in enumerate(paths):
        own = result[:, slot, : path.shape[1]]
        np.testing.assert_array_equal(own[:4], path)
        assert max(np.abs(pdist(frame) - pdist(path[0])).max() for frame in own) < 1e-6
        assert own[..., 2].min() > -0.01 - 1e-5
        assert np.abs(own[-1] - own[3]).max() > 0.01


def test_poses_carry_the_points(model, paths):
    trajectory = rf.rollout(model, rf.Scene.from_points(paths, **MATERIAL), 40)
    turns = Rotation.from_quat(trajectory["quaternions"][0, :, 0], scalar_first=True).as_matrix()
    posed = (paths[0][0] - paths[0][0].mean(axis=0)) @ turns.mT + trajectory["positions"][0, :, :1]
    np.testing.assert_allclose(posed, trajectory["obj_positions"][0, :, 0, :30], atol=1e-5)


def test_one_body_alone_sees_only_the_floor(paths):
    # Higher than the body is wide, so that its own points and the padding at the origin are wrong answers.
    scene = rf.Scene.from_points([np.float32(paths[0] + [0, 0, 2])], **MATERIAL)
    (world, states), placement = GivenWindows.of(as_batch(scene.cut(slice(3))))
    (to_obstacle,), *_, positions = jax.jit(point_inputs)(world, states.at(slice(1)))
    tiles = world.shapes.tiles.of_body[placement.slot[0]]
    np.testing.assert_array_equal(to_obstacle[tiles], positions[0, tiles] * np.array([0, 0, -1]))


def test_another_length_or_a_similar_scene_compiles_nothing(paths):
    short = points(converted(), paths, 9)
    programs = _compiled_chunk()._cache_size()
    assert programs > 0
    np.testing.assert_array_equal(points(converted(), paths, 70)[:9], short)
    points(converted(), tumbling(1, (64, 8, 9, 10, 11)), 30)
    assert _compiled_chunk()._cache_size() == programs


def test_a_rollout_goes_on_across_chunks_as_it_would_from_its_own_frames(paths):
    apart = [path + [3 * index, 0, 2] for index, path in enumerate(paths)]
    whole, cut = points(converted(), apart, 4 + CHUNK + 4), 4 + CHUNK - 4
    again = points(converted(), [whole[:cut, slot, : path.shape[1]] for slot, path in enumerate(paths)], len(whole))
    assert np.abs(whole[-1] - whole[-2]).max() > 10 * ROUNDING["atol"]
    np.testing.assert_allclose(again, whole, **ROUNDING)


def test_only_three_fields_are_required(paths):
    fields = {"obj_positions": np.stack([path[:, :12] for path in paths], axis=1)[None], "skip_step_size": [1]}
    (scene,) = as_batch(fields | {"phys_params": [[list(MATERIAL.values())] * 3]}).scenes
    result = rf.rollout(converted(), scene, 16)["obj_positions"][0]
    np.testing.assert_array_equal(result, points(converted(), [path[:, :12] for path in paths]))


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"stride": 2}, (10,), "its stride is 2, but the weights were trained for 1, 5, 10"),
        ({"frame_rate": 30}, (10,), "its frame rate is 30 Hz, but the weights were trained for 240 Hz"),
        ({}, (10, 1), "at least 2 frames"),
        ({}, (10, 6), "it has 4 frames, fewer than the 6"),
        ({}, (4,), "include the 4 given"),
        ({}, (10**7,), "frames are past the limit"),
        ({}, (10.5,), "whole numbers"),
    ],
)
def test_what_the_weights_cannot_do_is_refused(paths, options, arguments, message):
    with pytest.raises(rf.InputError, match=message):
        rf.rollout(converted(), rf.Scene.from_points(paths, **MATERIAL, **options), *arguments)


def test_a_rollout_that_is_not_finite_is_an_error(paths):
    with pytest.raises(rf.InputError, match="not finite from frame 4"):
        points(jax.tree.map(lambda weights: 1e30 * weights, converted()), paths)
