"""Checkpoints, the writer and `export`, on arrays that no update made."""

import json
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import orbax.checkpoint as ocp
import pytest

import rigidformer_jax as rf
from rigidformer_jax import InputError, presets
from rigidformer_jax.cli.main import main
from rigidformer_jax.networks.model import settings_of
from rigidformer_jax.training.checkpoints import Checkpoints, Damaged
from rigidformer_jax.training.run_folder import RunFolder
from rigidformer_jax.training.run_writer import MetricsLog, RunSettings, RunWriter
from tests import programs
from tests.recordings import snapshot


def tree(update):
    return {"kernel": np.random.default_rng(update).random((30, 40), np.float32), "count": np.int32(update)}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    checkpoints = Checkpoints(tmp_path_factory.mktemp("checkpoints"))
    for update in (1, 2, 3):
        checkpoints.save(update, {"raw": tree(update), "ema": tree(update + 10)}, {"score": 0.25})
    return checkpoints


@pytest.fixture
def checkpoints(written, tmp_path):
    return Checkpoints(shutil.copytree(written.folder, tmp_path / "checkpoints"))


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(file, share=0.5, bit=6):
    content = bytearray(file.read_bytes())
    content[int(share * (len(content) - 1))] ^= 1 << bit
    file.write_bytes(content)


def damage(folder):
    flip(max(files(folder), key=lambda path: path.stat().st_size))


@hypothesis.given(st.integers(0, 1000), st.floats(0, 1), st.integers(0, 7))
def test_a_flipped_bit_in_any_file_of_a_part_is_found(written, choice, share, bit):
    candidates = files(written.path(3) / "ema")
    file = candidates[choice % len(candidates)]
    flip(file, share, bit)
    try:
        with pytest.raises(Damaged, match="00000003/ema is damaged.*`export --checkpoint 2`"):
            written.restore(3, "ema", tree(0))
    finally:
        flip(file, share, bit)


@pytest.mark.parametrize("harm", [flip, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("name", ["about.json", "checksums.json"])
def test_the_score_and_the_checksums_are_checked_too(checkpoints, name, harm):
    assert checkpoints.about(3) == {"score": 0.25}
    harm(checkpoints.path(3) / name)
    assert checkpoints.newest_whole() == 2
    if name == "about.json":
        with pytest.raises(Damaged, match="about.json is damaged"):
            checkpoints.about(3)


def test_the_advice_leads_to_the_newest_whole_checkpoint_and_loses_nothing(checkpoints):
    damage(checkpoints.path(3) / "raw")
    files(checkpoints.path(2) / "ema")[0].unlink()
    (checkpoints.path(1) / "raw" / ".DS_Store").write_text("a file browser's")
    with pytest.raises(
        Damaged, match="of update 1: .* rename 00000002 to 00000002.damaged, 00000003 to 00000003.damaged.$"
    ):
        checkpoints.restore(3, "raw", tree(0))
    np.testing.assert_equal(checkpoints.restore(3, "ema", tree(0)), tree(13))
    for update in (2, 3):
        checkpoints.path(update).rename(f"{checkpoints.path(update)}.damaged")
    assert checkpoints.updates() == [1]
    checkpoints.keep_only([1])
    assert len(list(checkpoints.folder.iterdir())) == 3
    damage(checkpoints.path(1) / "raw")
    with pytest.raises(Damaged, match="No checkpoint in .* is whole"):
        checkpoints.restore(1, "raw", tree(0))


def test_checkpoints_without_checksums_open_and_are_offered(checkpoints):
    for update in (1, 2, 3):
        (checkpoints.path(update) / "checksums.json").unlink()
    shutil.rmtree(checkpoints.path(2) / "raw")
    ocp.PyTreeCheckpointer().save(checkpoints.path(2) / "raw", tree(2))
    np.testing.assert_equal(checkpoints.restore(2, "raw", tree(0)), tree(2))
    for file in files(checkpoints.path(3) / "raw"):
        file.write_bytes(b"")
    with pytest.raises(Damaged, match="raw is damaged.*--checkpoint 2"):
        checkpoints.restore(3, "raw", tree(0))


@pytest.mark.parametrize(
    ("like", "cause"),
    [
        (tree(0) | {"kernel": np.zeros((40, 30))}, r"kernel is \(30, 40\) in the checkpoint and \(40, 30\) by"),
        (tree(0) | {"bias": np.zeros(4)}, r"bias is absent in the checkpoint and \(4,\) by"),
        ({"count": np.int32(0)}, r"kernel is \(30, 40\) in the checkpoint and absent by"),
    ],
)
def test_other_shapes_are_named_and_are_not_damage(written, like, cause):
    with pytest.raises(InputError, match=cause) as caught:
        written.restore(3, "raw", like)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(("damaged", "left"), [([], [3]), ([3], [2, 3]), ([2, 3], [1, 3]), ([1, 2, 3], [1, 2, 3])])
def test_pruning_spares_the_last_whole_checkpoint(checkpoints, damaged, left):
    for update in damaged:
        damage(checkpoints.path(update))
    checkpoints.keep_only([3])
    assert checkpoints.updates() == left


def test_the_best_checkpoint_stays_until_a_better_one_of_its_update_is_written(tmp_path, monkeypatch):
    run = RunFolder(tmp_path)

    def note(score, weights):
        writer = RunWriter(run, RunSettings(1, 1, 1, 1), updates=0)
        writer.log_validation(3, {"score": score}, weights, weights)
        writer.close()

    note(0.5, tree(1))
    note(0.4, tree(2))
    monkeypatch.setattr(ocp.Checkpointer, "save", lambda *_: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: SIM115
    with pytest.raises(InputError, match="No space left on device. The same command continues"):
        note(0.3, tree(3))
    assert run.best.about(3) == {"score": 0.4}
    np.testing.assert_equal(run.best.restore(3, "ema", tree(0)), tree(2))


def test_a_save_that_fails_is_one_line(tmp_path):
    """Files may grow to a limit, which stops the log, Orbax's metadata or the arrays."""
    program = """
import pathlib, resource, types, numpy as np
from rigidformer_jax.training.run_writer import InputError, RunWriter, RunFolder, RunSettings
arrays = {f"layer{i}": np.random.rand(30_000) for i in range(30)}
for limit in (0, 1000, 100_000):
    writer = RunWriter(RunFolder(pathlib.Path(str(limit))), RunSettings(1, 1, 1, 1), updates=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    writer.log(1, {"loss": 1.0})
    writer.save(1, types.SimpleNamespace(updates=1, weights=arrays, ema=arrays, optimizer=arrays))
    try:
        writer.close()
    except InputError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
"""
    lines = programs.finish(programs.start(["-c", program], cwd=tmp_path)).splitlines()
    assert len(lines) == 3
    assert all(line.endswith("File too large. The same command continues from update 0.") for line in lines)
    assert not list(tmp_path.glob("*/checkpoints/*"))


def test_the_log_keeps_lines_that_it_cannot_read(tmp_path):
    kept = b'{"update": 1}\n{"upd\xffte": 2}\n{"update": 3}\n'
    (tmp_path / "metrics.jsonl").write_bytes(kept + b'{"update": 4}\n{"upd')
    MetricsLog(tmp_path, updates=3)
    assert (tmp_path / "metrics.jsonl").read_bytes() == kept


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run whose weights at an update are the bundled ones plus that number. Its best is of update 1."""
    run, network = RunFolder(tmp_path_factory.mktemp("run")), rf.load("compact").network
    config = presets.compact().to_dict()
    description = {"format_version": 1, "config": config, "model": settings_of(network), "scope": "cubes"}
    (run.path / "config.json").write_text(json.dumps(description | {"dataset": {}, "frame_rate": 240}))
    for checkpoints, update in ((run.best, 1), (run.latest, 2), (run.latest, 3)):
        tensors = {name: np.asarray(x) + update for name, x in network.tensors().items()}
        checkpoints.save(update, {"ema": tensors}, {"score": 1})
    return run.path


@pytest.fixture
def export(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    return lambda flags: main(["export", "run", "--weights", "ema", *flags.split()])


def test_export_refuses_damage_and_reads_the_update_that_it_offers(export, tmp_path, capsys):
    assert export("--checkpoint 1 --out 1.safetensors") == 0
    damage(tmp_path / "run/checkpoints/00000003")
    damage(tmp_path / "run/best")
    for checkpoint in ("latest", "best"):
        assert export(f"--checkpoint {checkpoint} --out 2.safetensors") == 1
        [line] = capsys.readouterr().err.splitlines()
        assert "ema is damaged" in line and "`export --checkpoint 2`" in line
    assert export("--checkpoint 7 --out 2.safetensors") == 1
    assert "It has: 1, 2, 3." in capsys.readouterr().err
    assert export("--checkpoint 2 --out 2.safetensors") == 0
    for update in (1, 2):
        kernels = [
            np.asarray(rf.load(each).network.tensors()["push.kernel"]) for each in ("compact", f"{update}.safetensors")
        ]
        np.testing.assert_array_equal(kernels[0] + update, kernels[1])


def test_export_overwrites_no_file_folder_or_link(export, tmp_path):
    (tmp_path / "file.safetensors").write_text("mine")
    (tmp_path / "folder.safetensors").mkdir()
    (tmp_path / "link.safetensors").symlink_to("on an unmounted disk")
    before = snapshot(tmp_path)
    assert [export(f"--out {name}.safetensors") for name in ("file", "folder", "link")] == [1, 1, 1]
    assert snapshot(tmp_path) == before and (tmp_path / "link.safetensors").is_symlink()


@pytest.mark.parametrize(
    ("init_from", "recorded", "ending"),
    [
        ("", {}, ""),
        ("old.safetensors", {}, ", starting from old.safetensors"),
        ("old.safetensors", {"started_from": "the bundled weights"}, ", starting from the bundled weights"),
    ],
)
def test_the_source_says_what_a_run_started_from(export, tmp_path, init_from, recorded, ending):
    description = json.loads((tmp_path / "run/config.json").read_text()) | recorded
    description["config"]["init_from"] = init_from
    (tmp_path / "run/config.json").write_text(json.dumps(description))
    assert rf.load("run").source == f"ema weights after 3 updates on cubes{ending}"
