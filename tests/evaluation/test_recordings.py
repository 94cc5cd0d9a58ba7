"""`evaluate` and `compare` on imported recordings."""

import csv
import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from rigidformer_jax.errors import InputError, install_line
from rigidformer_jax.evaluation import plots, protocol
from rigidformer_jax.evaluation.curves import curve_of, ragged_curve
from rigidformer_jax.evaluation.protocol import EvalCase
from rigidformer_jax.evaluation.relative import relative_errors, sizes_and_centres
from rigidformer_jax.evaluation.report import evaluate
from rigidformer_jax.geometry.mesh import Mesh
from tests.lab import RATE, SIZE, TABLE, driven, sliding
from tests.recordings import MESHES, falling, write_dataset
from tests.viewing.clips import assert_plays, messages


@pytest.fixture(autouse=True)
def figures(tmp_path, monkeypatch):
    """Those that would be saved."""
    monkeypatch.chdir(tmp_path)
    saved = []
    monkeypatch.setattr(plots, "_save", lambda figure, *_, **__: saved.append(figure))
    return saved


@pytest.fixture
def imported(dataset_of):
    return lambda *recordings: dataset_of(*recordings, source="imported")


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_errors_are_those_of_the_centre_over_the_longest_side():
    brick = Mesh((MESHES["cube"].vertices + 0.5) * [2, 1, 1], MESHES["cube"].faces)  # Its origin is a corner.
    sizes, centres = sizes_and_centres(sliding(), {"cube": brick})
    still, turned = np.array([[[1.0, 0, 0, 0]]]), np.array([[[0.0, 0, 0, 1]]])
    origin = np.zeros((1, 1, 3))
    errors = relative_errors((origin + [2 * SIZE, SIZE, 0.01], turned), (origin, still), sizes, centres)
    np.testing.assert_allclose(errors, [[[5, 180]]])


@given(st.lists(st.integers(4, 3000), min_size=1, max_size=6), st.integers(0, 3))
def test_a_ragged_curve_is_that_of_the_padded_rows(lengths, first):
    own = [np.random.default_rng(length).random(length) for length in lengths]
    padded = np.array([np.pad(row, (0, max(lengths) - len(row)), constant_values=np.nan) for row in own]).T
    expected = curve_of(5 * np.arange(first, len(padded)), padded[first:])
    np.testing.assert_allclose(ragged_curve(first, 5, own), expected, atol=1e-12)


@given(st.lists(st.integers(3, 20_000), min_size=1, max_size=8))
def test_no_recording_is_padded_to_a_far_longer_one(lengths):
    recordings = tuple(dataclasses.replace(falling(1), positions=np.empty((length, 0, 3))) for length in lengths)
    parts = EvalCase(1, 2, recordings, to_the_end=True).parts
    assert sorted(each.num_frames for part in parts for each in part.recordings) == sorted(lengths)
    assert all(part.num_steps < 2 * max(each.num_frames, 256) for part in parts for each in part.recordings)


def test_each_recording_is_scored_to_its_end_and_counts_once(imported, monkeypatch):
    monkeypatch.setitem(sys.modules, "pybullet", None)
    lengths = 30, 1500, 45
    scenes = [sliding(frames, speed=0, name=str(frames)) for frames in lengths]
    summary = evaluate(None, imported(*scenes), "report", strides=[1])
    # Free flight takes a resting body for one at the top of its parabola, half a frame after frame 0.
    expected = [np.mean(5 * np.arange(n) * np.arange(-1, n - 1)) / RATE**2 / SIZE * 100 for n in lengths]
    assert [float(row["position_percent"]) for row in rows("report/recordings.csv")] == pytest.approx(expected)
    score = summary["scores"]["1"]["model"]
    assert score["position_percent"] == pytest.approx(np.mean(expected))
    assert score["position_percent_standard_error"] == pytest.approx(np.std(expected, ddof=1) / 3**0.5)
    assert summary["metrics"]["1"]["1499"]["scenes"] == 1
    assert summary["notes"] == [f"PyBullet is left out: it is not installed. Run: {install_line('pybullet')}"]


def test_a_solver_and_pybullet_follow_forces_kinematic_bodies_and_each_world(capsys):
    pytest.importorskip("pybullet")
    # Their gravities differ, so each runs alone, in the program that the solver's tests compile.
    scenes = [driven(50), driven(33, 9.61, "other")]
    write_dataset(Path("data"), scenes={"test": scenes})
    flags = "--weights hybrid --data data --split test --out report --viewer"
    assert main(["evaluate", *flags.split()]) == 0
    summary = json.loads(Path("report/summary.json").read_text())
    assert (list(summary["scores"]), summary["warmup_frames"]) == (["1"], 1)
    for row in rows("report/recordings.csv"):
        for who in ("", "pybullet_"):
            assert float(row[f"{who}position_percent"]) < 0.5 and float(row[f"{who}rotation_mae_deg"]) < 0.2
        assert float(row["free_flight_position_percent"]) > 50
    printed = capsys.readouterr().out
    assert "PyBullet " in printed and "2 kinematic bodies" in printed

    page = Path("report/rollout.html")
    assert "In real time. Squares of 0.1 m" in page.read_text(encoding="utf-8")
    assert max(time for time, _ in messages(page)) == pytest.approx(49 / RATE)
    for track in ("truth", "prediction", "engine"):
        assert_plays(page, track, scenes[0].positions[:, 0])
    moves = (each for _, each in messages(page) if each["type"] == "SetPositionMessage")
    heights = {each["name"]: each["position"][2] for each in moves}
    assert heights["/engine/body 2"] / heights["/engine/body 1"] == pytest.approx(0.3 / (SIZE / 2), rel=0.01)


def test_a_learned_network_works_at_any_height_and_says_what_it_is_not_told(small_model, dataset_of):
    # Rounding decides the point order of a symmetric body, so that would depend on the height.
    random = np.random.default_rng(0)
    meshes = {key: Mesh(x.vertices * random.uniform(0.9, 1, x.vertices.shape), x.faces) for key, x in MESHES.items()}
    model, high = dataclasses.replace(small_model, strides=(1,)), falling(1)
    stated = {"floor_friction": 1.0, "inertia": np.tile(np.eye(3) / 50, (2, 1, 1))}
    summaries = []
    for height, more in ((0, {}), (TABLE, stated), (-10, {})):
        positions = high.positions + np.float32([-25, -25, height + 1 - high.positions[0, :, 2].min()])
        recording = dataclasses.replace(high, positions=positions, floor_height=height, **more)
        dataset = dataset_of(recording, meshes=meshes, source="imported")
        summaries.append(evaluate(model, dataset, str(height), pybullet=False))
    first, *others = (each["scores"]["1"]["model"]["position_percent"] for each in summaries)
    assert others == pytest.approx([first] * 2, rel=1e-2)
    floor, inertia = summaries[1]["notes"]
    assert not summaries[0]["notes"] and "floor friction 1" in floor and "inertia" in inertia


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"frame_rate": 148.0}, "frame rate is 148 Hz"),
        ({"gravity": (0, 0, -3.7)}, "scene movi_1 at stride 1: gravity is"),
        ({"kinematic": np.array([False, True])}, "scene movi_1 at stride 1: body 1: .* kinematic bodies"),
        ({"torques": np.ones((40, 2, 3))}, "scene movi_1 at stride 1: .* not trained with torques"),
        ({"kinematic": np.array([True, True])}, "all bodies of movi_1 are kinematic"),
    ],
)
def test_a_learned_network_is_refused_by_name(imported, monkeypatch, change, cause):
    monkeypatch.delattr(protocol, "model_poses")
    with pytest.raises(InputError, match=cause):
        evaluate(rf.load("compact"), imported(dataclasses.replace(falling(1), **change)), "report")
    assert not Path("report").exists()


def test_compare_shows_scores_and_pybullet_whatever_the_warmup(imported, figures, capsys):
    pytest.importorskip("pybullet")
    poses = dataclasses.replace(sliding(30, 0.5, "poses"), velocities=None, angular_velocities=None)
    summary = evaluate(None, imported(sliding(), poses), "first", strides=[1])
    assert summary["scores"]["1"]["pybullet"]["position_percent"] < 2
    path = Path(shutil.copytree("first", "second"), "summary.json")
    path.write_text(json.dumps(summary | {"warmup_frames": 1}))
    old = Path(__file__).with_name("report-0.1.0")
    assert main(["compare", "first", "second", str(old), "--out", "out", "--strides", "1"]) == 0

    printed, score = capsys.readouterr().out, summary["scores"]["1"]["model"]["position_percent"]
    assert printed.count("Data: ") == 2 and printed.count(f"{score:.2f}±") == 2 and printed.count("PyBullet") == 1
    assert f"{score:.2f}$" in Path("out/table.tex").read_text()
    assert [float(row["position_percent"]) for row in rows("out/scores.csv") if row["predictor"] == "model"] == [
        score
    ] * 2
    for figure in figures:
        assert "PyBullet" in [text.get_text() for text in figure.legends[0].get_texts()]
        assert "% of size" in figure.axes[0].get_title()
