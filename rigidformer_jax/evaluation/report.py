"""Runs the protocol and writes its report."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.views.observing import Observer
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation import protocol
from rigidformer_jax.evaluation.engine import pybullet_runs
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
    strides: Sequence[int] | None = None,
    pybullet: bool = True,
    on_rollout: Callable[[Path, EvalCase, PoseSequence], None] | None = None,
) -> Summary:
    """Scores a model, and writes a report. Imported recordings are scored whole, and others as the benchmark does.

    Args:
        model: what `load` returns, or None to score free flight at strides 1, 5 and 10.
        dataset: one split, from `open_dataset`.
        out: a new or empty folder. It gets `summary.json`, `scenes.csv`, `curves.csv`, `errors.png` and
            `errors.pdf`, and for imported recordings `recordings.csv`: all or none.
        view: what the model is given of each body: its "full" mesh, the points "seen" by one depth camera, or those
            "completed". A partial view scores only the observed bodies. By default it is `model.view`.
        completion: the weights that complete, from `load`. The bundled ones by default.
        label: the report's name in `compare`.
        strides: by default all that the weights were trained for, but only 1 for `hybrid` on imported recordings.
        pybullet: whether to score PyBullet too, where it is installed, on imported recordings in the full view.
        on_rollout: called with the folder that becomes `out`, a case, and the predicted `positions`
            [steps, bodies, 3] in metres and `quaternions` [steps, bodies, 4], w first, which are NaN after a scene's
            end. It may add files. Each stride has one case, or several if its recordings differ much in length.

    Returns:
        What `summary.json` holds. `["metrics"]["1"]["100"]` has the means over scenes at stride 1 and frame 100:
        `position_rmse` and `penetration_depth` in metres, `rotation_rmse_deg` and `rotation_mae_deg` in degrees.
        Keys such as `position_rmse_ci95_low` and `position_rmse_ci95_high` bound each mean's 95% confidence interval.
        For imported recordings, `["scores"]["1"]["model"]` has the means over frames and then over recordings:
        `position_percent`, of each body's longest side, and `rotation_mae_deg`.

    Raises:
        InputError: if `out` is taken, no scene is long enough, or the model refuses the frame rate, a stride, a
            scene or the view. Also if no body is observed, or a rollout is not finite.
    """
    check_label(label)
    strides, view = protocol.strides_of(model, dataset, strides), protocol.view_for(model, view)
    if completion is not None and view != "completed":
        raise InputError(f"completion weights are for the completed view, but the view is {view}.")
    completion = completion or bundled_completion() if view == "completed" else None
    network = None if completion is None else completion_network(completion)
    cases = protocol.report_cases(model, dataset, strides, view)

    # Entered before the work, so that a folder which is taken or cannot be written costs no time.
    with atomic(out) as folder:
        folder.mkdir()
        observer, notes = Observer(dataset), []
        if view != "full":
            with naming(dataset.title):
                cases = [case.viewed(observer, network) for case in cases]
        # A scene does not say what its points are, and the view has been checked.
        runner = model if model is None or model.view == "full" else dataclasses.replace(model, view="full")
        if runner is not None:
            parts = [part for case in cases for part in case.parts]
            batches = protocol.warmup_batches(dataset, parts, solver=protocol.is_solver(runner))
            with naming(dataset.title):
                for batch, part in zip(batches, parts, strict=True):
                    part.check(runner, batch)
        runs = None
        if pybullet and protocol.is_imported(dataset) and view == "full":
            try:
                runs = pybullet_runs(cases[0].recordings, dataset.meshes)
            except InputError as error:
                notes.append(f"PyBullet is left out: {error}")

        def predictions(case: EvalCase) -> Iterator[PoseSequence | None]:
            for part in case.parts:
                with naming(f"stride {case.stride}"):
                    poses = None if runner is None else protocol.model_poses(runner, batches[parts.index(part)], part)
                if on_rollout is not None:
                    on_rollout(folder, part, poses or protocol.free_flight(part))
                yield poses

        scorer = Scorer(dataset.meshes, runs)
        results = [scorer.score(case, predictions(case)) for case in with_progress(cases, "Evaluating strides")]

        from rigidformer_jax.evaluation.plots import write_report_plot  # Matplotlib is slow to import.

        notes += [*caveats(model, dataset, results, strides, scorer.shapes), *observer.departures()]
        summary = summarise(model, dataset, results, notes, label, view, completion)
        (folder / "summary.json").write_text(json.dumps(summary, indent=1, allow_nan=False) + "\n")
        write_scenes(results, folder / "scenes.csv")
        if "scores" in summary:
            write_recordings(results, folder / "recordings.csv")
        curves = {scores.case.stride: scores.curves for scores in results}
        write_curves(curves, folder / "curves.csv")
        write_report_plot(curves, summary, folder / "errors")
    return summary


def write_scenes(results: Sequence[Scores], path: Path) -> None:
    """A CSV file with a row for each scene, stride and scored frame."""
    rows = []
    for scores in results:
        case, steps = scores.case, np.array(scores.case.scored_frames) // scores.case.stride
        for recording, last, *own in zip(case.recordings, case.last_steps, *scores.columns.values(), strict=True):
            about, reached = (csv_text(recording.name), recording.num_bodies, case.stride), steps[steps <= last]
            table = csv_numbers(np.array([row[reached] for row in own]).T)
            rows += [(*about, step * case.stride, *values) for step, values in zip(reached, table, strict=True)]
    write_csv(path, ["scene", "bodies", "stride", "frame", *results[0].columns], rows)


def write_recordings(results: Sequence[Scores], path: Path) -> None:
    """A CSV file with a row for each recording and stride, which holds its means over frames."""
    rows = (
        (csv_text(recording.name), recording.num_bodies, scores.case.stride, recording.num_frames, *means)
        for scores in results
        for recording, *means in zip(scores.case.recordings, *scores.time_means.values(), strict=True)
    )
    write_csv(path, ["scene", "bodies", "stride", "frames", *results[0].time_means], rows)
