"""The numbers of a report: `summary.json`, and the table of single scenes."""

import csv
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.engines.recording import Environment
from rigidformer_jax.evaluation.protocol import WARMUP
from rigidformer_jax.evaluation.published import published_for
from rigidformer_jax.evaluation.scores import Scores, Values, mean_over_scenes
from rigidformer_jax.evaluation.solids import Solid
from rigidformer_jax.networks.model import Model, settings_of
from rigidformer_jax.terminal import printable

FORMAT_VERSION = 1
FREE_FLIGHT = "free-flight"

Summary = dict[str, Any]


def summarise(model: Model | None, dataset: Dataset, results: Sequence[Scores], notes: Sequence[str]) -> Summary:
    """Strides and frames are strings, as JSON has them. What was not measured is None."""
    return {
        "format_version": FORMAT_VERSION,
        "weights": {"source": FREE_FLIGHT, "sha256": None} if model is None else about_weights(model),
        "data": {
            "name": dataset.name,
            "split": dataset.split,
            "scope": dataset.scope,
            "scenes": len(dataset.recordings),
            "frame_rate": float(dataset.frame_rate),
            "sha256": dataset.fingerprint,
        },
        "warmup_frames": results[0].trial.warmup,
        "metrics": {str(scores.trial.stride): _cells(scores, scores.model) for scores in results},
        "free_flight": {str(scores.trial.stride): _cells(scores, scores.free_flight) for scores in results},
        "truth": {str(scores.trial.stride): _cells(scores, scores.truth) for scores in results},
        "published": {
            str(stride): {str(frame): cell for frame, cell in row.items()}
            for stride, row in published_for(dataset).items()
        },
        "notes": list(notes),
    }


def about_weights(model: Model) -> dict[str, Any]:
    # Of the content and not of a file, so that a run folder and its export have the same hash.
    digest = hashlib.sha256(json.dumps(settings_of(model.network), sort_keys=True).encode())
    for name, tensor in sorted(model.network.tensors().items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensor, dtype="<f4").data)
    return {"source": model.source, "sha256": digest.hexdigest(), "precision": model.precision}


def _cells(scores: Scores, values: Mapping[str, Values]) -> dict[str, dict[str, float | None]]:
    cells = {}
    for frame in scores.trial.scored_frames:
        entry = frame // scores.trial.stride
        cell = {name: _number(mean_over_scenes(each[entry])) for name, each in values.items()}
        if "penetration_depth" in values:
            cell["penetration_depth_max"] = _number(np.fmax.reduce(values["penetration_depth"][entry]))
        cells[str(frame)] = cell | {"scenes": int((scores.trial.last_entries >= entry).sum())}
    return cells


def _number(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


def caveats(
    dataset: Dataset, results: Sequence[Scores], strides: Sequence[int], solids: Mapping[str, Solid]
) -> Iterator[str]:
    """What a reader must know before comparing these numbers with others."""
    warmup, scored = results[0].trial.warmup, {scores.trial.stride: len(scores.trial.scenes) for scores in results}
    if warmup < WARMUP:
        yield f"The scenes are too short for the protocol's {WARMUP} warm-up frames, so {warmup} were given."
    for stride in strides:
        if missing := len(dataset.recordings) - scored.get(stride, 0):
            yield (
                f"Stride {stride} leaves out {missing} of {len(dataset.recordings)} scenes, "
                f"which have fewer than the {warmup * stride + 1} frames that it needs."
            )
    if others := [recording.environment for recording in dataset.recordings if recording.environment != Environment()]:
        yield (
            f"{len(others)} of {len(dataset.recordings)} scenes have another world than the benchmark's, the first "
            f"with {others[0]}. Free flight uses each scene's gravity, but a model is not told of the world."
        )
    if clouds := sorted(dataset.meshes.keys() - solids.keys()):
        yield f"Penetration is not measured for bodies without faces: {', '.join(clouds)}."
    if shells := sorted(shape for shape, solid in solids.items() if solid.is_open):
        yield f"Penetration counts only the surface, and no inside, where a mesh is not closed: {', '.join(shells)}."
    if published_for(dataset):
        yield f"Published: the author's model trained on {dataset.name} (Dou et al., arXiv 2605.09196)."
    else:
        yield "No published figures are shown, since they hold only for a benchmark's whole test split."


def write_scenes(results: Sequence[Scores], path: Path) -> None:
    """A CSV file with a row for each scene, stride and scored frame."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["scene", "bodies", "stride", "frame", *_columns(results[0])])
        for scores in results:
            trial, columns, frames = scores.trial, _columns(scores).values(), scores.trial.scored_frames
            for scene, recording in enumerate(trial.recordings):
                for frame in frames:
                    if (entry := frame // trial.stride) <= trial.last_entries[scene]:
                        values = (_number(column[entry, scene]) for column in columns)
                        writer.writerow([_as_text(recording.name), recording.num_bodies, trial.stride, frame, *values])


def _as_text(name: str) -> str:
    """Keeps a spreadsheet from running a name as a formula, even one that ends a cell at a semicolon."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", printable(name))


def _columns(scores: Scores) -> dict[str, Values]:
    groups = {"": scores.model, "free_flight_": scores.free_flight, "truth_": scores.truth}
    return {prefix + name: values for prefix, group in groups.items() for name, values in group.items()}
