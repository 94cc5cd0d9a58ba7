import csv
import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import open_dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.engines import kubasic, movi
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation import report
from rigidformer_jax.evaluation.protocol import EvalCase
from rigidformer_jax.evaluation.published import published_for
from rigidformer_jax.evaluation.report import evaluate, write_scenes
from rigidformer_jax.evaluation.scores import Scorer
from rigidformer_jax.geometry.mesh import Mesh, parse_obj
from rigidformer_jax.networks.weights import save
from tests.recordings import MESHES, falling, snapshot, write_dataset


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(weights="free-flight", *, data="data", split="test", out="report", more=()):
    return main(["evaluate", "--weights", weights, "--data", data, "--split", split, "--out", out, *more])


def read(folder):
    with (folder / "scenes.csv").open(newline="", encoding="utf-8") as file:
        return json.loads((folder / "summary.json").read_text()), list(csv.DictReader(file))


def test_free_flight_on_the_benchmark(reference_data, tmp_path, monkeypatch, capsys):
    pytest.importorskip("pybullet")
    monkeypatch.setattr(movi, "NUM_FRAMES", 101)
    objs = kubasic.read_kubasic(reference_data / "kubasic")
    scenes = {"test": [movi.simulate_scene(movi.VARIANTS["movi_a"], objs, seed) for seed in SEEDS["test"]]}
    meshes = {shape: parse_obj(obj) for shape, obj in objs.items()}
    write_dataset(tmp_path / "data", "movi_a", scenes=scenes, meshes=meshes, origin=Origin("simulated"))
    assert command() == 0

    summary, _ = read(tmp_path / "report")
    for frame, expected in (("50", (0.0818, 5.301)), ("100", (0.3303, 17.689))):
        cell = summary["metrics"]["1"][frame]
        assert (round(cell["position_rmse"], 4), round(cell["rotation_rmse_deg"], 3)) == expected
    assert summary["truth"]["1"]["100"]["penetration_depth"] < 1e-3 < cell["penetration_depth"]
    lines = capsys.readouterr().out.splitlines()
    row = next(index for index, line in enumerate(lines) if "0.3303 / 17.69" in line)
    assert "0.145 / 17.57" in lines[row]
    assert f"±{cell['position_rmse_ci95_high'] - cell['position_rmse']:.4f} /" in lines[row + 1]


def test_a_models_report(small_model, tmp_path, capsys):
    name, source = '[/b] $\\oops{$, "é"', "[/red] $\\oops{$ \x1b[2J"
    write_dataset(
        tmp_path / "data", scenes={"test": [dataclasses.replace(falling(1), name=name)]}, origin=Origin("procedural")
    )
    model = dataclasses.replace(small_model, strides=(1, 7, 10), source=source)
    save(model, "model.safetensors")
    assert command("model.safetensors", more=["--label", name]) == 0

    summary, rows = read(tmp_path / "report")
    assert {stride: list(cells) for stride, cells in summary["metrics"].items()} == {"1": ["25", "39"], "7": ["35"]}
    assert summary["data"]["sha256"] == open_dataset("data", split="test").fingerprint
    assert summary["data"]["scope"] == "procedural, not the benchmark; a subset, 1 of 120 test scenes"
    assert summary["free_flight"]["1"]["39"]["position_rmse"] < 1e-3 < summary["metrics"]["1"]["39"]["position_rmse"]
    assert [(row["scene"], row["stride"], row["frame"]) for row in rows][-1] == (name, "7", "35")
    assert float(rows[-1]["rotation_mae_deg"]) == summary["metrics"]["7"]["35"]["rotation_mae_deg"]
    assert (tmp_path / "report/errors.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "report/errors.pdf").read_bytes().startswith(b"%PDF")
    assert summary["label"] == name
    assert summary["metrics"]["1"]["39"]["position_rmse_ci95_high"] is None  # There is one scene.
    printed = capsys.readouterr().out
    assert "[/red] $\\oops{$ \\x1b[2J" in printed
    assert "Stride 10 leaves out 1 of 1 scenes" in printed

    other = evaluate(jax.tree.map(lambda tensor: tensor / 2, model), open_dataset("data", split="test"), "other")
    assert other["weights"]["sha256"] != summary["weights"]["sha256"]


def test_names_stay_text_in_the_table_of_scenes(dataset_of, tmp_path):
    inert = {"=1+1": "'=1+1", "@SUM(1)": "'@SUM(1)", " +1": "' +1", "-1": "'-1", "a;=1": "a;'=1", "\t=1": "\\t=1"}
    inert |= {"\x1b[2J\n": "\\x1b[2J\\n", **{name: name for name in ("drop-1=2", "é\u00a0落\u3000下", "a;b")}}
    dataset = dataset_of(*(dataclasses.replace(falling(1, shape=["cube"], frames=5), name=name) for name in inert))
    write_scenes([Scorer(dataset.meshes).score(EvalCase.of(dataset, 1), [None])], tmp_path / "scenes.csv")
    with open("scenes.csv", newline="", encoding="utf-8") as file:
        assert [row["scene"] for row in csv.DictReader(file)] == list(inert.values())


def test_scenes_of_unequal_length_count_while_they_last(dataset_of, tmp_path):
    evaluate(None, dataset_of(falling(1, frames=30), falling(2, frames=4), falling(3, frames=900)), "report")
    summary, rows = read(tmp_path / "report")
    cells = summary["metrics"]["1"]
    assert [(int(frame), cell["scenes"]) for frame, cell in cells.items()] == [
        *((frame, 2) for frame in (25, 29)),
        *((frame, 1) for frame in (50, 75, 100, 200, 300, 400)),
    ]
    for frame, cell in cells.items():
        errors = [float(row["rotation_rmse_deg"]) for row in rows if (row["stride"], row["frame"]) == ("1", frame)]
        assert cell["rotation_rmse_deg"] == pytest.approx(np.mean(errors))


def test_the_shortest_recordings_of_point_clouds(tmp_path, capsys):
    clouds = {shape: Mesh(mesh.vertices, mesh.faces[:0]) for shape, mesh in MESHES.items()}
    write_dataset(
        tmp_path / "data", scenes={"test": [falling(1, frames=3)]}, meshes=clouds, origin=Origin("procedural")
    )
    assert command() == 0
    summary, rows = read(tmp_path / "report")
    assert summary["warmup_frames"] == 2
    assert summary["metrics"]["1"]["2"]["penetration_depth"] is None
    assert rows[0]["penetration_depth"] == ""
    assert "not measured for bodies without faces: cube, sphere" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "scenes", "shown"),
    [
        ({}, 120, True),
        ({"source": "official"}, 120, True),
        ({}, 119, False),
        ({"split": "validation"}, 120, False),
        ({"source": "procedural"}, 120, False),
        ({"source": "imported"}, 120, False),
    ],
)
def test_published_figures_need_the_whole_test_split(dataset_of, change, scenes, shown):
    dataset = dataset_of(*[falling(1)] * scenes, **{"name": "movi_b", "source": "simulated"} | change)
    assert bool(published_for(dataset)) == shown


@pytest.mark.parametrize("out", ["data", "data/manifest.json"])
def test_nothing_is_overwritten_and_no_work_is_done(tmp_path, monkeypatch, capsys, out):
    before = snapshot(write_dataset(tmp_path / "data").parent)
    monkeypatch.delattr(report, "Scorer")
    assert command("absent.safetensors", out=out) == 1
    assert "never overwritten" in capsys.readouterr().err
    with pytest.raises(InputError, match="never overwritten"):
        evaluate(None, open_dataset("data", split="test"), out)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"weights": "absent.safetensors"}, "absent.safetensors: no such file"),
        ({}, {"data": "absent"}, "holds no dataset"),
        ({}, {"split": "validation"}, "no 'validation' split"),
        ({}, {"more": ["--dataset", "movi_b"]}, "does not hold movi_b"),
        ({}, {"more": ["--label", " "]}, "it must be some text"),
        ({}, {"out": "model.safetensors/report"}, "model.safetensors"),
        ({"frame_rate": 60.0}, {}, "240 Hz, but the weights were trained for 60 Hz"),
        ({"strides": (20,)}, {}, "no scene has the 41 frames"),
    ],
)
def test_bad_input(small_model, tmp_path, capsys, change, arguments, message):
    write_dataset(tmp_path / "data")
    save(dataclasses.replace(small_model, **change), "model.safetensors")
    assert command(**{"weights": "model.safetensors"} | arguments) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["data", "model.safetensors"]


def test_a_diverging_model_leaves_no_report(small_model, dataset_of):
    with pytest.raises(InputError, match=r"stride 1: .* not finite"):
        evaluate(jax.tree.map(lambda tensor: tensor * np.nan, small_model), dataset_of(falling(1)), "report")
    assert os.listdir() == []


def test_a_refused_scene_is_named_before_any_rollout(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(report.protocol, "model_poses")
    write_dataset(tmp_path / "data", scenes={"test": [falling(1), dataclasses.replace(falling(7), size=[0.5, 20])]})
    assert command("compact") == 1
    assert "test split of own: scene movi_7 at stride 1: body 1: it is 20" in capsys.readouterr().err
    assert os.listdir() == ["data"]


def test_matplotlib_waits_for_the_plot():
    code = "import sys, rigidformer_jax.evaluation.report; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
