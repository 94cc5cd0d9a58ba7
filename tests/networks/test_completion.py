import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.networks.completion.network import chamfer_terms
from tests.views import EYE, untrained

CENTRE = np.array([1.0, 2, 2])
PROPERTIES = {"mass": 1, "friction": 0.5, "restitution": 0.5}


def ball(count=600, *, radius=0.5, centre=CENTRE, eye=EYE):
    """The side that faces the eye, as evenly in the picture as pixels are."""
    unit = Rotation.random(8 * count, rng=0).apply([0, 0, 1])
    facing = unit @ (eye - centre) / np.linalg.norm(eye - centre)
    return centre + radius * unit[facing > np.random.default_rng(0).random(len(unit))][:count]


def gaps(points, centre=CENTRE, radius=0.5):
    """In radii: the points' mean distance from the sphere, and the sphere's from the nearest of them."""
    unit, sphere = (points - centre) / radius, Rotation.random(500, rng=1).apply([0, 0, 1])
    return np.abs(np.linalg.norm(unit, axis=1) - 1).mean(), KDTree(unit).query(sphere)[0].mean()


def test_the_bundled_weights_are_at_most_5_mb():
    assert Path(rf.__file__).with_name("bundled").joinpath("completion.safetensors").stat().st_size <= 5e6


@pytest.mark.parametrize(("radius", "noise", "distance"), [(0.5, 0, 1), (0.5, 0.02, 1), (0.03, 0, 0.05), (5, 0, 4)])
def test_a_ball_of_any_size_gets_its_hidden_side_with_or_without_noise(radius, noise, distance):
    centre, eye = 2 * radius * CENTRE, 2 * radius * CENTRE + distance * (EYE - CENTRE)
    seen = ball(radius=radius, centre=centre, eye=eye) + noise * np.random.default_rng(0).normal(size=(600, 3))
    whole = rf.complete(seen, eye)
    assert whole.shape == (1024, 3) and 0.4 < (KDTree(seen).query(whole)[0] > 0).mean() <= 0.5
    assert gaps(seen, centre, radius)[1] > 0.35
    assert max(gaps(whole, centre, radius)) < 0.1


def test_a_flat_view_gets_a_depth_behind_it():
    y, z = np.indices((25, 25)).reshape(2, -1) / 24
    whole = rf.complete(np.column_stack([0 * y, y, z + 1]), [12, 0.5, 1.5])
    assert np.quantile(whole[:, 0], 0.02) < -0.1 and np.quantile(whole[:, 0], 0.98) < 0.05
    assert (np.abs(whole - [0, 0.5, 1.5]) < 1.5).all()


@settings(max_examples=5)
@given(st.floats(-3, 3), st.floats(-1e4, 1e4), st.floats(-9, 9))
def test_completion_moves_with_the_scene(angle, shift, height):
    def moved(points):
        return Rotation.from_euler("z", angle).apply(points) + [shift, 0, height]

    seen = ball(100)
    there = rf.complete(moved(seen), moved(EYE), floor=rf.Floor(height=height))
    assert KDTree(moved(rf.complete(seen, EYE))).query(there)[0].max() < 1e-4


def test_paths_are_completed_at_their_last_frame_and_make_a_scene():
    turns = Rotation.from_rotvec([[0.2, 0, 0.1], [0.1, 0, 0], [0, 0, 0]]).as_matrix()
    centres = CENTRE + np.array([[0.2], [0.1], [0]])
    path = ((ball(100) - CENTRE) @ turns.mT + centres[:, None]).astype(np.float32)
    first, second = rf.complete([path, path[:, :50] + np.float32(3)], EYE)
    assert (first.shape, second.shape, first.dtype) == ((3, 612, 3), (3, 562, 3), np.float32)
    np.testing.assert_allclose(first[-1], rf.complete(path[-1], EYE), atol=1e-6)
    np.testing.assert_allclose(first, (first[-1] - CENTRE) @ turns.mT + centres[:, None], atol=1e-5)
    assert rf.Scene.from_points([first, second], **PROPERTIES).overlap is None


def test_nothing_is_predicted_under_the_floor_and_a_dense_view_is_thinned():
    centre = np.array([0, 0, 0.4])  # This ball is sunk in, and the floor hides its foot.
    seen = ball(20_000, centre=centre)
    seen = seen[seen[:, 2] > 0]
    assert rf.complete(seen, EYE, floor=None)[:, 2].min() < -0.03
    whole = rf.complete(seen, EYE)
    assert whole.shape == (1024, 3) and whole[:, 2].min() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([], {}, "it has 0 seen points"),
        ([ball(), np.empty((0, 3))], {}, "body 1: it has 0 seen points"),
        (ball(15), {}, "15 seen points, but completion needs at least 16"),
        (np.outer(np.arange(20), [1, 1, 1]), {}, "on one line"),
        (np.ones((20, 3)), {}, "on one line"),
        (np.where(np.arange(600)[:, None] == 7, np.nan, ball()), {}, "holds nan at point 7"),
        (ball()[:, :2], {}, r"shape \[600, 2\]"),
        (-ball(), {}, "under the floor"),
        (ball(), {"eye": ball().mean(axis=0)}, "the eye is in the middle"),
        (ball(), {"eye": [0, np.inf, 1]}, "eye holds inf"),
        (ball(), {"floor": 0.0}, "must be a Floor"),
        (ball(), {"model": "completion"}, "as `load` returns them"),
    ],
)
def test_bad_input_is_named(points, options, message):
    with pytest.raises(rf.InputError, match=message):
        rf.complete(points, **{"eye": EYE} | options)


def test_weights_for_motion_and_for_completion_are_not_taken_for_each_other():
    with pytest.raises(rf.InputError, match="not of a compact one"):
        rf.complete(ball(), EYE, model=rf.load("compact"))
    scene = rf.Scene.from_points([np.stack([ball(20)] * 2)], **PROPERTIES)
    for use in (rf.reset, lambda *both: rf.rollout(*both, 4)):
        with pytest.raises(rf.InputError, match="predict no motion"):
            use(untrained(), scene)
    with pytest.raises(rf.InputError, match="at most 1024 points"):
        dataclasses.replace(untrained().network.config, output_points=2000)


def test_chamfer_terms_are_mean_distances_each_way():
    first, second = np.split(np.random.default_rng(0).normal(size=(1, 30, 3)), [10], axis=1)
    expected = [KDTree(to[0]).query(source[0])[0].mean() for source, to in ((first, second), (second, first))]
    np.testing.assert_allclose(np.ravel(chamfer_terms(first, second)), expected, rtol=1e-5)
