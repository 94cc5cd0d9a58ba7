"""`write_viewer` and `predict`'s page, still and video, on the demo's scene."""

import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.demo.scenes import recorded_scene
from rigidformer_jax.geometry.mesh import format_obj
from rigidformer_jax.scene.body import make_body
from rigidformer_jax.viewing.pictures import Pictures
from rigidformer_jax.viewing.rollouts import _surface, solid_clip
from tests.viewing.clips import assert_plays, kinds

RECORDING, MESHES = recorded_scene()[:2]


def window(frames):
    dataset = Dataset("own", "test", (RECORDING,), MESHES, Origin("imported"))
    return dataset.window(RECORDING.name, start=0, frames=frames, stride=5)


@pytest.fixture(scope="module")
def trajectory(weights):
    return rf.rollout(rf.load(weights), window(6), num_frames=8, warmup_frames=4)


def test_meshes_points_and_the_frames_after_the_warmup(trajectory):
    Path("ball.obj").write_bytes(format_obj(MESHES["sphere"]))
    page = Path("page.html")
    rf.write_viewer(page, trajectory, meshes=[MESHES["cube"], "ball.obj", None, None, None, None])
    assert kinds(page, "prediction") == ["MeshMessage"] * 2 + ["PointCloudMessage"] * 4
    assert_plays(page, "prediction", trajectory["positions"][0, :, 3], body=3)
    assert_plays(page, "truth", RECORDING.positions[:26:5, 3], body=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scene": 1}, "numbered 0 to 0"),
        ({"meshes": [None]}, "each of the 6 bodies"),
        ({"meshes": [MESHES["sphere"]] * 6}, "body 0: it has 56 points, but its mesh has 64"),
        ({"meshes": ["absent.obj"] * 6}, "no such file"),
    ],
)
def test_bad_options(trajectory, options, cause):
    with pytest.raises(rf.InputError, match=cause):
        rf.write_viewer("page.html", trajectory, **options)
    assert not list(Path().iterdir())


@pytest.fixture
def predict(weights):
    np.savez("scene.npz", **window(4))
    return lambda flags: main([*f"predict scene.npz --frames 8 --out out.npz {flags} --weights".split(), weights])


def test_predict_writes_the_page(predict):
    assert predict("--viewer page.html") == 0
    assert kinds(Path("page.html"), "truth") == []
    with np.load("out.npz") as prediction:
        assert_plays(Path("page.html"), "prediction", prediction["positions"][0, :, 0])


def test_predict_writes_a_still_and_a_video(predict, weights):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    assert predict("--still a.png --still-frame 6 --video a.mp4 --viewer-scene 0") == 0
    clip = solid_clip(rf.rollout(rf.load(weights), window(4), num_frames=8), 0)
    assert all(len(shape.faces) for shape in clip.shapes)
    np.testing.assert_array_equal(Image.open("a.png"), Pictures(clip).draw(6))
    assert ffmpeg.count_frames_and_secs("a.mp4")[0] == 8


def test_points_get_a_surface_only_where_it_hides_no_shape():
    def area(points, parts=None):
        shape = _surface(make_body(np.array(points)[None], (1, 0.5, 0.5), parts=parts))
        return trimesh.Trimesh(shape.vertices, shape.faces).area if len(shape.faces) else None

    cube = trimesh.creation.box().vertices
    assert area(trimesh.creation.box().subdivide().vertices) == pytest.approx(6)
    assert area([*cube, *(cube + 3)], np.repeat([0, 1], 8)) == pytest.approx(12)
    assert area(trimesh.creation.torus(1, 0.3).vertices) is None
    assert area(cube[cube[:, 2] > 0]) is None


def test_a_saved_scene_is_shown_as_its_meshes_and_primitives(weights):
    shapes = [trimesh.creation.torus(0.5, 0.2, 8, 6), rf.Box((1, 0.5, 0.2)), MESHES["sphere"].vertices]
    start = {"positions": np.outer([0, 4, 8], [1, 0, 0]) + [0, 0, 3], "size": [2, 0.5, 1]}
    rf.save_scene(rf.Scene.from_meshes(shapes, **start, mass=1, friction=0.5, restitution=0.5), "scene.npz")
    with np.load("scene.npz") as fields:
        trajectory = rf.rollout(rf.load(weights), fields, num_frames=4)
    rf.write_viewer(page := Path("page.html"), trajectory)
    assert kinds(page, "prediction") == ["MeshMessage"] * 2 + ["PointCloudMessage"]
    ring, box, _ = (trimesh.Trimesh(shape.vertices, shape.faces) for shape in solid_clip(trajectory, 0).shapes)
    assert (ring.volume, box.volume) == pytest.approx((8 * shapes[0].volume, 0.1 / 8))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--viewer scene.npz", "already exists"),
        ("--viewer out.npz", "two separate files"),
        ("--viewer page.html --viewer-scene 1", "no scene 1"),
        ("--viewer-scene 0", "needs --viewer"),
        ("--still a.png --viewer-scene 1", "no scene 1"),
        ("--still a.png --still-frame 8", "frames 0 to 7"),
        ("--still-frame 0", "needs --still"),
        ("--still a.jpg", "must end in .png"),
        ("--video scene.npz", "already exists"),
        ("--still a.png --viewer a.png/page.html", "two separate files"),
        ("--video a.mp4", "imageio-ffmpeg"),
    ],
)
def test_predict_writes_all_files_or_none(predict, flags, cause, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    monkeypatch.delattr("rigidformer_jax.dynamics.rollout.run_chunks")
    assert predict(flags) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["scene.npz"]
