from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.geometry.mesh import Mesh, joined
from rigidformer_jax.geometry.primitives import cube
from rigidformer_jax.scene import meshes
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.scene.checks import is_collinear
from tests.scenes import MATERIAL, tumbling

FREE_FALL = 5 / 24**2  # metres in a step of stride 10


@pytest.mark.parametrize("as_kind", [np.float32, np.float64, jnp.asarray, np.ndarray.tolist, torch.tensor])
def test_points_of_any_array_kind_and_count_give_the_same_scene(as_kind):
    paths = tumbling(0, (4, 37, 200))
    scene, expected = (rf.Scene.from_points([kind(path) for path in paths], **MATERIAL) for kind in (as_kind, np.array))
    for body, other in zip(scene.bodies, expected.bodies, strict=True):
        np.testing.assert_allclose(posed(body), other.points, atol=1e-6)
        np.testing.assert_array_equal(body.order[:4], other.order[:4])


@pytest.mark.parametrize("suffix", ["obj", "stl", "ply", "glb"])
def test_a_mesh_file_with_a_start_and_velocities(suffix, tmp_path):
    trimesh.creation.box((1, 2, 3)).export(tmp_path / f"box.{suffix}")
    start = {"positions": [[0, 0, 5]], "velocities": [[2.4, 0, 0]], "angular_velocities": [[0, 0, 4.8]]}
    (body,) = rf.Scene.from_meshes([tmp_path / f"box.{suffix}"], size=0.5, stride=5, **start, **MATERIAL).bodies
    assert body.points.shape == (2, 8, 3)
    assert body.solid.volume == pytest.approx(0.75)
    np.testing.assert_allclose(body.positions, [[0, 0, 5], [0.05, 0, 5 - 5 / 48**2]])
    np.testing.assert_allclose(Rotation.from_matrix(body.rotations[1]).as_rotvec(), [0, 0, 0.1])


def posed(body):
    return body.shape @ body.rotations.mT + body.positions[:, None]


def test_poses_over_time_place_the_mesh():
    quarter = [np.sqrt(0.5), 0, 0, np.sqrt(0.5)]
    poses = {"positions": [[[0, 0, 1]], [[1, 0, 1]]], "quaternions": [[[1, 0, 0, 0]], [quarter]]}
    (body,) = rf.Scene.from_meshes([cube()], **poses, **MATERIAL).bodies
    np.testing.assert_allclose(body.points[1], cube().vertices[:, [1, 0, 2]] * [-1, 1, 1] + [1, 0, 1], atol=1e-12)


def test_a_body_on_the_floor_does_not_start_by_sinking():
    (body,) = rf.Scene.from_meshes([cube()], positions=[[0, 0, 0.5]], stride=10, **MATERIAL).bodies
    np.testing.assert_array_equal(body.points[0], body.points[1])


def falls(positions, shapes=None):
    """How far each body has dropped in the second frame, as a share of free fall."""
    scene = rf.Scene.from_meshes(shapes or [cube()] * len(positions), positions=positions, stride=10, **MATERIAL)
    return [(body.positions[0, 2] - body.positions[1, 2]) / FREE_FALL for body in scene.bodies]


@given(st.permutations(range(4)), st.lists(st.floats(0, 2), min_size=4, max_size=4), st.floats(0, 0.4))
def test_each_body_of_a_stack_falls_no_further_than_the_gaps_below_it(order, gaps, offset):
    room, levels = np.cumsum(gaps), np.arange(4)
    positions = np.stack([offset * levels, 0 * levels, 0.5 + levels + FREE_FALL * room], axis=1)
    np.testing.assert_allclose(falls(positions[order]), np.minimum(room, 1)[order], atol=1e-9)


def test_a_wall_or_a_hole_carries_nothing():
    assert falls([[0, 0, 0.5], [1, 0, 0.9], [0, 1, 1.5]]) == pytest.approx([0, 1, 1])
    gate = joined([Mesh(cube().vertices + [x, 0, 0], cube().faces) for x in (-1.2, 1.2)])
    assert falls([[0, 0, 0.5], [0, 0, 1.5], [1.5, 0, 1.5]], [gate, cube(), cube()]) == pytest.approx([0, 1, 0])


def test_a_mesh_that_is_listed_often_is_read_and_hulled_once(tmp_path):
    trimesh.creation.box().export(tmp_path / "box.stl")
    names = [tmp_path / "box.stl", f"{tmp_path}/./box.stl"] * 5
    start = {"positions": np.arange(30).reshape(10, 3), "size": np.linspace(1, 2, 10), **MATERIAL}
    with (
        mock.patch.object(meshes, "read_mesh", wraps=meshes.read_mesh) as read,
        mock.patch.object(meshes, "solid_of", wraps=meshes.solid_of) as hull,
    ):
        scene = rf.Scene.from_meshes(names, **start)
    assert (read.call_count, hull.call_count) == (1, 1)
    np.testing.assert_allclose([body.solid.volume for body in scene.bodies], start["size"] ** 3)
    trimesh.creation.box((1, 1, 2)).export(tmp_path / "box.stl")
    assert rf.Scene.from_meshes(names, **start).bodies[0].solid.volume == pytest.approx(2)


def test_each_row_of_one_array_is_its_own_mesh():
    shapes = cube().vertices * np.array([1, 2, 3])[:, None, None]
    scene = rf.Scene.from_meshes(shapes, positions=np.full((3, 3), 9), **MATERIAL)
    assert [body.solid.volume for body in scene.bodies] == pytest.approx([1, 8, 27])


@pytest.mark.parametrize(
    ("count", "change", "message"),
    [
        (100, {}, "points in one scene are past"),
        (100, {"max_points": 20000}, "points in one scene are past"),
        (2, {"mass": [1, -1]}, "body 1: its mass"),
        (2, {"size": [1, 0]}, "body 1: its size"),
        (2, {"velocities": [0, 0, 1]}, "velocities has shape"),
    ],
)
def test_meshes_are_refused_before_any_is_thinned_or_hulled(count, change, message, monkeypatch):
    monkeypatch.delattr(meshes, "solid_of")
    monkeypatch.delattr(meshes, "point_order")
    cloud = np.random.default_rng(0).normal(size=(30000, 3))
    with pytest.raises(rf.InputError, match=message):
        rf.Scene.from_meshes([cloud] * count, positions=np.ones((count, 3)), **MATERIAL | change)


def test_poses_that_do_not_move_with_the_points_are_refused():
    (body,) = rf.Scene.from_meshes([cube()], positions=[[0, 0, 2]], angular_velocities=[[0, 0, 60]], **MATERIAL).bodies
    fields = {"obj_positions": body.points[:, None], "phys_params": [body.properties], "skip_step_size": 1}
    fields["positions"], turns = body.positions[:, None], Rotation.from_matrix(body.rotations[:, None])
    (read,) = as_batch(fields | {"quaternions": turns.as_quat(scalar_first=True)}).scenes[0].bodies
    np.testing.assert_allclose(read.rotations, body.rotations, atol=1e-12)
    with pytest.raises(rf.InputError, match="body 0: its positions and quaternions do not move .* frame 1"):
        as_batch(fields | {"quaternions": turns.as_quat()})


def test_a_dense_mesh_is_refused_unless_it_is_thinned():
    dense = trimesh.creation.icosphere(6).vertices
    with pytest.raises(rf.InputError, match="body 0: 40,962 points .* Set max_points"):
        rf.Scene.from_meshes([dense], positions=[[0, 0, 2]], **MATERIAL)
    (body,) = rf.Scene.from_meshes([dense], positions=[[0, 0, 2]], max_points=100, **MATERIAL).bodies
    assert len(body.order) == 100
    assert np.ptp(body.points[0], axis=0).min() > 1.9


def test_millimetre_noise_is_accepted_and_taken_out():
    (clean,) = tumbling(0, (400,))
    noisy = clean + 1e-3 * np.random.default_rng(0).normal(size=clean.shape)
    (body,) = rf.Scene.from_points([noisy], **MATERIAL).bodies
    assert np.abs(np.diff(posed(body) - clean, axis=0)).max() < 0.2 * np.abs(np.diff(noisy - clean, axis=0)).max()
    np.testing.assert_array_equal(body.points, noisy)


def test_anchors_span_a_plane_even_where_the_farthest_points_do_not():
    needle = np.array([*([x, 0, 1] for x in np.linspace(-1, 1, 9)), [0.1, 0.02, 1]])
    (body,) = rf.Scene.from_points([[needle, needle]], **MATERIAL).bodies
    assert not is_collinear(needle[body.order[:4]])


def with_nan(path):
    path[2, 5, 1] = np.nan
    return path


def shuffled(path):
    path[3] = path[3, ::-1]
    return path


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (with_nan, {}, "body 1: its path holds nan at frame 2, point 5"),
        (shuffled, {}, "body 1: it is not rigid between frames 0 and 3"),
        (lambda path: path * np.array([1, 1, 1, -1])[:, None, None], {}, "body 1: it is not rigid"),
        (lambda path: path[:, :3], {}, "body 1: it has 3 points"),
        (lambda path: path[:, :1] + np.arange(9)[:, None] * [0.1, 0.2, 0], {}, "body 1: its points are collinear"),
        (lambda path: path[:3], {}, "body 1: it has 3 frames, but body 0 has 4"),
        (lambda path: path[0], {}, r"body 1's array has shape \[20, 3\]"),
        (lambda path: np.broadcast_to(0.0, (4, 10**9, 3)), {}, "points in body 1 are past the limit of 32,768"),
        (np.array, {"mass": [1, 0]}, "body 1: its mass is 0"),
        (np.array, {"friction": [0.5, -1]}, "body 1: its friction is -1"),
        (np.array, {"mass": [1, 2, 3]}, r"mass has shape \[3\]"),
        (np.array, {"stride": 2.5}, "stride is 2.5"),
        (np.array, {"frame_rate": 0}, "frame rate is 0"),
    ],
)
def test_bad_points_are_named(change, options, message):
    first, second = tumbling(0, (10, 20))
    with pytest.raises(rf.InputError, match=message):
        rf.Scene.from_points([first, change(second)], **MATERIAL | options)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 1, 8, 3), "at least 2 frames"),
        ((0, 2, 8, 3), "no bodies"),
        ((5000, 2, 8, 3), "5,000 bodies are past"),
        ((100, 2, 30000, 3), "points in one scene are past"),
        ((1, 10**6, 8, 3), "1,000,000 frames are past"),
    ],
)
def test_sizes_out_of_range_are_refused_before_anything_is_read(shape, message):
    with pytest.raises(rf.InputError, match=message):
        rf.Scene.from_points(np.broadcast_to(np.nan, shape), **MATERIAL)


def test_bad_meshes_and_poses_are_named(tmp_path):
    with pytest.raises(rf.InputError, match=r"body 1 .*absent.obj.*no such file"):
        rf.Scene.from_meshes([cube(), tmp_path / "absent.obj"], positions=np.ones((2, 3)), **MATERIAL)
    with pytest.raises(rf.InputError, match="body 0: its quaternion .* unit length"):
        rf.Scene.from_meshes([cube()], positions=[[0, 0, 1]], quaternions=[[0, 0, 0, 0]], **MATERIAL)
