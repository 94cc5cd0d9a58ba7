import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import open_dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.scenes import cut
from rigidformer_jax.demo.comparison import on_device
from rigidformer_jax.demo.scenes import dataset_scene, recorded_scene, thrown_anew
from rigidformer_jax.engines import newton
from rigidformer_jax.errors import InputError, install_line
from tests.lab import SIZE, TABLE, driven
from tests.recordings import snapshot, write_dataset
from tests.viewing.clips import assert_plays

FILES = {"frame.png", "rollout.html", "summary.json", "trajectory.npz"}
RECORDED = recorded_scene()


@pytest.fixture
def demo(weights):
    return lambda flags="": main(["demo", "--weights", weights, "--frames", "8", *flags.split()])


@pytest.fixture
def without(monkeypatch):
    def hide(*modules):
        for module in modules:
            monkeypatch.setitem(sys.modules, module, None)

    return hide


def read(folder):
    with np.load(Path(folder, "trajectory.npz")) as arrays:
        return json.loads(Path(folder, "summary.json").read_text()), dict(arrays)


def test_newton_is_the_default_and_is_compared_with_pybullet(demo, capsys):
    for module in ("newton", "pybullet", "imageio_ffmpeg"):
        pytest.importorskip(module)
    assert demo("--out shown --stride 10") == 0
    assert {path.name for path in Path("shown").iterdir()} == FILES | {"rollout.mp4"}
    summary, arrays = read("shown")
    assert summary["engine"] == "newton" and summary["weights"]["source"] == "synthetic"
    assert list(summary["centre_errors"]) == ["model_vs_newton", "model_vs_pybullet", "pybullet_vs_newton"]
    for pair, errors in summary["centre_errors"].items():
        first, second = (arrays[f"{name}_positions"] for name in pair.split("_vs_"))
        expected = np.sqrt(np.mean(np.linalg.norm(first - second, axis=-1) ** 2, axis=1))
        np.testing.assert_allclose(errors["by_frame"], expected, atol=1e-6)
        assert (errors["mean"], errors["final"]) == pytest.approx((expected[4:].mean(), expected[-1]), abs=1e-6)
    assert max(summary["centre_errors"]["pybullet_vs_newton"]["by_frame"][:4]) < 1e-3
    np.testing.assert_array_equal(arrays["model_positions"][:4], arrays["newton_positions"][:4])
    assert summary["centre_errors"]["model_vs_newton"]["by_frame"][4] > 1e-3
    assert_plays(Path("shown/rollout.html"), "truth", arrays["newton_positions"][:, 0])
    assert_plays(Path("shown/rollout.html"), "prediction", arrays["model_positions"][:, 0])
    assert "not a benchmark score" in capsys.readouterr().out


def test_the_plain_install_runs_twice(demo, without, opened, capsys):
    pytest.importorskip("pybullet")
    without("newton", "imageio_ffmpeg")
    assert demo() == 0
    first = snapshot(Path("outputs/demo"))
    assert demo("--seed 1 --headless") == 0
    assert opened == [Path("outputs/demo/rollout.html").absolute().as_uri()]
    assert set(first) == FILES and snapshot(Path("outputs/demo")) == first
    assert install_line("video") in capsys.readouterr().err
    (summary, arrays), (_, other) = read("outputs/demo"), read("outputs/demo-2")
    assert list(summary["centre_errors"]) == ["model_vs_pybullet"]
    # The recording that ships must be of this very scene.
    np.testing.assert_allclose(arrays["pybullet_positions"], RECORDED.recording.positions[:36:5], atol=1e-4)
    assert np.abs(arrays["pybullet_positions"] - other["pybullet_positions"]).max() > 0.1


def test_without_an_engine_or_a_display_a_recording_is_written(demo, without, opened, monkeypatch, capsys):
    without("newton", "pybullet", "imageio_ffmpeg")
    monkeypatch.delenv("DISPLAY")
    monkeypatch.setenv("SSH_CONNECTION", "from afar")
    Path("shown").symlink_to(Path("empty").absolute())
    Path("empty").mkdir()
    assert demo("--out shown") == 0
    assert not opened and Path("shown").is_symlink()
    assert "No physics engine is installed, so a recorded scene is shown" in capsys.readouterr().err
    summary, arrays = read("shown")
    assert summary["engine"] == "recording"
    np.testing.assert_array_equal(arrays["recording_positions"], RECORDED.recording.positions[:36:5])


def test_objects_of_a_datasets_scene(demo, without):
    pytest.importorskip("pybullet")
    without("imageio_ffmpeg")
    scenes = [dataclasses.replace(RECORDED.recording, name=name) for name in ("first", "second")]
    write_dataset(Path("data"), scenes={"validation": scenes}, meshes=RECORDED.meshes, origin=Origin("procedural"))
    order = [3, 4, 5, 0, 1, 2]
    assert (
        demo("--engine pybullet --out shown --data data --split validation --scene second --objects 3 4 5 0 1 2") == 0
    )
    summary, arrays = read("shown")
    assert summary["engine"] == "pybullet" and summary["scene"].startswith("second of own, objects 3, 4")
    np.testing.assert_array_equal(arrays["mass"], RECORDED.recording.mass[order])
    np.testing.assert_allclose(arrays["pybullet_positions"], RECORDED.recording.positions[:36:5, order], atol=1e-3)
    two = dataset_scene(open_dataset("data", split="validation"), None, [4, 0]).recording
    assert (two.name, two.shape, two.num_bodies) == ("first", ("sphere", "cube"), 2)


def test_an_imported_recording_is_shown_whole_beside_the_model_and_pybullet(without):
    pytest.importorskip("pybullet")
    without("imageio_ffmpeg")
    write_dataset(Path("data"), scenes={"test": [driven()]})
    assert main(["demo", "--weights", "hybrid", "--data", "data", "--out", "shown"]) == 0
    summary, arrays = read("shown")
    assert (summary["engine"], summary["frames"], summary["stride"]) == ("recording", 40, 1)
    for name in ("recording", "model", "pybullet"):
        np.testing.assert_allclose(arrays[f"{name}_positions"], driven().positions, atol=2e-3)
    assert_plays(Path("shown/rollout.html"), "engine", arrays["pybullet_positions"][:, 1], body=1)


def test_a_throw_is_over_the_table_and_an_engine_says_what_it_cannot_do():
    scene = RECORDED._replace(recording=driven())
    with pytest.raises(InputError, match="Leave out 0, with --objects"):
        thrown_anew(scene, 0)
    with pytest.raises(InputError, match="Newton .* forces, torques, inertia, kinematic"):
        newton.check(scene.recording)
    thrown = thrown_anew(scene._replace(recording=cut(driven(), [1, 2])), 0).recording
    assert thrown.forces is None and (thrown.positions[..., 2] > TABLE + SIZE / 2).all()


def test_a_seed_throws_a_datasets_bodies_anew(demo, without):
    pytest.importorskip("pybullet")
    without("newton", "imageio_ffmpeg")
    write_dataset(Path("data"), scenes={"test": [RECORDED.recording]}, meshes=RECORDED.meshes)
    assert demo("--out shown --data data --seed 0") == 0
    summary, arrays = read("shown")
    assert summary["scene"].endswith("thrown anew with seed 0")
    np.testing.assert_array_equal(arrays["mass"], RECORDED.recording.mass)
    start, other = (thrown_anew(RECORDED, seed).recording.positions[0] for seed in (0, 1))
    np.testing.assert_allclose(arrays["pybullet_positions"][0], start, atol=1e-5)
    assert min(np.abs(start - each).max() for each in (other, RECORDED.recording.positions[0])) > 0.1


@hypothesis.given(st.lists(st.floats(0.01, 20), min_size=1, max_size=60), st.integers(0, 1000))
def test_bodies_of_any_number_and_size_are_thrown_inwards_from_clear_places(sizes, seed):
    count, radius = len(sizes), max(sizes) * 3**0.5 / 2
    cubes = dataclasses.replace(
        RECORDED.recording, positions=np.zeros((1, count, 3)), shape=("cube",) * count, size=np.array(sizes)
    )
    thrown = thrown_anew(RECORDED._replace(recording=cubes), seed).recording
    [positions], [velocities] = thrown.positions, thrown.velocities
    assert len(positions) == count
    assert (positions[:, 2] > radius).all() and (pdist(positions) > 2 * radius).all()
    assert (np.sum(positions * velocities, axis=-1) < 0).all()


def test_the_device_is_given_to_jax_and_to_warp(monkeypatch):
    warp, default, update = mock.MagicMock(), mock.MagicMock(), mock.Mock()
    monkeypatch.setattr("rigidformer_jax.engines.newton.import_newton", lambda: (None, warp))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda platform=None: [platform] if platform else ["first", "second"])
    monkeypatch.setattr(jax, "default_device", default)
    monkeypatch.setattr(jax.config, "update", update)
    for name in (None, "cuda", "cuda:1", "cpu"):
        with on_device(name, ["newton"]):
            pass
    assert [call.args[0] for call in default.call_args_list] == ["first", "second", "cpu"]
    assert [call.args[0] for call in warp.ScopedDevice.call_args_list] == ["cuda", "cuda:1", "cpu"]
    update.assert_called_once_with("jax_platforms", "cpu")
    with pytest.raises(InputError, match="GPUs that JAX sees is 2"), on_device("cuda:2", []):
        pass


@pytest.mark.parametrize(
    ("flags", "missing", "cause"),
    [
        ("--engine newton", "newton", install_line("newton")),
        ("--engine pybullet", "pybullet", install_line("pybullet")),
        ("--seed 3", "newton pybullet", "--seed needs a physics engine"),
        ("--data data --seed 0", "newton pybullet", "--seed needs a physics engine"),
        ("--data data --seed -1", "", "must be 0 or more"),
        ("--device tpu", "", "must be cpu, cuda or cuda:N"),
        ("--device cuda:99", "", "GPUs that JAX sees"),
        ("--out data/manifest.json", "", "already exists"),
        ("--frames 200", "newton pybullet", "only 101 frames at stride 5"),
        ("--frames 4", "", "include the 4 that the model is given"),
        ("--frames 1000000", "", "past the limit"),
        ("--stride 0", "", "trained for 1, 5, 10"),
        ("--seed -1", "", "must be 0 or more"),
        ("--scene movi_3", "", "needs --data"),
        ("--data data --scene movi_9", "", "no scene 'movi_9'"),
        ("--data data --objects 0 2", "", "has objects 0 to 1"),
        ("--data data --objects 1 1", "", "at most once"),
        ("--out data", "", "already exists"),
    ],
)
def test_bad_input_writes_nothing(demo, without, flags, missing, cause, capsys):
    without(*missing.split())
    write_dataset(Path("data"))
    before = snapshot(Path())
    assert demo(flags) == 1
    assert cause in capsys.readouterr().err
    assert snapshot(Path()) == before


@pytest.mark.parametrize("command", ["demo", "predict", "evaluate"])
def test_help_loads_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "rigidformer_jax", command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "default: compact" in " ".join(result.stdout.split())
    loaded = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "argparse" in loaded and not loaded & {"numpy", "jax", "viser", "warp", "pybullet", "PIL"}
