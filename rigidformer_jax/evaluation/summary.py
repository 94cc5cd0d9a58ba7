"""The numbers of a report, as `summary.json` holds them, beside the published ones."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.engines.recording import Environment
from rigidformer_jax.evaluation.curves import or_none
from rigidformer_jax.evaluation.formats import FORMAT_VERSION, Cell, Cells, Summary
from rigidformer_jax.evaluation.penetration import CollisionShape
from rigidformer_jax.evaluation.protocol import WARMUP
from rigidformer_jax.evaluation.scores import Scores, Values
from rigidformer_jax.networks.model import Model, settings_of

FREE_FLIGHT = "free-flight"

# From the README of the author's release (Dou et al., arXiv 2605.09196).
# By dataset, stride and frame: position RMSE in metres, and rotation RMSE in degrees.
_PUBLISHED = {
    "movi_a": {
        1: {50: (0.040, 4.81), 75: (0.086, 10.64), 100: (0.145, 17.57)},
        5: {50: (0.029, 2.94), 75: (0.068, 7.76), 100: (0.120, 13.76)},
        10: {50: (0.016, 1.43), 100: (0.092, 11.26)},
    },
    "movi_b": {
        1: {50: (0.030, 3.29), 75: (0.061, 7.16), 100: (0.108, 12.65)},
        5: {50: (0.020, 2.71), 75: (0.048, 6.32), 100: (0.090, 11.52)},
        10: {50: (0.012, 1.22), 100: (0.071, 8.74)},
    },
    "movi_sphere": {
        1: {50: (0.022, 2.93), 75: (0.045, 6.28), 100: (0.078, 10.74)},
        5: {50: (0.017, 2.02), 75: (0.040, 4.83), 100: (0.073, 8.85)},
        10: {50: (0.010, 0.88), 100: (0.062, 6.58)},
    },
}


def summarise(
    model: Model | None, dataset: Dataset, results: Sequence[Scores], notes: Iterable[str], label: str | None = None
) -> Summary:
    return {
        "format_version": FORMAT_VERSION,
        "label": label,
        "weights": {"source": FREE_FLIGHT, "sha256": None} if model is None else about_weights(model),
        "data": {
            "name": dataset.name,
            "split": dataset.split,
            "scope": dataset.scope,
            "scenes": len(dataset.recordings),
            "frame_rate": float(dataset.frame_rate),
            "sha256": dataset.fingerprint,
        },
        "warmup_frames": results[0].case.warmup,
        "metrics": {str(scores.case.stride): _cells(scores, scores.model) for scores in results},
        "free_flight": {
            str(scores.case.stride): _cells(scores, scores.free_flight, "free_flight_") for scores in results
        },
        "truth": {str(scores.case.stride): _cells(scores, scores.truth, "truth_") for scores in results},
        "published": published_for(dataset),
        "notes": list(notes),
    }


def about_weights(model: Model) -> dict[str, str | None]:
    # Of the content and not of a file, so that a run folder and its export have the same hash.
    # The depth shows in the tensors' names. Without it, weights have the hash that older reports give.
    settings = {name: value for name, value in settings_of(model.network).items() if name != "depth"}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in sorted(model.network.tensors().items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensor, dtype="<f4").data)
    return {"source": model.source, "sha256": digest.hexdigest(), "precision": model.precision}


def _cells(scores: Scores, values: Mapping[str, Values], prefix: str = "") -> dict[str, Cell]:
    cells = {}
    for frame in scores.case.scored_frames:
        step = frame // scores.case.stride
        cell: Cell = {}
        for name in values:
            point = scores.curves[prefix + name].at(frame)
            cell |= {name: point["mean"], **{f"{name}_{end}": point[end] for end in ("ci95_low", "ci95_high")}}
        if "penetration_depth" in values:
            cell["penetration_depth_max"] = or_none(np.fmax.reduce(values["penetration_depth"][step]))
        cells[str(frame)] = cell | {"scenes": int((scores.case.last_steps >= step).sum())}
    return cells


def caveats(
    dataset: Dataset, results: Sequence[Scores], strides: Sequence[int], shapes: Mapping[str, CollisionShape]
) -> Iterator[str]:
    """What a reader must know before comparing these numbers with others."""
    warmup, scored = results[0].case.warmup, {each.case.stride: len(each.case.recordings) for each in results}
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
    if clouds := sorted(dataset.meshes.keys() - shapes.keys()):
        yield f"Penetration is not measured for bodies without faces: {', '.join(clouds)}."
    if shells := sorted(name for name, shape in shapes.items() if shape.is_open):
        yield f"Penetration counts only the surface, and no inside, where a mesh is not closed: {', '.join(shells)}."
    if published_for(dataset):
        yield f"Published: the author's model trained on {dataset.name} (Dou et al., arXiv 2605.09196)."
    else:
        yield "No published figures are shown, since they hold only for a benchmark's whole test split."


def published_for(dataset: Dataset) -> Cells:
    """The author's errors, or none unless these are exactly the scenes that they were taken on."""
    if not dataset.is_benchmark or dataset.is_subset or dataset.split != "test":
        return {}
    return {
        str(stride): {str(frame): {"position_rmse": m, "rotation_rmse_deg": deg} for frame, (m, deg) in row.items()}
        for stride, row in _PUBLISHED.get(dataset.name, {}).items()
    }
