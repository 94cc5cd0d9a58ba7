"""`write_viewer` and `predict --viewer`, on the demo's scene."""

from pathlib import Path

import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.demo.scenes import recorded_scene
from rigidformer_jax.geometry.mesh import format_obj
from tests.viewing.clips import assert_plays, kinds

RECORDING, MESHES, _ = recorded_scene()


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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--viewer scene.npz", "already exists"),
        ("--viewer out.npz", "two separate files"),
        ("--viewer page.html --viewer-scene 1", "no scene 1"),
        ("--viewer-scene 0", "needs --viewer"),
    ],
)
def test_predict_writes_both_files_or_neither(predict, flags, cause, capsys):
    assert predict(flags) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["scene.npz"]
