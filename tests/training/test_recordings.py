"""Fine-tuning and `identify`, on a cube whose motion is known in closed form and whose stated properties are wrong."""

import dataclasses
import json

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import loky
import numpy as np
import pytest
from hypothesis import given

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.sampling.rollouts import RolloutPacker, RolloutSampler, RolloutSettings
from rigidformer_jax.data.sampling.solver_packing import ColliderPacker
from rigidformer_jax.data.sampling.tracks import Tracks
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.mesh import Mesh, format_obj
from rigidformer_jax.geometry.primitives import BOX_CORNERS, convex
from rigidformer_jax.networks.network import HostRngs
from rigidformer_jax.training.devices import devices_for
from rigidformer_jax.training.fitting import Problem
from rigidformer_jax.training.prefetcher import plan_capacities
from rigidformer_jax.training.recipe import make_trainer
from rigidformer_jax.training.rollouts import RolloutTrainer
from rigidformer_jax.world.packed import Scale
from tests.models import tensors_of

RATE, G, TABLE, SIDE = 150, 9.81, 0.75, 0.1
FRICTION, RESTITUTION, MASS = 0.3, 0.6, 0.4
CUBE: Mesh = convex(BOX_CORNERS * SIDE)


def arrays(x, z, **more):
    still = {"quaternions": np.tile([1.0, 0, 0, 0], (len(x), 1, 1)), "shape": ("cube",), "size": np.ones(1)}
    stated = {"mass": np.ones(1), "friction": np.array([0.5]), "restitution": np.array([0.2]), "frame_rate": RATE}
    world = {"gravity": (0, 0, -G), "floor_height": TABLE, "floor_friction": 1, "floor_restitution": 1}
    return {"positions": np.stack([x, 0 * x, TABLE + SIDE / 2 + z], -1)[:, None], **still, **stated, **world, **more}


def slide(speed, frames=50):
    time = np.minimum(np.arange(frames) / RATE, speed / (FRICTION * G))
    return arrays(speed * time - FRICTION * G * time**2 / 2, 0 * time)


def pushed(force, frames=40):
    x = (force / MASS - FRICTION * G) * (np.arange(frames) / RATE) ** 2 / 2
    return arrays(x, 0 * x, forces=np.tile([force, 0.0, 0.0], (frames, 1, 1)))


def bounce(height):
    """Until just before its second landing."""
    lands = np.sqrt(2 * height / G)
    time = np.arange(int(lands * (1 + 2 * RESTITUTION) * RATE)) / RATE
    later = time - lands
    return arrays(
        0 * time, np.where(later < 0, height - G * time**2 / 2, G * later * (RESTITUTION * lands - later / 2))
    )


def imported(folder, recordings, split="train"):
    (folder / "raw").mkdir()
    (folder / "raw/cube.obj").write_bytes(format_obj(CUBE))
    for index, recording in enumerate(recordings):
        np.savez(folder / f"raw/{index}.npz", **recording)
    assert main(["import", str(folder / "raw"), "--split", split, "--out", str(folder / "data")]) == 0
    return folder / "data"


def in_memory(*recordings):
    made = tuple(Recording(name=str(index), **each) for index, each in enumerate(recordings))
    return Dataset("own", "train", made, {"cube": CUBE}, Origin("imported"))


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("slides"), [slide(0.6, 35), slide(1.2), slide(0.8, 44), slide(1.0)])


def finetune(data, workdir, *more, **settings):
    settings = {"data.dir": data, "training.batch_size": 15, "training.epochs": 6, "windows.steps": 12} | settings
    flags = [f"--config.{key}={value}" for key, value in (settings | {"training.updates_per_epoch": 5}).items()]
    return main(["train", "--config", "finetune", *flags, "--workdir", str(workdir), *more])


def scores(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {line["update"]: line for line in lines if "validation_score" in line}


def test_finetuning_learns_the_true_friction_and_reports_what_evaluate_does(slides, tmp_path, capsys):
    assert finetune(slides, tmp_path / "run", "--stop-after", "10") == 0
    assert main(["train", "--config", str(tmp_path / "run/config.json")]) == 0
    found, output = scores(tmp_path / "run"), capsys.readouterr().out
    best = min(found.values(), key=lambda line: line["validation_score"])
    assert list(found) == [0, 5, 10, 15, 20, 25, 30]
    assert best["validation_score"] < found[0]["validation_score"] / 3
    assert f"before: {found[0]['validation_score']:.2f}, " in output
    assert f"after:  {best['validation_score']:.2f}, " in output

    # With no validation split, the last recording stood in for one.
    data, report = imported(tmp_path, [slide(1.0)], "test"), tmp_path / "report"
    flags = ["--data", str(data), "--split", "test", "--no-pybullet", "--out", str(report)]
    assert main(["evaluate", "--weights", str(tmp_path / "run"), *flags]) == 0
    reported = json.loads((report / "summary.json").read_text())["scores"]["1"]["model"]["position_percent"]
    assert reported == pytest.approx(best["validation_position_percent"], rel=1e-3)


def test_a_run_that_only_gets_worse_stops_and_leaves_the_starting_weights(slides, tmp_path, capsys):
    for _ in range(2):
        assert finetune(slides, tmp_path / "run", **{"optimizer.learning_rate": 10, "run.patience": 2}) == 0
        assert list(scores(tmp_path / "run")) == [0, 5, 10]
        assert "weights are the starting ones" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "run"), "--weights", "ema", "--out", str(tmp_path / "out.safetensors")]) == 0
    for source in ("run", "out.safetensors"):
        np.testing.assert_equal(tensors_of(rf.load(tmp_path / source)), tensors_of(rf.load("hybrid")))


def test_a_few_bodies_are_finetuned_on_the_hosts_cores_beside_a_gpu(slides, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    assert finetune(slides, tmp_path / "run", "--stop-after", "2") == 0
    assert "15 windows a batch on 2 cpu cores" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["update"] == 2


@pytest.mark.parametrize(
    ("cores", "batch_size", "bodies", "used"), [(1, 7, 4, 1), (3, 7, 4, 3), (16, 7, 9, 7), (16, 32, 1, 4)]
)
def test_cores_take_the_step_of_the_whole_batch(cores, batch_size, bodies, used, monkeypatch):
    class Quadratic(RolloutTrainer):
        def _objective(self, start, windows):
            def losses_at(weights, mode):
                loss = jnp.sum((weights["inertia.offset"] - windows) ** 2 * (windows > 0))
                return {"loss": loss, "frames": jnp.sum(windows > 0)}, self.network(weights)

            return losses_at

    monkeypatch.setattr(loky, "cpu_count", lambda: cores)
    trainer = Quadratic(**vars(make_trainer(presets.PRESETS["finetune"](), updates_per_epoch=1)))
    devices = devices_for(trainer, batch_size=batch_size, bodies=bodies)
    targets = np.arange(1, batch_size + 1, dtype=np.float32)
    shards = [np.pad(own, (0, batch_size - len(own))) for own in np.array_split(targets, used)]
    assert devices.count == used
    update, state = devices.compile(devices.lower(shards[0])), devices.start(rf.load("hybrid").network.tensors())
    report = devices.read(update(state, devices.shard(shards), devices.shard([np.int32(1)] * used))[1])
    assert report.metrics["loss"] == pytest.approx(np.mean(targets**2))
    assert report.metrics["gradient_norm"] == pytest.approx(2 * targets.mean())
    assert report.healthy and report.stop_asked


def test_the_papers_network_is_finetuned_at_a_scale_that_its_file_keeps(slides, tmp_path, capsys):
    sizes = rf.NetworkConfig(12, 1, 2, 8, 8, 8, depth=1)  # the soonest to compile
    network = rf.RigidFormer(sizes, rngs=HostRngs(np.random.default_rng(0), None))
    rf.save(rf.Model(network, (1, 5, 10), 240.0, "random"), start := tmp_path / "start.safetensors")
    small = {"windows.steps": 4, "training.epochs": 1, "training.batch_size": 4}
    assert finetune(slides, tmp_path / "run", init_from=start, **small) == 0
    found = scores(tmp_path / "run")
    assert found[5]["validation_score"] < found[0]["validation_score"]
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "out.safetensors")]) == 0
    model = rf.load(tmp_path / "out.safetensors")
    assert (model.frame_rate, model.strides) == (RATE, (1,))
    assert model.network.scale == Scale((5 * RATE / 240) ** 2, 5, 1.5)
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "out.pth")]) == 1
    assert "another scale" in capsys.readouterr().err


def test_a_network_at_a_scale_moves_a_small_scene_as_it_does_the_large_one():
    def moved(model, length, mass, **timing):
        start = {"positions": [[0, 0, 0.8 * length]], "velocities": np.sqrt(length) * np.array([[2, 0, -2]])}
        scene = rf.Scene.from_meshes(
            [CUBE.vertices * 10 * length], **start, mass=mass, friction=0.5, restitution=0.5, **timing
        )
        return rf.rollout(model, scene, 12)["positions"] / length

    model = rf.load("compact")
    small = dataclasses.replace(model, network=model.network.at_scale(Scale(64, 5, 100)), frame_rate=384, strides=(1,))
    np.testing.assert_allclose(moved(small, 1 / 64, 0.01, frame_rate=384), moved(model, 1, 1, stride=5), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config", "finetune"], "give --config.data.dir"),
        (["--config", "finetune", "--config.loss=huber"], "go only with each other"),
        (["--config", "finetune", "--config.init_from="], "must name weights"),
        (["--config", "finetune", "--config.init_from=small", "DATA"], "forces"),
        (["--config", "tiny", "--config.data.name=imported", "DATA"], "forces or kinematic bodies"),
    ],
)
def test_what_cannot_be_trained_is_refused(flags, cause, tmp_path, capsys):
    flags = [f"--config.data.dir={imported(tmp_path, [pushed(2.0)])}" if flag == "DATA" else flag for flag in flags]
    assert main(["train", *flags, "--workdir", str(tmp_path / "run")]) == 1
    assert cause in capsys.readouterr().err


def test_identify_recovers_known_values_and_says_what_the_data_leaves_open(tmp_path, capsys):
    data = imported(tmp_path, [slide(0.7), slide(1.1), bounce(0.1), bounce(0.17), pushed(2.0)])
    flags = ["identify", "--data", str(data), "--fit", "friction", "restitution", "mass", "inertia"]
    assert main([*flags, "--out", str(tmp_path / "fit")]) == 0
    found = {each["name"]: each for each in json.loads((tmp_path / "fit/identified.json").read_text())["estimates"]}
    for name, truth in {"friction": FRICTION, "restitution": RESTITUTION, "mass": MASS}.items():
        assert found[name]["determined"]
        assert found[name]["value"] == pytest.approx(truth, rel=0.03)
        assert found[name]["low"] < truth < found[name]["high"]
    assert "cube, inertia: not determined" in capsys.readouterr().out  # Nothing turns.
    assert main([*flags, "--out", str(tmp_path / "fit")]) == 1

    result = rf.identify(in_memory(pushed(2.0)), ["friction", "mass", "restitution"])
    assert not any(each.determined for each in result.estimates)  # One push tells only force / mass - friction * g.
    assert result.after[0] < 0.02 * result.before[0]


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["data"], "open_dataset"), ([in_memory(slide(1)), ["spin"]], "fit is")]
)
def test_identify_refuses_bad_arguments(arguments, cause):
    with pytest.raises(rf.InputError, match=cause):
        rf.identify(*arguments)


@given(st.integers(0, 999))
def test_a_fit_ignores_outliers_and_leaves_open_what_only_a_sum_tells(seed):
    random = np.random.default_rng(seed)
    truth, slopes = random.uniform(-1, 1, 4), random.normal(0, 20, (200, 3, 2))
    noise = random.normal(0, 0.1, (200, 3)) + 50 * (random.random((200, 1)) < 0.05)

    def residuals(x):  # The last parameter does nothing.
        return slopes @ [x[0] - truth[0], (x - truth)[1:3].sum()] + noise

    problem = Problem(residuals, np.full(200, 1 / 200), np.full(4, -3.0), np.full(4, 3.0))
    fit = problem.solve(problem.scanned(np.zeros(4)), tolerance=0.05)
    assert fit.best[0] == pytest.approx(truth[0], abs=0.005)
    assert truth[0] - 0.05 < fit.low[0] < truth[0] < fit.high[0] < truth[0] + 0.05
    assert ((fit.high - fit.low)[1:] > 2).all()


@given(st.integers(0, 999), st.integers(1, 3))
def test_a_batch_of_rollouts_has_its_recordings_motion_forces_and_world(seed, stride):
    ramp = np.arange(40.0)[:, None, None] * [1, 0, 0]
    recordings = [pushed(2.0) | {"forces": ramp}, pushed(3.0, 12), pushed(2.5) | {"gravity": (0, 0, -3.0)}]
    tracks = Tracks([in_memory(*recordings)])
    sampler = RolloutSampler(tracks, RolloutSettings(8, stride, 0.2), batch_size=4, seed=seed, solver=True)
    packer = RolloutPacker(ColliderPacker(tracks, stride))
    windows = sampler.draw(0)
    batch = packer.pack(windows, plan_capacities(sampler, packer, devices=1, most=1)[0])
    for slot, window in enumerate(batch.windows.colliders.scene):
        own, first = recordings[windows.scene[window]], windows.start[window] + stride
        steps = min(8, (len(own["positions"]) - 1 - first) // stride)
        assert (batch.left[:, slot] > 0).sum() == steps > 0
        assert batch.windows.gravity == pytest.approx(own["gravity"])
        means = own["forces"][first : first + steps * stride, 0].reshape(steps, stride, 3).mean(axis=1)
        np.testing.assert_allclose(batch.controls.forces[:steps, slot], means, atol=1e-5)
        x, _, z = batch.windows.tracked.positions[slot, 2]
        assert (x, z) == pytest.approx((own["positions"][first, 0, 0], SIDE / 2), abs=1e-6)
        assert batch.windows.velocities[slot, 0, 0] == pytest.approx(2 * x * RATE / first, rel=1e-3)


def test_no_window_for_a_fit_starts_from_a_velocity_across_an_impact():
    sampler = RolloutSampler(
        Tracks([in_memory(bounce(0.1))]), RolloutSettings(4, 1, 0), batch_size=1, seed=0, solver=True
    )
    (windows,), lands = sampler.covering(1, most=100), np.sqrt(2 * 0.1 / G) * RATE
    assert set(range(1, 40)) - set(windows.start + 1) == {int(lands), int(lands) + 1}


def test_windows_start_alike_from_backward_differences_and_from_instant_velocities():
    time = np.arange(-1, 10) / RATE
    flight, instant = arrays(time, 1 + time - G * time**2 / 2), [1, 0, 1] - time[1:, None, None] * [0, 0, G]
    later = {key: flight[key][1:] for key in ("positions", "quaternions")} | {"angular_velocities": 0 * instant}
    for velocities in (np.diff(flight["positions"], axis=0) * RATE, instant):
        tracks = Tracks([in_memory(flight | later | {"velocities": velocities})])
        sampler = RolloutSampler(tracks, RolloutSettings(2, 1, 0), batch_size=2, seed=0, solver=True)
        packer, windows = ColliderPacker(tracks, 1), sampler.at(np.zeros(2, int), np.array([0, 4]))
        batch = packer.pack(windows, plan_capacities(sampler, packer, devices=1, most=1)[0])
        expected = np.array([velocities[0, 0], instant[4, 0]])[batch.colliders.scene]
        np.testing.assert_allclose(batch.velocities[:, 0], expected, atol=1e-5)
