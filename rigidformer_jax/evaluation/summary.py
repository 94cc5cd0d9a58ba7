"""The numbers of a report, as `summary.json` holds them, beside the published ones."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.engines.recording import Environment, Recording
from rigidformer_jax.evaluation.curves import curve_of, or_none
from rigidformer_jax.evaluation.formats import FORMAT_VERSION, PREFIXES, SCORE_KEYS, TIME_MEANS, Cell, Cells, Summary
from rigidformer_jax.evaluation.penetration import CollisionShape
from rigidformer_jax.evaluation.protocol import WARMUP, EvalCase, is_solver
from rigidformer_jax.evaluation.published import published_for, published_notes
from rigidformer_jax.evaluation.scores import Scores
from rigidformer_jax.networks.model import Model, View, settings_of

FREE_FLIGHT = "free-flight"


def summarise(
    model: Model | None,
    dataset: Dataset,
    results: Sequence[Scores],
    notes: Iterable[str],
    label: str | None = None,
    view: View = "full",
    completion: Model | None = None,
) -> Summary:
    fine_tuned = model is not None and model.view != "full"

    def cells(key: str) -> Cells:
        return {str(scores.case.stride): _cells(scores, key) for scores in results}

    summary: Summary = {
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
            **({} if view == "full" else {"observed_sha256": _observed_digest(results)}),
        },
        "view": view,
        "completion": None if completion is None else about_weights(completion) | {"precision": "highest"},
        "bodies": {str(scores.case.stride): _observed(dataset, scores.case) for scores in results},
        "warmup_frames": results[0].case.warmup,
        "metrics": cells("metrics"),
        "free_flight": cells("free_flight"),
        "truth": cells("truth"),
        "published": published_for(dataset, view, fine_tuned=fine_tuned),
        "notes": list(notes),
    }
    if results[0].case.to_the_end:
        summary["scores"] = {str(scores.case.stride): _scores(scores) for scores in results}
    else:
        summary["notes"] += published_notes(dataset, view, fine_tuned=fine_tuned)
    if "pybullet" in results[0].groups:
        summary["pybullet"] = cells("pybullet")
    return summary


def about_weights(model: Model) -> dict[str, str | None]:
    # Of the content and not of a file, so that a run folder and its export have the same hash.
    # The depth shows in the tensors' names. Without it, weights have the hash that older reports give.
    settings = {name: value for name, value in settings_of(model.network).items() if name != "depth"}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in sorted(model.network.tensors().items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensor, dtype="<f4").data)
    return {"source": model.source, "sha256": digest.hexdigest(), "precision": model.precision}


def _scores(scores: Scores) -> dict[str, Cell]:
    """The means over recordings of their means over frames."""
    cells = {}
    for who, key in (("model", "metrics"), ("pybullet", "pybullet"), ("free_flight", "free_flight")):
        if key in scores.groups:
            curve = curve_of(np.arange(2), np.array([scores.time_means[PREFIXES[key] + name] for name in TIME_MEANS]))
            values = np.c_[curve.mean, curve.std / np.sqrt(curve.scenes), curve.ci95_low, curve.ci95_high]
            cells[who] = dict(zip(SCORE_KEYS, map(or_none, values.flat), strict=True))
            cells[who]["scenes"] = len(scores.case.recordings)
    return cells


def _cells(scores: Scores, key: str) -> dict[str, Cell]:
    cells, values, prefix = {}, scores.groups[key], PREFIXES[key]
    for frame in scores.case.scored_frames:
        step = frame // scores.case.stride
        cell: Cell = {}
        for name in values:
            point = scores.curves[prefix + name].at(frame)
            cell |= {name: point["mean"], **{f"{name}_{end}": point[end] for end in ("ci95_low", "ci95_high")}}
        if "penetration_depth" in values:
            depths = [row[step] for row in values["penetration_depth"] if step < len(row)]
            cell["penetration_depth_max"] = or_none(np.fmax.reduce(depths))
        cells[str(frame)] = cell | {"scenes": int((scores.case.last_steps >= step).sum())}
    return cells


def caveats(
    model: Model | None,
    dataset: Dataset,
    results: Sequence[Scores],
    strides: Sequence[int],
    shapes: Mapping[str, CollisionShape],
) -> Iterator[str]:
    """What a reader must know before comparing these numbers with others."""
    warmup, scored = results[0].case.warmup, {each.case.stride: len(each.case.recordings) for each in results}
    if warmup < WARMUP and not results[0].case.to_the_end:
        yield f"The scenes are too short for the protocol's {WARMUP} warm-up frames, so {warmup} were given."
    for stride in strides:
        long_enough = len(EvalCase.of(dataset, stride, warmup).recordings)
        if unseen := long_enough - scored.get(stride, 0):
            yield f"Stride {stride} leaves out {unseen} of {len(dataset.recordings)} scenes, where no body is observed."
        if missing := len(dataset.recordings) - long_enough:
            yield (
                f"Stride {stride} leaves out {missing} of {len(dataset.recordings)} scenes, "
                f"which have fewer than the {warmup * stride + 1} frames that it needs."
            )
    if model is not None and not is_solver(model):
        yield from _untold(dataset.recordings)
    if kinematic := sum(int(recording.is_kinematic.sum()) for recording in dataset.recordings):
        yield f"{kinematic} kinematic bodies follow their recorded paths, and are not scored."
    if clouds := sorted(dataset.meshes.keys() - shapes.keys()):
        yield f"Penetration is not measured for bodies without faces: {', '.join(clouds)}."
    if shells := sorted(name for name, shape in shapes.items() if shape.is_open):
        yield f"Penetration counts only the surface, and no inside, where a mesh is not closed: {', '.join(shells)}."


def _untold(recordings: Sequence[Recording]) -> Iterator[str]:
    if others := [recording.environment for recording in recordings if recording.environment != Environment()]:
        yield (
            f"{len(others)} of {len(recordings)} scenes have another world than the benchmark's, the first with "
            f"{others[0]}. A learned network is told only the floor's height."
        )
    if any(recording.inertia is not None or recording.centres_of_mass is not None for recording in recordings):
        yield "A learned network is not told the bodies' inertia or centres of mass."


def _observed(dataset: Dataset, case: EvalCase) -> dict[str, int]:
    whole = EvalCase.of(dataset, case.stride, case.warmup)
    return {"observed": int(case.bodies.sum()), "all": int(whole.bodies.sum())}


def _observed_digest(results: Sequence[Scores]) -> str:
    """Of which bodies are scored at the smallest stride."""
    bodies = [(each.scene.name, each.bodies.tolist()) for each in results[0].case.observations]
    return hashlib.sha256(json.dumps(bodies).encode()).hexdigest()
