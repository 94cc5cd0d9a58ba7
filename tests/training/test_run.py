"""Whole runs, through the command."""

import json
import shutil
import signal

import filelock
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.sampling.samplers import ImpactSampler
from rigidformer_jax.data.sources.prepare import simulate_dataset
from rigidformer_jax.training import devices
from rigidformer_jax.training.checkpoints import Checkpoints
from tests import hub_server, programs, recordings
from tests.models import tensors_of

TRAIN = ["-m", "rigidformer_jax.train"]
# Dies with one part of the checkpoint for update 20 written and the others not.
KILLED_WHILE_SAVING = """
import os, sys, orbax.checkpoint as ocp
from rigidformer_jax.cli.main import main
save = ocp.Checkpointer.save
def dying(self, path, *arguments):
    save(self, path, *arguments)
    if path.parent.name == "00000020":
        os.kill(os.getpid(), 9)
ocp.Checkpointer.save = dying
main(["train", *sys.argv[1:]])
"""
# The signal comes at a known update, however fast the machine is.
TERMINATED_AFTER_UPDATE_5 = """
import os, signal, sys
from rigidformer_jax.cli.main import main
from rigidformer_jax.training.loop import Display
Display.show = lambda self, update, metrics: update == 5 and os.kill(os.getpid(), signal.SIGTERM)
sys.exit(main(["train", *sys.argv[1:]]))
"""


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return simulate_dataset("movi_a", tmp_path_factory.mktemp("data"), meshes=None, limit_per_split=2, workers=1)


@pytest.fixture(scope="module")
def quick(data):
    """Flags for a very small compact network, whose update compiles soonest."""
    settings = {"data.dir": data, "model.width": 8, "training.batch_size": 4, "training.updates_per_epoch": 3}
    settings |= {"training.epochs": 4, "optimizer.warmup_updates": 12, "optimizer.learning_rate": 1.2e-3}
    return ["--config", "quickstart", *flags(settings | {"run.log_every": 1})]


@pytest.fixture(scope="module")
def halfway(quick, tmp_path_factory):
    """A run that stopped after 6 of its 12 updates, and was validated twice."""
    folder = tmp_path_factory.mktemp("halfway") / "run"
    extra = flags({"run.validate_every_epochs": 1, "run.checkpoint_every": 1, "run.keep_checkpoints": 2})
    assert main(["train", *quick, *extra, "--workdir", str(folder), "--stop-after", "6"]) == 0
    return folder


@pytest.fixture
def run(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "run")


def saved(folder):
    return Checkpoints(folder / "checkpoints").updates()


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def failure(arguments, capsys):
    assert main([str(argument) for argument in arguments]) == 1
    return capsys.readouterr().err


def test_a_run_that_is_stopped_signalled_and_killed_equals_an_unbroken_one(data, tmp_path):
    settings = {"data.dir": data, "training.updates_per_epoch": 4, "run.log_every": 1, "run.checkpoint_every": 20}
    settings |= {"training.batch_size": 1, "training.epochs": 6, "optimizer.warmup_updates": 4}
    # The fast recipe, with all that it offers, on a network whose widest matrices are just wide enough for Muon.
    settings |= {"windows.frames": 4, "training.teacher_forcing": False, "training.dropout": 0.1}
    widths = {"token_width": 12, "heads": 2, "rope_frequencies": 1, "point_width": 8, "feedforward_width": 8}
    settings |= {f"model.{name}": value for name, value in widths.items()} | {"training.capacities": 1}
    settings |= {"training.precision": "highest", "run.validate_every_epochs": 0}
    tiny = ["--config", programs.ROOT / "configs/movi_a_fast.py", *flags(settings)]
    programs.finish(programs.start([*TRAIN, *tiny, "--workdir", "unbroken", "--stop-after", 24], cwd=tmp_path))
    broken, folder = [*tiny, "--workdir", "broken", "--stop-after", 24], tmp_path / "broken"

    programs.finish(programs.start([*TRAIN, *broken[:-1], 3], cwd=tmp_path))
    assert saved(folder) == [3]

    process = programs.start(["-c", TERMINATED_AFTER_UPDATE_5, *broken], cwd=tmp_path)
    assert "stopped and saved" in programs.finish(process, 128 + signal.SIGTERM)
    assert 5 <= saved(folder)[-1] == logged(folder)[-1]["update"] <= 10

    programs.finish(programs.start(["-c", KILLED_WHILE_SAVING, *broken], cwd=tmp_path), -signal.SIGKILL)
    assert saved(folder)[-1] < 20
    assert list(folder.glob("checkpoints/.00000020.partial-*"))

    programs.finish(programs.start([*TRAIN, "--config", folder / "config.json"], cwd=tmp_path))
    assert not list(folder.glob("checkpoints/.*"))
    assert [row["loss"] for row in logged(folder)] == [row["loss"] for row in logged(tmp_path / "unbroken")]
    assert len({row["learning_rate"] for row in logged(folder)}) > 20
    for part in ("raw", "ema", "optimizer"):
        one, other = (
            ocp.PyTreeCheckpointer().restore(tmp_path / name / "checkpoints/00000024" / part)
            for name in ("unbroken", "broken")
        )
        np.testing.assert_equal(one, other)


def test_old_checkpoints_are_pruned_and_the_best_is_the_best_validated(halfway):
    assert saved(halfway) == [5, 6]
    scores = {row["update"]: row["validation_position_rmse"] for row in logged(halfway) if "loss" not in row}
    assert list(scores) == [3, 6]
    assert Checkpoints(halfway / "best").updates() == [min(scores, key=scores.get)]


def test_tensorboard_shows_each_update_once_when_a_run_repeats_some(quick, run):
    shutil.rmtree(run / "checkpoints/00000006")
    assert main(["train", *quick, "--workdir", str(run), "--stop-after", "7"]) == 0
    shown = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in shown] == list(range(1, 8))
    np.testing.assert_allclose(
        [event.value for event in shown], [row["loss"] for row in logged(run) if "loss" in row], rtol=1e-6
    )


def test_export_writes_the_weights_asked_for_and_never_overwrites(run, tmp_path, capsys):
    tensors = {}
    for kind in ("raw", "ema"):
        assert main(["export", str(run), "--weights", kind, "--out", str(tmp_path / f"{kind}.safetensors")]) == 0
        tensors[kind] = tensors_of(rf.load(tmp_path / f"{kind}.safetensors"))
    np.testing.assert_equal(tensors_of(rf.load(run)), tensors["ema"])
    assert not np.array_equal(tensors["raw"]["push.kernel"], tensors["ema"]["push.kernel"])
    assert "already exists" in failure(
        ["export", run, "--weights", "raw", "--out", tmp_path / "ema.safetensors"], capsys
    )

    best = ["export", str(run), "--weights", "ema", "--checkpoint", "best", "--out", str(tmp_path / "best.safetensors")]
    assert main(best) == 0
    shutil.rmtree(run / "checkpoints/00000006/ema")
    assert "has no ema" in failure(["export", run, "--weights", "ema", "--out", tmp_path / "no.safetensors"], capsys)
    assert not (tmp_path / "no.safetensors").exists()


def test_a_stop_that_is_already_reached_changes_nothing(quick, run):
    before = logged(run)
    assert main(["train", *quick, "--workdir", str(run), "--stop-after", "4"]) == 0
    assert (saved(run), logged(run)) == ([5, 6], before)


def test_another_recipe_or_other_data_is_refused_by_name(quick, run, tmp_path, capsys):
    message = failure(["train", *quick, "--workdir", run, "--config.seed=1", "--config.optimizer.clip_norm=2"], capsys)
    assert "config.seed: 0 -> 1" in message
    assert "config.optimizer.clip_norm: 1.0 -> 2.0" in message
    assert message.count("\n") == 1
    other = simulate_dataset("movi_a", tmp_path / "other", meshes=None, limit_per_split=1, workers=1)
    message = failure(["train", *quick, "--workdir", run, f"--config.data.dir={other}"], capsys)
    assert "dataset.movi_a/train" in message
    assert "dataset.movi_a/validation" in message
    assert json.loads((run / "config.json").read_text())["config"]["seed"] == 0


def test_two_runs_cannot_write_one_folder(quick, run, capsys):
    with filelock.FileLock(run / ".lock"):
        assert "another run is writing" in failure(["train", *quick, "--workdir", run], capsys)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.tex": "mine"},
        {"config.json": '{"my": "settings"}', "metrics.jsonl": '{"update": 500}\n'},
        {"config.json": '{"format_version": 1, "config": {}}'},
        {"config.json": "[1]", "checkpoints/00000005/weights": "mine"},
    ],
)
def test_a_folder_of_other_files_is_left_alone(files, quick, tmp_path, capsys):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    assert "Choose another --workdir" in failure(["train", *quick, "--workdir", tmp_path], capsys)
    assert contents(tmp_path) == before


def test_the_log_of_a_run_without_checkpoints_is_not_lost_to_another_recipe(quick, run, capsys):
    for name in ("checkpoints", "best"):
        shutil.rmtree(run / name)
    before = contents(run)
    assert "config.seed: 0 -> 1" in failure(["train", *quick, "--workdir", run, "--config.seed=1"], capsys)
    assert contents(run) == before


def test_a_run_continues_in_a_fresh_folder_and_is_repeated_from_its_record(run, tmp_path, capsys):
    before, fresh, again = contents(run), tmp_path / "fresh", tmp_path / "again"
    assert "--workdir outside it" in failure(["train", "--resume", run], capsys)
    assert "seed: 0 -> 1" in failure(["train", "--resume", run, "--workdir", fresh, "--config.seed=1"], capsys)
    for stop in ("7", "8"):
        assert main(["train", "--resume", str(run), "--workdir", str(fresh), "--stop-after", stop]) == 0
    assert main(["train", "--config", str(run / "config.json"), "--workdir", str(again), "--stop-after", "8"]) == 0
    assert contents(run) == before
    assert saved(fresh) == saved(again) == [7, 8]
    np.testing.assert_equal(tensors_of(rf.load(fresh)), tensors_of(rf.load(again)))
    assert [row.get("loss") for row in logged(fresh)] == [row.get("loss") for row in logged(again)]
    assert Checkpoints(fresh / "best").updates() == Checkpoints(run / "best").updates()


def test_a_run_shorter_than_its_warmup_is_refused(quick, tmp_path, capsys):
    for config, flag in ((quick, "--config.training.epochs=3"), (["--config", "movi_a"], "--config.training.epochs=9")):
        assert "the whole run has only 9" in failure(["train", *config, flag, "--workdir", tmp_path / "run"], capsys)
    assert not list(tmp_path.iterdir())


def test_a_limit_takes_the_first_scenes_of_a_dataset_that_is_there(quick, tmp_path):
    assert (
        main(["train", *quick, "--config.data.limit=1", "--workdir", str(tmp_path / "run"), "--stop-after", "0"]) == 0
    )
    one = simulate_dataset("movi_a", tmp_path / "one", meshes=None, limit_per_split=1, workers=1)
    expected = {f"movi_a/{split}": rf.open_dataset(one, split=split).fingerprint for split in ("train", "validation")}
    assert json.loads((tmp_path / "run/config.json").read_text())["dataset"] == expected


def test_a_newer_or_damaged_run_is_named(quick, run, capsys):
    for file in (run / "checkpoints/00000006/raw").rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    assert "00000006/raw is damaged" in failure(["train", *quick, "--workdir", run], capsys)
    (run / "config.json").write_text(json.dumps({"format_version": 2}))
    assert "version 2 is newer" in failure(["train", *quick, "--workdir", run], capsys)


def test_a_failed_last_save_is_an_error(quick, run, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(ocp.Checkpointer, "save", full_disk)
    message = failure(["train", *quick, "--workdir", run], capsys)
    assert "No space left" in message
    assert "continues from update 6" in message
    assert saved(run) == [5, 6]


def test_a_loss_that_is_not_finite_stops_the_run_at_the_last_good_state(quick, run, monkeypatch, capsys):
    draw = ImpactSampler.draw
    monkeypatch.setattr(
        ImpactSampler,
        "draw",
        lambda self, u: draw(self, u)._replace(angle=np.full(4, np.nan)) if u == 8 else draw(self, u),
    )
    arguments = ["train", *quick, "--workdir", run, "--config.run.checkpoint_every=1"]
    assert "update 9 is not finite" in failure(arguments, capsys)
    assert saved(run)[-1] == logged(run)[-1]["update"] == 8
    assert all(np.isfinite(x).all() for x in rf.load(run, weights="raw").network.tensors().values())


def test_two_hosts_with_unequal_shares_continue_as_one_device_would(quick, run, tmp_path):
    alone = shutil.copytree(run, tmp_path / "alone")
    assert main(["train", *quick, "--workdir", str(alone), "--stop-after", "9"]) == 0
    # Six devices for four samples leave two with none.
    hosts = ["--coordinator", programs.free_address(), "--num-processes", 2, "--process-id"]
    arguments = [*TRAIN, *quick, "--workdir", run, "--stop-after", 9, *hosts]
    programs.finish_all([programs.start([*arguments, index], cwd=tmp_path, devices=3) for index in range(2)])
    assert saved(run)[-1] == 9
    for key in ("loss", "gradient_norm"):
        np.testing.assert_allclose(*([row[key] for row in logged(each)[-3:]] for each in (run, alone)), rtol=1e-3)


def test_fine_tuning_starts_from_the_given_weights_and_their_widths(quick, halfway, tmp_path, capsys):
    start = shutil.copytree(halfway, tmp_path / "start")
    tuning = [f"--config.init_from={start}", "--workdir", str(tmp_path := tmp_path / "tuned")]
    assert "has model.width 8, but" in failure(["train", *quick, *tuning, "--config.model.width=32"], capsys)
    tuning = ["train", *(flag for flag in quick if "model.width" not in flag), *tuning]
    assert main([*tuning, "--stop-after", "1"]) == 0
    assert f"Fine-tuning {start}" in capsys.readouterr().err
    assert json.loads((tmp_path / "config.json").read_text())["config"]["model"]["width"] == 8
    shutil.rmtree(start)
    start, tuned = (rf.load(folder).network.tensors() for folder in (halfway, tmp_path))
    # The first update's rate is 1e-4, and a fresh network's read-out would be zero.
    assert 0 < np.abs(tuned["push.kernel"] - start["push.kernel"]).max() < 0.2 * np.abs(start["push.kernel"]).max()
    assert main([*tuning, "--stop-after", "2"]) == 0
    assert rf.load(tmp_path).source.endswith(f", starting from {rf.load(halfway).source}")
    other_kind = ["train", "--config", "tiny", f"--config.init_from={halfway}", "--workdir", tmp_path / "other"]
    assert "is a compact network" in failure(other_kind, capsys)


def test_a_validation_scene_that_the_network_refuses_is_named_before_training(quick, tmp_path, capsys):
    sizes = flags({"run.validate_every_epochs": 1, "model.least_size": 50, "model.greatest_size": 60})
    assert "scene movi_15 at stride 1" in failure(["train", *quick, *sizes, "--workdir", tmp_path], capsys)
    assert not (tmp_path / "config.json").exists()


def test_names_reach_the_terminal_as_text(quick, run, tmp_path, capsys):
    assert main(["train", *quick, "--workdir", str(run), "--config.name=\x1b[2J", "--stop-after", "7"]) == 0
    record = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(record | {"scope": "\x1b[2J"}))
    assert main(["export", str(run), "--weights", "ema", "--out", str(tmp_path / "w.safetensors")]) == 0
    assert all("\x1b[2J" not in text and "\\x1b[2J" in text for text in capsys.readouterr())


def test_a_batch_too_large_for_memory_names_the_override(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "_memory_limit", lambda device: 1000)
    assert "--config.training.batch_size=1" in failure(["train", *quick, "--workdir", tmp_path], capsys)


def test_offline_a_released_config_says_how_to_simulate_its_data(tmp_path, monkeypatch, capsys):
    with hub_server.offline(monkeypatch, tmp_path):
        message = failure(["train", "--config", "movi_a", "--workdir", tmp_path / "run"], capsys)
    assert "prepare --dataset movi_a --source procedural" in message
    assert "--source simulate --meshes" in message


def test_scenes_too_short_for_the_strides_are_named(tmp_path, capsys):
    folder = recordings.write_dataset(tmp_path / "own")
    arguments = ["train", "--config", "tiny", "--config.data.name=own", f"--config.data.dir={folder}"]
    assert "movi_1 has 40 frames" in failure([*arguments, "--workdir", tmp_path / "run"], capsys)
