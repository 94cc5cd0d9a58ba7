"""A run with the user's own loss, optimizer, network and keys."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.cli.configs import read_config
from rigidformer_jax.cli.main import main
from rigidformer_jax.training.devices import Devices
from rigidformer_jax.training.recipe import make_trainer
from tests import programs, recordings
from tests.networks.test_research import Wider
from tests.training import golden_run

CONFIG = """
import dataclasses

import jax

import rigidformer_jax as rf
from rigidformer_jax import presets


@dataclasses.dataclass(frozen=True)
class Sizes(rf.NetworkConfig):
    gain: float = 1.0


class Own(rf.RigidFormer):
    config_type = Sizes

    def features(self, points):
        return self.config.gain * points.last_step


def loss(model, world, states, config):
    last, _ = jax.lax.scan(lambda state, _: (rf.step(model, world, state), None), states[0], length=2)
    error = (last.velocities - states[2].velocities) ** 2
    return {"loss": error.mean(where=world.real[:, None]) + config.extra.offset, "offset": config.extra.offset}


def other(model, world, states):
    return states.positions[0]


def get_config():
    config = presets.tiny()
    config.model.update(kind="own_parts:Own", depth=1)
    config.data.update(name="own", dir="data")
    config.loss, config.optimizer.factory = "own_parts:loss", "optax:adamw"
    config.windows.update(frames=4, strides=(1,), stride_weights=(1.0,))
    config.training.update(batch_size=3, dropout=0.0)
    config.run.update(log_every=1, validate_every_epochs=0)
    config.extra.offset = -1.5
    return config
"""
TRAIN = ["train", "--config", "own_parts.py", "--workdir", "run", "--config.model.gain=-2"]


def log(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """A run that has done two updates, on two devices."""
    folder = tmp_path_factory.mktemp("custom")
    scenes = {"train": [recordings.falling(seed, shape=("cube",) * (2 + seed), frames=30) for seed in range(2)]}
    recordings.write_dataset(folder / "data", scenes=scenes)
    (folder / "own_parts.py").write_text(CONFIG)
    programs.finish(programs.start(["-m", "rigidformer_jax", *TRAIN, "--stop-after", "2"], cwd=folder, devices=2))
    return folder


@pytest.fixture(autouse=True)
def copy(begun, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(begun, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_parts", None)


def test_it_continues_from_its_copy_of_the_config_as_an_unbroken_run_on_one_device_goes():
    assert main([*TRAIN, "--workdir", "unbroken", "--stop-after", "4"]) == 0
    Path("own_parts.py").unlink()
    del sys.modules["own_parts"]
    assert main(["train", "--config", "run/own_parts.py", "--config.model.gain=-2", "--stop-after", "4"]) == 0
    for key in ("loss", "gradient_norm", "offset"):
        np.testing.assert_allclose(*([row[key] for row in log(run)] for run in ("run", "unbroken")), rtol=2e-3)
    assert log("run")[0]["offset"] == pytest.approx(-1.5)


def test_it_opens_and_exports_only_with_its_class(capsys):
    export = ["export", "run", "--weights", "raw", "--out", "own.safetensors"]
    for refused in (export, ["train", "--config", "run/config.json"], ["train", "--resume", "run", "--workdir", "new"]):
        assert main(refused) == 1
        assert "never makes code run" in capsys.readouterr().err
    assert "own_parts" not in sys.modules
    assert main([*export, "--network", "own_parts:Own"]) == 0
    model = rf.load("own.safetensors", network="own_parts:Own")
    assert (model.network.config.gain, model.network.config.depth) == (-2, 1)
    assert model.source.endswith("with own_parts:loss and optax:adamw")
    assert model.network.tensors()["encoder.trunk_norm.0.mean"].any()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"own_parts:loss"', '"huber"', "config.loss: own_parts:loss -> huber"),
        ("** 2", "** 4", "code.loss: "),
        ("-1.5", "2.0", "config.extra.offset: -1.5 -> 2.0"),
        ("** 2", "** 2  # A comment.", None),
    ],
)
def test_continuing_with_other_code_is_refused(old, new, message, capsys):
    Path("own_parts.py").write_text(CONFIG.replace(old, new))
    assert main([*TRAIN, "--stop-after", "2"]) == bool(message)
    assert (message or "") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("loss=own_parts:absent", "own_parts:absent cannot be imported"),
        ("loss=own_parts:get_config", "it must take (model, world, states)"),
        ("loss=own_parts:other", "a loss must return one number"),
        ("optimizer.factory=builtins:repr", "must return an optax optimizer"),
        ("model.kind=own_parts:loss", "or a subclass of one"),
        ("extra.ofset=1", "Did you mean extra.offset?"),
        ("model.depth=0", "positive whole number"),
    ],
)
def test_a_part_that_cannot_work_is_one_line_and_leaves_no_run(flag, message, capsys):
    assert main(["train", "--config", "own_parts.py", "--workdir", "new", f"--config.{flag}"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("new", "config.json").exists()


def test_the_scaled_parametrisation_follows_the_features():
    trainer = make_trainer(presets.small(), updates_per_epoch=1)
    plain = trainer.parametrisation.scales({})
    wider = dataclasses.replace(trainer.parametrisation, network=Wider.blank(trainer.network_config)).scales({})
    assert plain["encoder.trunk_dense.0.kernel"][:, 0].tolist() == [4] * 3 + [15] * 3 + [0.5] * 4 + [3] * 2
    for name in ("encoder.trunk_dense.0.kernel", "predictor.query.kernel"):
        np.testing.assert_array_equal(wider[name], np.pad(plain[name], [(2, 0), (0, 0)], constant_values=1))
    ablation = read_config(str(programs.ROOT / "experiments/no_anchor_pooling.py"), [])
    assert make_trainer(ablation, updates_per_epoch=1).parametrisation.scales({})["predictor.query.kernel"].size == 15


@pytest.mark.parametrize("preset", ["tiny", "small"])
def test_runs_that_differ_in_the_learning_rate_have_one_program(preset):
    def program(learning_rate):
        config = presets.PRESETS[preset]()
        config.model.depth, config.optimizer.learning_rate = 1, learning_rate
        shard = golden_run.shards(jax.device_count())[0]
        return Devices(make_trainer(config, updates_per_epoch=9)).lower(shard).as_text()

    assert program(1e-3) == program(3e-4)
