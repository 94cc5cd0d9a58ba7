import dataclasses
import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pytest

import rigidformer_jax as rf
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.scenes import cut
from rigidformer_jax.data.tables import scene_table
from rigidformer_jax.data.views.casting import TARGET, Flaws, Shot, cast_shots, depth_camera
from rigidformer_jax.data.views.observing import Observer, completed
from rigidformer_jax.data.views.stored import author_files
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines.movi import VARIANTS, camera_position
from rigidformer_jax.geometry.mesh import Mesh, format_obj
from rigidformer_jax.networks.completion.complete import predict_surfaces
from tests.recordings import MESHES, write_dataset
from tests.views import EYE, in_view, pose_matrix, untrained, write_stored_views

pytest.importorskip("embreex")
SCENE = in_view(8, size=0.5)


def observe(folder, frame=3):
    dataset = rf.open_dataset(folder, split="test")
    observer = Observer(dataset)
    return observer.at_frame(dataset.recordings, frame)[0], " ".join(observer.departures())


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path, "movi_b", scenes={"test": [SCENE]}, origin=Origin("simulated"))


def test_movi_a_has_kubrics_camera(reference_data):
    camera = json.loads(gzip.decompress((reference_data / "kubric/movi_a_8_metadata.json.gz").read_bytes()))["camera"]
    np.testing.assert_allclose(camera_position(VARIANTS["movi_a"], 8), camera["positions"][0], atol=1e-6)


def test_movi_b_cameras_are_drawn_in_kubrics_half_shell():
    cameras = np.array([camera_position(VARIANTS["movi_b"], seed) for seed in range(200)])
    assert (np.abs(np.linalg.norm(cameras, axis=1) - 8) <= 1).all() and (cameras[:, 2] > 0).all()
    assert np.abs(cameras[:, :2].mean(axis=0)).max() < 1


def test_a_view_holds_the_near_side_of_the_bodies_in_the_picture(folder):
    view, notes = observe(folder)
    assert view.bodies.tolist() == [0, 2] and view.scene.shape == ("cube", "sphere")
    np.testing.assert_allclose(np.abs(view.points[0]).max(axis=1), 0.5, atol=0.03)
    centre = SCENE.positions[3, 2]
    assert ((view.in_world(1) - centre) @ (view.eye - centre) > -0.5).all()
    assert len(view.points[1]) == pytest.approx(np.pi * (0.25 * 433 / np.linalg.norm(view.eye - centre)) ** 2, rel=0.2)
    assert "collision meshes" in notes and "drawn as MOVi-B's" in notes


def test_hidden_and_tiny_bodies_are_unobserved_and_flaws_cost_points_and_accuracy():
    camera = depth_camera(np.array([1.0, 0, 0]))
    scene = in_view(1, frames=1, places=TARGET + np.array([[3.0, 0, 0], [0, 0, 0], [0, 3, 0]]))
    scene = dataclasses.replace(scene, size=np.array([1.5, 0.5, 0.1]))
    assert {body: len(x) for body, x in cast_shots([Shot(scene, 0, camera, 0)], MESHES)[0].items()} == {0: 2048}

    flaws = Flaws(), Flaws(eroded=True), Flaws(discs=1), Flaws(noise=1e-3)
    shots = [Shot(cut(scene, [1]), 0, camera, 0, each) for each in flaws]
    clean, eroded, hidden, noisy = (view.get(0, []) for view in cast_shots(shots, MESHES))
    assert len(clean) - len(eroded) == pytest.approx(4 * np.sqrt(2 * len(clean) / np.pi), rel=0.15)
    assert len(hidden) < len(clean)
    assert 0.5 * np.sqrt(np.mean(np.sum((noisy - clean) ** 2, axis=1))) == pytest.approx(1e-3 * 11.8**2, rel=0.15)


def test_completion_marks_its_points_and_keeps_the_seen_ones(folder):
    seen = observe(folder)[0]
    (whole,) = completed([seen], untrained().network)
    for before, after, predicted in zip(seen.points, whole.points, whole.predicted, strict=True):
        assert predicted.sum() == 8 and sorted(map(tuple, after[~predicted])) == sorted(map(tuple, before))
    expected = predict_surfaces(untrained().network, [seen.in_world(1)], seen.eye[None])[0]
    np.testing.assert_allclose(np.sort(whole.in_world(1)[whole.predicted[1]], 0), np.sort(expected, 0), atol=1e-5)


def test_stored_views_are_read_in_any_order_of_bodies_and_nothing_is_cast(folder, monkeypatch):
    points = [np.random.default_rng(n).normal(size=(n, 3)).astype(np.float32) for n in (20, 30, 0)]
    write_stored_views(folder, "movi_b", SCENE, points, order=(2, 0, 1))
    monkeypatch.setitem(sys.modules, "embreex", None)
    view, notes = observe(folder)
    np.testing.assert_equal((view.bodies, view.points, view.eye), ([0, 1], points[:2], EYE))
    assert notes == "1 of the 1 views are the author's stored ones."
    with pytest.raises(rf.InputError, match="this needs embreex. Run: .* pip install 'embreex"):
        observe(folder, frame=4)


@pytest.mark.parametrize(
    ("scene", "point", "message"),
    [(in_view(8, places=np.eye(3)), 0, "other bodies or poses"), (SCENE, np.nan, "16 to 1024"), (SCENE, None, "table")],
)
def test_stored_views_of_other_scenes_and_damaged_ones_are_refused(folder, scene, point, message):
    path = write_stored_views(folder, "movi_b", scene, np.full((3, 16, 3), point or 0.0))
    if point is None:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(rf.InputError, match=f"{path.name} .*{message}"):
        observe(folder)


def test_the_official_column_gives_the_camera(tmp_path):
    table = scene_table([SCENE], "test").append_column("camera", pa.array([{"R": pose_matrix([0, 3, 5.5])}]))
    with writing(tmp_path, "movi_b", Origin("official")) as writer:
        writer.add_meshes(MESHES)
        writer.add_scenes("test", [table])
    view, notes = observe(tmp_path)
    np.testing.assert_allclose(view.eye, TARGET + [0, 7.2, 9.6])
    assert "drawn" not in notes


def test_the_authors_cameras_and_render_meshes_are_used(folder, tmp_path_factory):
    objects = tmp_path_factory.mktemp("data_generation") / "objects"
    (objects / "cube").mkdir(parents=True)
    larger = Mesh(2 * MESHES["cube"].vertices, MESHES["cube"].faces)
    (objects / "cube/visual_geometry.obj").write_bytes(format_obj(larger))
    cameras = {"scenes": {"movi_8": {"R": pose_matrix([0, 3, 5.5])}}}
    objects.with_name("scene_cameras_MoviB.json").write_text(json.dumps(cameras))
    for relative, content in author_files("movi_b", objects).items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(content)
    view, notes = observe(folder)
    np.testing.assert_allclose(view.eye, TARGET + [0, 7.2, 9.6])
    np.testing.assert_allclose(np.abs(view.points[0]).max(axis=1), 1, atol=0.06)
    assert notes == "Rays were cast at the collision meshes of sphere, where the author's meet the render meshes."
    (folder / "data/movi_b/cameras.json").write_text("[]")
    with pytest.raises(rf.InputError, match="not a list of the scenes' cameras"):
        observe(folder)


def test_a_point_cloud_cannot_be_viewed(tmp_path):
    write_dataset(tmp_path, scenes={"test": [SCENE]}, meshes=MESHES | {"cube": Mesh(MESHES["cube"].vertices)})
    with pytest.raises(rf.InputError, match="rays cannot hit cube"):
        observe(tmp_path)
