"""Runs the protocol and writes its report."""

import json
from collections.abc import Callable
from pathlib import Path

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation.predictors import check_batch, free_flight, model_poses, warmup_batches
from rigidformer_jax.evaluation.protocol import STRIDES, EvalCase, Poses, trials_of
from rigidformer_jax.evaluation.scores import Scorer
from rigidformer_jax.evaluation.summary import Summary, caveats, summarise, write_scenes
from rigidformer_jax.files import PathLike, atomic
from rigidformer_jax.networks.model import Model
from rigidformer_jax.terminal import with_progress


def strides_of(model: Model | None) -> list[int]:
    return sorted(set(STRIDES if model is None else model.strides))


def evaluate(
    model: Model | None,
    dataset: Dataset,
    out: PathLike,
    *,
    on_rollout: Callable[[Path, EvalCase, Poses], None] | None = None,
) -> Summary:
    """Scores `model` at every stride it was trained for, or free flight for None.

    Writes `summary.json`, `scenes.csv` and `errors.png` to the new folder `out`, and returns the summary.
    `on_rollout` sees each stride's prediction, and may add files to the folder it is given, which becomes `out`.
    """
    strides = strides_of(model)
    if model is not None and model.frame_rate != dataset.frame_rate:
        raise InputError(
            f"{dataset.title}: its frame rate is {dataset.frame_rate:g} Hz, "
            f"but the weights are for {model.frame_rate:g} Hz."
        )
    trials = trials_of(dataset, strides)

    # Entered before the work, so that a folder which is taken or cannot be written costs no time.
    with atomic(out) as folder:
        folder.mkdir()
        scorer, results = Scorer(dataset.meshes), []
        if model is not None:
            batches = warmup_batches(dataset, trials)
            with naming(dataset.title):
                for batch, trial in zip(batches, trials, strict=True):
                    check_batch(model, batch, trial)
        for index, trial in with_progress(enumerate(trials), "Evaluating strides", total=len(trials)):
            with naming(f"stride {trial.stride}"):
                predicted = None if model is None else model_poses(model, batches[index], trial)
            if on_rollout is not None:
                on_rollout(folder, trial, predicted or free_flight(trial))
            results.append(scorer.score(trial, predicted))

        from rigidformer_jax.evaluation.plot import write_plot  # Matplotlib is slow to import.

        summary = summarise(model, dataset, results, list(caveats(dataset, results, strides, scorer.solids)))
        (folder / "summary.json").write_text(json.dumps(summary, indent=1, allow_nan=False) + "\n")
        write_scenes(results, folder / "scenes.csv")
        write_plot(results, summary, folder / "errors.png")
    return summary
