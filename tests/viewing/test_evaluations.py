"""`evaluate --viewer`, `--still` and `--video`."""

import sys

import numpy as np
import pytest
from PIL import Image

from rigidformer_jax.cli.main import main
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.evaluation import report
from rigidformer_jax.viewing.pictures import Pictures
from tests.recordings import falling, write_dataset
from tests.viewing.clips import assert_plays, kinds

SCENES = [falling(1, frames=12), falling(2, shape=("sphere", "cube", "cube"), frames=31), falling(3, frames=40)]


@pytest.fixture
def evaluate(tmp_path):
    data = write_dataset(tmp_path / "data", scenes={"test": SCENES}, origin=Origin("procedural"))
    flags = ["--weights", "free-flight", "--data", str(data), "--split", "test", "--out", str(tmp_path / "report")]
    return lambda more: main(["evaluate", *flags, *more.split()])


def test_the_page_shows_the_chosen_scene_and_stride(evaluate, tmp_path):
    assert evaluate("--viewer --viewer-scene movi_2 --viewer-stride 5") == 0
    page = tmp_path / "report" / "rollout.html"
    assert kinds(page, "prediction") == ["MeshMessage"] * 3
    for track in ("truth", "prediction"):  # These bodies do fly freely.
        assert_plays(page, track, SCENES[1].positions[::5, 2], body=2)
    assert "<h1>movi_2 of own, stride 5" in page.read_text(encoding="utf-8")
    assert "frame 0 of 30" in page.read_text(encoding="utf-8")


def test_the_still_and_the_video_show_the_chosen_scene_and_frame(evaluate, tmp_path, monkeypatch):
    ffmpeg, drawn, draw = pytest.importorskip("imageio_ffmpeg"), [], Pictures.draw
    monkeypatch.setattr(Pictures, "draw", lambda self, frame: drawn.append(self) or draw(self, frame))
    assert evaluate("--still --video --viewer-scene movi_2 --viewer-stride 5 --still-frame 25") == 0
    np.testing.assert_array_equal(drawn[0].clip.truth.positions, SCENES[1].positions[::5])
    np.testing.assert_array_equal(Image.open(tmp_path / "report/frame.png"), draw(drawn[0], 5))
    assert ffmpeg.count_frames_and_secs(tmp_path / "report/rollout.mp4")[0] == 7
    assert not (tmp_path / "report/rollout.html").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--viewer --viewer-scene movi_9", "no scene 'movi_9'"),
        ("--viewer --viewer-stride 3", "only 1, 5, 10 are scored"),
        ("--viewer --viewer-stride 5 --viewer-scene movi_1", "movi_1 is too short"),
        ("--viewer --viewer-stride 10", "too short"),
        ("--viewer-layout over", "needs --viewer"),
        ("--viewer --still-frame 3", "needs --still"),
        ("--still --still-frame 12", "frames 0 to 11."),
        ("--still --still-frame -1", "no frame -1"),
        ("--still --viewer-stride 5 --still-frame 7", "frames 0 to 30, in steps of 5"),
        ("--video", "imageio-ffmpeg"),
    ],
)
def test_a_bad_choice_writes_nothing(evaluate, flags, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    monkeypatch.delattr(report, "Scorer")
    assert evaluate(flags) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
