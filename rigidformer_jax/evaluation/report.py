"""Runs the protocol and writes its report."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.views.observing import Observer
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation import protocol
from rigidformer_jax.evaluation.formats import Summary, check_label, csv_numbers, csv_text, write_csv, write_curves
from rigidformer_jax.evaluation.protocol import EvalCase, PoseSequence
from rigidformer_jax.evaluation.scores import Scorer, Scores
from rigidformer_jax.evaluation.summary import caveats, summarise
from rigidformer_jax.files import PathLike, atomic
from rigidformer_jax.networks.completion.complete import bundled_completion, completion_network
from rigidformer_jax.networks.model import Model, View
from rigidformer_jax.terminal import with_progress


def evaluate(
    model: Model | None,
    dataset: Dataset,
    out: PathLike,
    *,
    view: View | None = None,
    completion: Model | None = None,
    label: str | None = None,
    on_rollout: Callable[[Path, EvalCase, PoseSequence], None] | None = None,
) -> Summary:
    """Scores a model by the benchmark's protocol, at every stride that it was trained for, and writes a report.

    Args:
        model: what `load` returns, or None to score free flight at strides 1, 5 and 10.
        dataset: one split, from `open_dataset`.
        out: a new or empty folder. It gets `summary.json`, `scenes.csv`, `curves.csv`, `errors.png` and
            `errors.pdf`, all or none.
        view: what the model is given of each body: its "full" mesh, the points "seen" by one depth camera, or those
            "completed". A partial view scores only the observed bodies. By default it is `model.view`.
        completion: the weights that complete, from `load`. The bundled ones by default.
        label: the report's name in `compare`.
        on_rollout: called for each stride with the folder that becomes `out`, the case, and the predicted
            `positions` [steps, bodies, 3] in metres and `quaternions` [steps, bodies, 4], w first. It may add files.

    Returns:
        What `summary.json` holds. `["metrics"]["1"]["100"]` has the means over scenes at stride 1 and frame 100:
        `position_rmse` and `penetration_depth` in metres, `rotation_rmse_deg` and `rotation_mae_deg` in degrees.
        Keys such as `position_rmse_ci95_low` and `position_rmse_ci95_high` bound each mean's 95% confidence interval.

    Raises:
        InputError: if `out` is taken, the frame rates differ, no scene is long enough, the model refuses a scene or
            the view, no body is observed, or a rollout is not finite.
    """
    check_label(label)
    strides, view = protocol.strides_of(model), protocol.view_for(model, view)
    if completion is not None and view != "completed":
        raise InputError(f"completion weights are for the completed view, but the view is {view}.")
    completion = completion or bundled_completion() if view == "completed" else None
    network = None if completion is None else completion_network(completion)
    if model is not None and model.frame_rate != dataset.frame_rate:
        raise InputError(
            f"{dataset.title}: its frame rate is {dataset.frame_rate:g} Hz, "
            f"but the weights are for {model.frame_rate:g} Hz."
        )
    cases = protocol.cases_of(dataset, strides)

    # Entered before the work, so that a folder which is taken or cannot be written costs no time.
    with atomic(out) as folder:
        folder.mkdir()
        scorer, results, observer = Scorer(dataset.meshes), [], Observer(dataset)
        if view != "full":
            with naming(dataset.title):
                cases = [case.viewed(observer, network) for case in cases]
        # A scene does not say what its points are, and the view has been checked.
        runner = model if model is None or model.view == "full" else dataclasses.replace(model, view="full")
        if runner is not None:
            batches = protocol.warmup_batches(dataset, cases)
            with naming(dataset.title):
                for batch, case in zip(batches, cases, strict=True):
                    case.check(runner, batch)
        for index, case in with_progress(enumerate(cases), "Evaluating strides", total=len(cases)):
            with naming(f"stride {case.stride}"):
                predicted = None if runner is None else protocol.model_poses(runner, batches[index], case)
            if on_rollout is not None:
                on_rollout(folder, case, predicted or protocol.free_flight(case))
            results.append(scorer.score(case, predicted))

        from rigidformer_jax.evaluation.plots import write_report_plot  # Matplotlib is slow to import.

        notes = [*caveats(dataset, results, strides, scorer.shapes), *observer.departures()]
        summary = summarise(model, dataset, results, notes, label, view, completion)
        (folder / "summary.json").write_text(json.dumps(summary, indent=1, allow_nan=False) + "\n")
        write_scenes(results, folder / "scenes.csv")
        curves = {scores.case.stride: scores.curves for scores in results}
        write_curves(curves, folder / "curves.csv")
        write_report_plot(curves, summary, folder / "errors")
    return summary


def write_scenes(results: Sequence[Scores], path: Path) -> None:
    """A CSV file with a row for each scene, stride and scored frame."""
    rows = []
    for scores in results:
        case, frames = scores.case, np.array(scores.case.scored_frames)
        table = np.stack([column[frames // case.stride].T for column in scores.columns.values()], axis=-1)
        for recording, last, own in zip(case.recordings, case.last_steps, csv_numbers(table), strict=True):
            about = csv_text(recording.name), recording.num_bodies, case.stride
            reached = frames[frames <= last * case.stride].tolist()
            rows += [(*about, frame, *values) for frame, values in zip(reached, own, strict=False)]
    write_csv(path, ["scene", "bodies", "stride", "frame", *results[0].columns], rows)
