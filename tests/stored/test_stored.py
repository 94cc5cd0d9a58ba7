"""What version 0.1.0 stored still opens and continues.

The archive holds a procedural dataset, and for each kind of network a run that stopped after three updates, its
exported weights, and the log that version 0.1.0 wrote when it went on to update six. A second one holds a scene
file, and what that version predicted for it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from tests.models import tensors_of

# The command that began the compact run. Its warm-up is longer than the run, which a new run's may not be.
COMPACT = [
    *("--config", "quickstart", "--config.data.dir=data", "--config.model.width=8", "--config.run.log_every=1"),
    *("--config.training.batch_size=4", "--config.training.updates_per_epoch=3", "--config.training.epochs=4"),
    *("--workdir", "compact"),
]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    for archive in Path(__file__).parent.glob("0.1.0*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def column(path, key):
    return [json.loads(line)[key] for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("kind", ["compact", "released"])
def test_weights_and_runs_open(kind):
    from_file, from_run = rf.load(f"{kind}.safetensors"), rf.load(f"./{kind}")
    assert (from_file.network.kind, from_file.source) == (kind, from_run.source)
    np.testing.assert_equal(tensors_of(from_file), tensors_of(from_run))


@pytest.mark.parametrize(("name", "weights"), [("released", "released.safetensors"), ("bundled", "compact")])
def test_weights_predict_what_they_did(name, weights):
    assert main(["predict", "scene.npz", "--weights", weights, "--frames", "12", "--out", "now.npz"]) == 0
    now, then = np.load("now.npz"), np.load(f"{name}-predicted.npz")
    assert now.keys() == then.keys()
    for key in then:
        np.testing.assert_allclose(now[key], then[key], atol=1e-4, rtol=0, err_msg=key, strict=True)


@pytest.mark.parametrize(
    ("kind", "arguments"), [("compact", COMPACT), ("released", ["--config", "released/config.json"])]
)
def test_runs_continue_as_they_would_have(kind, arguments):
    assert main(["train", *arguments, "--stop-after", "6"]) == 0
    # Not the gradient's norm: where an error is next to zero, rounding decides the direction of its length's gradient.
    for key in ("update", "loss", "learning_rate"):
        np.testing.assert_allclose(column(f"{kind}/metrics.jsonl", key), column(f"{kind}-continued.jsonl", key), 1e-3)
    assert main(["train", *arguments, "--stop-after", "6"]) == 0
