import dataclasses
import re
import sys

import numpy as np
import pytest

from rigidformer_jax.errors import InputError, install_line
from rigidformer_jax.viewing.pictures import Pictures, write_video
from rigidformer_jax.viewing.renderer import Camera, nearest_triangles
from tests.viewing.clips import small_clip, where


@pytest.fixture(scope="module")
def pictures():
    return Pictures(small_clip())


def test_the_depth_buffer_equals_casting_rays():
    camera = Camera(np.zeros(3), np.eye(3), 30.0, np.array([20.0, 15.0]), 40, 30)
    triangles = np.random.default_rng(0).uniform([-3, -3, 2], [3, 3, 5], (12, 3, 3))  # They cross, and pass the edges.
    triangles[0, :, 2] *= -1  # behind the eye
    expected = np.full((30, 40), -1)
    for row, column in np.ndindex(expected.shape):
        ray = np.array([(column + 0.5 - 20) / 30, (row + 0.5 - 15) / 30, 1])
        weights = np.linalg.solve(triangles.mT, ray)
        if (hit := (weights > 0).all(axis=1)).any():
            expected[row, column] = np.argmax(np.where(hit, weights.sum(axis=1), 0))
    assert len(np.unique(expected)) > 6
    np.testing.assert_array_equal(nearest_triangles(camera, triangles), expected)


def panels(picture):
    return np.split(np.asarray(picture)[48:-48], 2, axis=1)


def test_the_truth_is_left_of_the_prediction(pictures):
    (true_start, start), (true_end, end) = panels(pictures.draw(0)), panels(pictures.draw(4))
    np.testing.assert_array_equal(start, end)
    np.testing.assert_array_equal(where(true_start, 0), where(start, 0))
    assert where(true_end, 0)[0] > where(end, 0)[0] + 50
    assert where(end, 1)[1] > where(end, 0)[1] + 50  # the points


def test_the_video_holds_the_pictures(pictures, tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    write_video(tmp_path / "video.mp4", pictures)
    about, *frames = ffmpeg.read_frames(tmp_path / "video.mp4")
    assert (about["fps"], about["size"], len(frames)) == (12, pictures.size, 5)
    last = np.frombuffer(frames[-1], np.uint8).reshape(*pictures.size[::-1], 3)
    np.testing.assert_allclose(where(panels(last)[0], 0), where(panels(pictures.draw(4))[0], 0), atol=2)


def test_a_video_without_its_extra_gives_the_install_line(pictures, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(InputError, match=re.escape(install_line("video"))):
        write_video(tmp_path / "video.mp4", pictures)


def test_a_picture_says_where_a_lost_body_is():
    clip = small_clip()
    positions = clip.prediction.positions.copy()
    positions[4, 0] = 1e9
    pictures = Pictures(dataclasses.replace(clip, prediction=clip.prediction._replace(positions=positions)))
    warned = [(np.asarray(pictures.draw(frame))[48:70, 640:] == (179, 64, 0)).all(axis=-1).any() for frame in (3, 4)]
    assert warned == [False, True]
