"""Which starts a rollout refuses or warns of. Nothing here is compiled."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.demo.scenes import recorded_scene
from rigidformer_jax.dynamics.step import check_starts
from rigidformer_jax.engines.varied import simulate_varied, varied_meshes, varied_objs
from rigidformer_jax.geometry.overlap import Convex, depth_beyond, overlap_depth, pairs_that_meet
from rigidformer_jax.geometry.primitives import cube
from tests.models import converted
from tests.scenes import MATERIAL

LAST_TWO = slice(-2, None)


@pytest.fixture(scope="module")
def compact():
    return rf.load("compact")


def cubes(positions, **start):
    return rf.Scene.from_meshes([cube()] * np.shape(positions)[-2], positions=positions, **MATERIAL | start)


def heights(*z):
    return cubes([[[0, 0, height]] for height in z])


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        (cubes([[[0, 0, 1]], [[0, 0, 1]], [[10, 0, 1]]]), "body 0: it moves at 2400 m/s"),
        (heights(*np.linspace(1, -3, 41)), "body 0: it reaches 3.5 m under the floor.* would rest at z = 0.5"),
        (heights(0.5, 0.5, 0.3), "body 0: its last step takes it 0.2 m under the floor.* would rest at z = 0.5"),
        (cubes([[5, 0, 1], [0, 0, 0]]), "body 1: it reaches 0.5 m under the floor.* at z = 0, .* rest at z = 0.5"),
        (cubes([[0, 0, 0.48]]), "body 0: it reaches 0.02 m under the floor"),
        (cubes([[0, 0, 0.5], [5, 0, 0.5], [0.3, 0, 0.5]]), "bodies 0 and 2 overlap by 0.7 m"),
        (cubes([[0, 0, 2], [0, 0, 2]], size=[2, 0.2]), "bodies 0 and 1 overlap by 1.1 m"),
    ],
)
def test_the_compact_network_refuses_a_start_with_no_physical_outcome(compact, scene, message):
    with pytest.raises(rf.InputError, match=message):
        rf.rollout(compact, scene, 50)
    with pytest.raises(rf.InputError, match=message):
        rf.Start.of(compact, scene)


def test_two_plates_in_one_place_overlap():
    plate = cube().vertices * [1, 1, 0.04]
    assert "overlap by 0.04 m" in rf.Scene.from_meshes([plate] * 2, positions=[[0, 0, 1]] * 2, **MATERIAL).overlap


def test_only_the_frames_that_the_rollout_starts_from_count(compact):
    scene = heights(-9, 1, 1, -9)
    check_starts(compact, [scene], slice(1, 3))
    for warmup in (2, 4):
        with pytest.raises(rf.InputError, match="2400 m/s"):
            rf.rollout(compact, scene, 9, warmup)


def test_contacts_and_impacts_are_no_overlaps():
    assert cubes([[0, 0, 0.49], [0, 0, 1.48], [1, 0, 0.5]], stride=10).overlap is None
    assert cubes([[0, 0, 0.52]], velocities=[[0, 0, -2]], stride=10).overlap is None
    ring = varied_meshes()["ring_0"]
    assert rf.Scene.from_meshes([ring, cube()], positions=[[0, 0, 1]] * 2, size=[2, 0.3], **MATERIAL).overlap is None


def test_no_frame_of_the_demo_or_of_a_simulated_pile_or_stack_is_an_overlap():
    pytest.importorskip("pybullet")
    varied = [(simulate_varied(varied_objs(), number), varied_meshes()) for number in (1, 2)]
    for recording, meshes in [recorded_scene()[:2], *varied]:
        given = {key: getattr(recording, key) for key in ("positions", "quaternions", "size")}
        scene = rf.Scene.from_meshes([meshes[shape] for shape in recording.shape], **given, **MATERIAL)
        assert not any(scene.cut(slice(frame, frame + 2)).overlap for frame in range(0, scene.num_frames - 1, 10))


def test_the_papers_network_warns_once_for_a_batch():
    scenes = [cubes([[0, 0, 1]]), cubes([[0, 0, 0]]), cubes([[0, 0, 1], [0, 0, 1]])]
    with pytest.warns(UserWarning, match="scene 1: body 0: it reaches 0.5 m .* 2 of the 3 scenes") as caught:
        check_starts(converted(), scenes, LAST_TWO)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        check_starts(converted(), scenes[:1], LAST_TWO)


@given(st.integers(0, 9999), st.floats(0, 0.3))
def test_the_depth_is_that_of_separating_axes(seed, least):
    random = np.random.default_rng(seed)
    first, second = (
        Rotation.random(rng=random).apply(random.uniform(-1, 1, (12, 3)) * [1, 0.6, 0.3]) + random.normal(0, 0.2, 3)
        for _ in range(2)
    )
    expected = overlap_depth(*(Convex.of_hull(ConvexHull(own)) for own in (first, second)), beyond=least)
    assert (depth_beyond(first[None], second[None], least) or least) == pytest.approx(expected, abs=1e-9)


def test_boxes_meet_across_blocks():
    row = np.arange(200)[:, None, None] + np.array([[0, 0, 0], [1.5, 1.5, 1.5]])
    assert list(pairs_that_meet(row)) == [(index, index + 1) for index in range(199)]
