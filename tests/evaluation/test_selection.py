import dataclasses
import math

import jax
import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.dynamics.rollout import rollout
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation import scores
from rigidformer_jax.evaluation.protocol import EvalCase, warmup_batches
from rigidformer_jax.evaluation.scores import check_scenes, selection_score
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.networks.model import Model
from rigidformer_jax.scene.checks import is_collinear
from tests.recordings import MESHES, falling


def by_hand(model, dataset, name, *, stride, frames, warmup=4):
    """One scene's score, through the public window and rollout."""
    window = dataset.window(name, start=0, frames=warmup, stride=stride)
    positions = rollout(model, window, frames[-1] // stride + 1)["positions"][0, np.array(frames) // stride]
    offsets = positions - dataset.recording(name).positions[frames]
    return np.sqrt((offsets**2).sum(axis=-1).mean(axis=-1)).mean()


@pytest.mark.parametrize(
    ("length", "strides", "frames", "warmup"),
    [
        (480, (10, 5), [200, 300, 400], 4),
        (480, (7,), [196, 294, 399], 4),
        (41, (1, 5), [20, 30, 40], 4),
        (700, (150,), [600], 4),
        (3, (1,), [2], 2),
    ],
)
def test_frames_that_count(small_model, dataset_of, length, strides, frames, warmup):
    model, dataset = dataclasses.replace(small_model, strides=strides), dataset_of(falling(1, frames=length))
    expected = by_hand(model, dataset, "movi_1", stride=min(strides), frames=frames, warmup=warmup)
    assert selection_score(model, dataset) == pytest.approx(expected, rel=1e-5)


def test_a_scene_too_short_to_score_is_left_out(small_model, dataset_of):
    long = falling(1)
    alone = selection_score(small_model, dataset_of(long))
    assert selection_score(small_model, dataset_of(falling(2, frames=3), long)) == alone


@pytest.mark.parametrize("function", [selection_score, check_scenes])
def test_scenes_that_cannot_be_scored_are_an_error_and_no_score(small_model, dataset_of, monkeypatch, function):
    monkeypatch.setattr(Model, "folded", None)  # Nothing is rolled out.
    with pytest.raises(InputError, match="test split of own: no scene has the 41 frames"):
        function(dataclasses.replace(small_model, strides=(20,)), dataset_of(falling(1)))
    giant = dataclasses.replace(falling(7), size=np.array([0.5, 20]))
    with pytest.raises(InputError, match="test split of own: scene movi_7 at stride 1: body 1: it is 20.* m across"):
        function(rf.load("compact"), dataset_of(falling(2, frames=3), falling(1), giant))


def test_good_scenes_pass_the_check_without_a_rollout(small_model, dataset_of, monkeypatch):
    monkeypatch.setattr(Model, "folded", None)
    assert check_scenes(small_model, dataset_of(falling(1), falling(2, frames=3))) is None


def test_divergence_is_infinitely_bad(small_model, dataset_of):
    broken = jax.tree.map(lambda tensor: tensor * np.nan, small_model)
    assert selection_score(broken, dataset_of(falling(1))) == math.inf


def test_collinear_anchors_do_not_stop_training(small_model, dataset_of):
    needle = np.concatenate([np.linspace(-1, 1, 9)[:, None] * [1, 0, 0], [[0.9, 0.02, 0], [-0.9, 0, 0.02]]])
    scene = falling(1, shape=("needle", "cube"))
    dataset = dataset_of(scene, meshes=MESHES | {"needle": Mesh(needle)})
    assert is_collinear(needle[dataset.point_orders[0][0][:4]])
    frames, (batch,) = [19, 29, 39], warmup_batches(dataset, [EvalCase.of(dataset, 1)])
    offsets = rollout(small_model, batch, 40)["positions"][0, frames] - scene.positions[frames]
    expected = np.sqrt((offsets**2).sum(axis=-1).mean(axis=-1)).mean()
    assert 0 < selection_score(small_model, dataset) == pytest.approx(expected, rel=1e-5)
    assert math.isfinite(expected)


def test_scenes_are_prepared_once(small_model, dataset_of, monkeypatch):
    dataset = dataset_of(falling(1))
    first = selection_score(small_model, dataset)
    monkeypatch.delattr(scores.protocol, "warmup_batches")
    assert selection_score(small_model, dataset) == first
