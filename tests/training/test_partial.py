"""Training on partial views, and training the completion network."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.cli.configs import read_config
from rigidformer_jax.cli.main import main
from rigidformer_jax.evaluation.chamfer import chamfer_distances
from rigidformer_jax.training.prefetcher import plan_capacities
from rigidformer_jax.training.recipe import check_config, make_batches
from tests.recordings import falling, write_dataset
from tests.views import in_view, untrained

pytest.importorskip("embreex")
SCENES = [in_view(1), falling(2, frames=12), in_view(3)]
SHORT = "windows.strides=1 windows.stride_weights=1 windows.frames=3 training.batch_size=4"


def flags(settings):
    return [f"--config.{each}" for each in settings.split()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), scenes={"train": SCENES, "validation": [in_view(4)]})


@pytest.mark.parametrize("preset", ["tiny", "movi_a_fast", "quickstart"])
def test_any_recipe_gets_the_observed_bodies_on_their_own_paths(data, preset, capsys):
    config = read_config(preset, flags(f"{SHORT} data.view=completed"))
    sampler, packer = make_batches(config, [rf.open_dataset(data, split="train")], untrained())
    assert "1 scenes of the train split of own are left out" in capsys.readouterr().err
    tracks, windows = packer.tracks, sampler.draw(0)
    assert (windows.present.sum(axis=1) == 2).all() and len(tracks.recordings) == 2 * 4
    for row, column in np.argwhere(windows.present):
        scene, body = SCENES[2 * windows.scene[row]], windows.bodies[row, column]
        (own,) = np.flatnonzero(scene.mass == tracks.mass[body])
        np.testing.assert_array_equal(windows.positions[row, column, 0], scene.positions[0, own])
        view = tracks.recordings[body // 2]
        frame = np.abs(scene.positions[:, 0] - view.positions[0, 0]).sum(axis=1).argmin()
        assert own != 1 and abs(frame - (windows.start[row] + 1)) <= 3
    packed = packer.pack(windows, plan_capacities(sampler, packer, devices=1, most=1)[0])
    assert packed.tracked.layout.real.sum() == 8
    if preset != "quickstart":
        first = windows.bodies[windows.present][0]
        anchors = (tracks.size[first] * tracks.meshes[first].vertices[:4]).astype(np.float32)
        assert KDTree(packed.template[:, :4].reshape(-1, 3)).query(anchors)[0].max() == 0


def test_a_run_on_views_records_them_and_its_weights_expect_them(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rf.save(untrained(), "first.safetensors")
    rf.save(untrained(latent_width=8), "second.safetensors")
    settings = f"{SHORT} data.dir={data} data.name=own data.view=completed model.width=8 run.validate_every_epochs=1"
    settings += " training.epochs=1 training.updates_per_epoch=2 optimizer.warmup_updates=1 data.completion="
    train = ["train", "--config", "quickstart", "--workdir", "run"]
    assert main([*train, *flags(settings + "first.safetensors")]) == 0
    assert (rf.load("run").view, rf.load("run").source[-18:]) == ("completed", "in completed views")
    assert "validation_position_rmse" in Path("run/metrics.jsonl").read_text()
    assert main([*train, *flags(settings + "second.safetensors")]) == 1
    assert "dataset.completion" in capsys.readouterr().err

    np.savez("scene.npz", **rf.open_dataset(data, split="train").window("movi_1", start=0, frames=2, stride=1))
    assert main(["predict", "scene.npz", "--weights", "run", "--frames", "3", "--out", "out.npz"]) == 1
    assert "add --view completed" in capsys.readouterr().err


COMPLETION = (
    "data.name=own data.views_per_scene=6 windows.dataset_weights=1 training.batch_size=5 model.input_points=16"
)


def test_a_completion_sample_has_its_seen_points_on_its_surface_and_facing_x(data):
    config = read_config("completion", flags(f"{COMPLETION} windows.flawed_share=0 windows.surface_points=4000"))
    sampler, packer = make_batches(config, [rf.open_dataset(data, split="train")])
    batch = packer.pack(sampler.draw(0).split(2)[1], plan_capacities(sampler, packer, devices=2, most=1)[0])
    assert batch.real[:, 0].tolist() == [True, True, False]
    for seen, surface, (_, sine, _) in zip(batch.seen[:2], batch.pose(batch.on_mesh), batch.viewpoint, strict=False):
        assert KDTree(surface).query(seen)[0].max() < 0.01
        assert surface.mean(axis=0) @ np.array([np.sqrt(1 - sine**2), 0, sine]) < -0.02


def test_the_completion_network_learns_in_the_ordinary_trainer(data, tmp_path):
    settings = f"{COMPLETION} data.dir={data} windows.surface_points=32 training.epochs=2 training.updates_per_epoch=30"
    settings += " model.output_points=8 model.latent_width=16 model.first_width=24 model.second_width=24"
    settings += " optimizer.warmup_updates=1 optimizer.learning_rate=1e-2 run.log_every=10"
    assert main(["train", "--config", "completion", "--workdir", str(tmp_path), *flags(settings)]) == 0
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    losses, scores = ([line[key] for line in lines if key in line] for key in ("loss", "validation_chamfer"))
    assert losses[-1] < 0.7 * losses[0]
    model = rf.load(tmp_path)
    assert sum(chamfer_distances(model, rf.open_dataset(data, split="validation"))) == pytest.approx(scores[-1])


@pytest.mark.parametrize(
    ("preset", "setting", "message"),
    [
        ("tiny", "data.view=half", "must be one of full, seen, completed"),
        ("tiny", "data.views_per_scene=9", "whose data.view is full has no use"),
        ("tiny", "data.view=seen data.completion=mine", "whose data.view is seen has no use"),
        ("tiny", "loss=chamfer", "go only with each other"),
        ("completion", "loss=huber", "go only with each other"),
        ("completion", "data.view=seen", "of the completion network has no use"),
        ("completion", "windows.surface_points=9000", "between 1 and 8192"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(preset, setting, message):
    with pytest.raises(rf.InputError, match=message):
        check_config(read_config(preset, flags(setting)))


def test_a_config_without_the_keys_for_views_has_whole_shapes(tmp_path):
    values = presets.tiny().to_dict()
    values["data"] = {key: values["data"][key] for key in ("name", "dir", "source", "limit")}
    (tmp_path / "old.json").write_text(json.dumps(values))
    assert read_config(str(tmp_path / "old.json"), []) == presets.tiny()
