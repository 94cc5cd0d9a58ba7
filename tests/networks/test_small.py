"""The bundled weights of the paper's network."""

from pathlib import Path

import numpy as np

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.sources.prepare import simulate_dataset
from rigidformer_jax.evaluation.protocol import EvalCase, free_flight, model_poses, warmup_batches
from rigidformer_jax.evaluation.scores import position_rmse
from rigidformer_jax.networks.model import settings_of
from tests.models import tensors_of


def test_it_is_the_presets_network_within_13_mb():
    assert settings_of(rf.load("small").network) == presets.small().model.to_dict()
    assert (Path(rf.__file__).parent / "bundled/small.safetensors").stat().st_size <= 13e6


def test_it_halves_free_flights_error_on_shapes_that_it_has_not_seen(tmp_path):
    dataset = rf.open_dataset(simulate_dataset("movi_a", tmp_path, meshes=None, limit_per_split=12), split="validation")
    case = EvalCase.of(dataset, 5)
    predictions = model_poses(rf.load("small"), warmup_batches(dataset, [case])[0], case), free_flight(case)
    model, flight = (
        position_rmse(x.positions, case.truth.positions, case.bodies)[100 // 5].mean() for x in predictions
    )
    assert model < flight / 2


def test_it_converts_to_a_pth_file_and_back(tmp_path):
    assert main(["convert", "small", str(tmp_path / "small.pth")]) == 0
    np.testing.assert_equal(tensors_of(rf.load(tmp_path / "small.pth")), tensors_of(rf.load("small")))
