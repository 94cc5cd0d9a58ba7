"""`evaluate --view`."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.data.views.observing import Observer
from rigidformer_jax.evaluation.protocol import EvalCase, model_poses, warmup_batches
from rigidformer_jax.evaluation.published import published_for, published_notes
from rigidformer_jax.evaluation.report import evaluate
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.viewing.clip import COMPLETED, colour_of
from tests.recordings import falling, write_dataset
from tests.viewing.clips import assert_plays, kinds
from tests.views import in_view, untrained

pytest.importorskip("embreex")
SCENES = [falling(1, frames=12), in_view(2), in_view(3)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", scenes={"test": SCENES, "validation": SCENES[:1]}, origin=Origin("procedural"))
    return lambda flags: main(f"evaluate --weights free-flight --data data --split test {flags}".split())


def test_the_model_gets_the_observed_points_on_the_true_poses(small_model, dataset_of, tmp_path):
    dataset = dataset_of(*SCENES)
    case = EvalCase.of(dataset, 1).viewed(Observer(dataset), untrained().network)
    assert [each.frame for each in case.observations] == [3, 3]
    scenes = []
    for scene, view in zip(SCENES[1:], case.observations, strict=True):
        poses = [(rotation_matrix(scene.quaternions[:4, i]), scene.positions[:4, i, None]) for i in (0, 2)]
        paths = [0.17 * points @ turn.mT + place for points, (turn, place) in zip(view.points, poses, strict=True)]
        properties = {name: getattr(scene, name)[[0, 2]] for name in ("mass", "friction", "restitution")}
        scenes.append(rf.Scene.from_points(paths, **properties))
    expected = rf.rollout(small_model, scenes, 12)["obj_positions"][0, -1, 1, : len(case.observations[0].points[1])]

    positions, quaternions = model_poses(small_model, warmup_batches(dataset, [case])[0], case)
    moved = 0.17 * case.observations[0].points[1] @ rotation_matrix(quaternions[-1, 1]).T + positions[-1, 1]
    np.testing.assert_allclose(moved, expected, atol=1e-4)

    # Weights for a view are scored on it by default, and on no other.
    tuned = dataclasses.replace(small_model, view="completed", strides=(1,))
    summary = evaluate(tuned, dataset, tmp_path / "report", completion=untrained())
    errors = np.linalg.norm(positions[-1] - case.truth.positions[-1], axis=1).reshape(2, 2)
    assert summary["metrics"]["1"]["11"]["position_rmse"] == pytest.approx(np.sqrt((errors**2).mean(axis=1)).mean())
    assert (summary["view"], summary["completion"]["source"]) == ("completed", "untrained")
    for view in ("full", "seen"):
        with pytest.raises(rf.InputError, match="trained on the points that one depth camera sees, with"):
            evaluate(tuned, dataset, tmp_path / "other", view=view)


def test_clouds_whose_hulls_overlap_are_not_refused(dataset_of):
    dataset = dataset_of(in_view(2, size=0.5, places=np.array([[0, 0, 2], [40, 40, 2], [0.1, 0.2, 2.1]])))
    case = EvalCase.of(dataset, 1).viewed(Observer(dataset), rf.load("completion").network)
    (batch,) = warmup_batches(dataset, [case])
    assert "overlap" in rf.Scene(batch.scenes[0].bodies).overlap
    case.check(rf.load("compact"), batch)


def test_a_report_counts_the_observed_bodies_and_is_compared_only_with_its_like(run, tmp_path, capsys):
    assert [run(f"--view {view} --out {view}") for view in ("full", "seen", "completed")] == [0, 0, 0]
    assert "Stride 1: 4 of 8 bodies observed" in capsys.readouterr().out
    summary = json.loads((tmp_path / "seen/summary.json").read_text())
    assert (summary["bodies"], summary["completion"]) == ({"1": {"observed": 4, "all": 8}}, None)
    assert "Stride 1 leaves out 1 of 3 scenes, where no body is observed." in summary["notes"]
    assert main(["compare", "full", "seen", "completed", "--out", "all"]) == 0
    _, whole, partial = capsys.readouterr().out.split("Data: ")
    assert "  full" in whole and "  seen" in partial and "  completed" in partial


def test_the_viewer_tells_seen_points_from_completed_ones(run, tmp_path, monkeypatch):
    import viser

    colours, add = [], viser.SceneApi.add_point_cloud
    monkeypatch.setattr(viser.SceneApi, "add_point_cloud", lambda *x, **y: colours.append(x[3]) or add(*x, **y))
    assert run("--view completed --viewer --still --viewer-scene movi_2 --out report") == 0
    page = tmp_path / "report/rollout.html"
    assert (kinds(page, "truth"), kinds(page, "prediction")) == (["MeshMessage"] * 2, ["PointCloudMessage"] * 2)
    assert_plays(page, "truth", SCENES[1].positions[:, 2], body=1)
    assert set(map(tuple, colours[1])) == {colour_of(1), COMPLETED} and (colours[1] == COMPLETED).all(1).sum() == 512
    assert "Black: completed" in page.read_text(encoding="utf-8")
    truth, prediction = np.split(np.asarray(Image.open(tmp_path / "report/frame.png"))[70:430].max(axis=-1), 2, axis=1)
    assert (prediction < 70).sum() > 10 + (truth < 70).sum()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--view seen --split validation", "no body is observed at stride 1. The camera stands"),
        ("--view seen --viewer --viewer-scene movi_1", "no body of movi_1 is observed"),
        ("--view seen --completion completion", "for the completed view"),
        ("--view completed --completion compact", "not of a compact one"),
        ("--weights completion", "predict no motion"),
    ],
)
def test_a_bad_choice_writes_nothing(run, flags, cause, tmp_path, capsys):
    assert run(f"{flags} --out report") == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_published_figures_are_those_of_the_view_and_of_like_weights(dataset_of):
    dataset = dataset_of(*SCENES[:1] * len(SEEDS["test"]), name="movi_sphere", source="simulated")
    at_100 = [published_for(dataset, "completed", fine_tuned=x)["1"]["100"]["position_rmse"] for x in (False, True)]
    assert at_100 == [0.083, 0.093] and published_for(dataset, "seen").keys() == {"1"}
    note = list(published_notes(dataset, "completed", fine_tuned=False))[-1]
    assert "756 of 772 bodies, before" in note and "After that, they are 0.026 / 2.92, 0.054 / 6.23 and 0.093" in note
