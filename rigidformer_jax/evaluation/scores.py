"""The benchmark's errors, and the score by which training chooses its best checkpoint.

Each error belongs to one scene at one frame. Scenes then count equally.
"""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.scenes import cut
from rigidformer_jax.data.views.observing import Observer
from rigidformer_jax.dynamics.rollout import Diverged
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation import protocol
from rigidformer_jax.evaluation.curves import Curve, ragged_curve
from rigidformer_jax.evaluation.formats import PREFIXES, TIME_MEANS
from rigidformer_jax.evaluation.penetration import CollisionShape, scene_penetration
from rigidformer_jax.evaluation.protocol import EvalCase, PoseSequence
from rigidformer_jax.evaluation.relative import Poses, angle_between, relative_errors, sizes_and_centres
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.networks.completion.complete import completion_network
from rigidformer_jax.networks.model import Model, View
from rigidformer_jax.scene.batch import Batch
from rigidformer_jax.world.segments import starts

Vectors = Float[np.ndarray, "steps bodies 3"]
Values = Float[np.ndarray, "steps scenes"]
Rows = list[Float[np.ndarray, " _steps"]]  # for each scene, up to its end
Depths = dict[Recording, dict[int, float]]  # by scene and frame

_HEADLINE_FRAME = 100
_LOST = 1000.0, 180.0  # in % of a body's size, and in degrees
# Training asks after every epoch. What is prepared for a dataset lives as long as the dataset does.
_PREPARED: weakref.WeakKeyDictionary[Dataset, dict[tuple, Any]] = weakref.WeakKeyDictionary()


def scene_errors(predicted: PoseSequence, truth: PoseSequence, bodies: Int[np.ndarray, " scenes"]) -> dict[str, Values]:
    angles = angle_between(predicted.quaternions, truth.quaternions)
    return {
        "position_rmse": position_rmse(predicted.positions, truth.positions, bodies),
        "rotation_rmse_deg": np.sqrt(_scene_means(angles**2, bodies)),
        "rotation_mae_deg": _scene_means(angles, bodies),
    }


def case_errors(case: EvalCase, predicted: PoseSequence, meshes: Mapping[str, Mesh]) -> dict[str, Values]:
    """Of the bodies that are not kinematic."""
    free = ~case.is_kinematic if case.is_kinematic.any() else slice(None)
    ours, truth = (PoseSequence(*(track[:, free] for track in poses)) for poses in (predicted, case.truth))
    bodies = np.add.reduceat(~case.is_kinematic, starts(case.bodies))
    errors = scene_errors(ours, truth, bodies)
    if case.to_the_end:
        measures = zip(*(sizes_and_centres(each, meshes) for each in case.recordings), strict=True)
        relative = relative_errors(ours, truth, *(np.concatenate(each)[free] for each in measures))
        errors["position_percent"] = _scene_means(relative[..., 0], bodies)
    return errors


def position_rmse(predicted: Vectors, truth: Vectors, bodies: Int[np.ndarray, " scenes"]) -> Values:
    offsets = np.subtract(predicted, truth, dtype=np.float64)
    return np.sqrt(_scene_means(np.einsum("...i,...i", offsets, offsets), bodies))


def _scene_means(values: Float[np.ndarray, "steps bodies"], bodies: Int[np.ndarray, " scenes"]) -> Values:
    return np.add.reduceat(values, starts(bodies), axis=1) / bodies


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Penetration is measured only at the scored frames, and is NaN at others."""

    case: EvalCase
    groups: Mapping[str, Mapping[str, Rows]]  # by a key of `PREFIXES`, and metric

    @property
    def columns(self) -> dict[str, Rows]:
        """All values, by their names in the CSV files."""
        return {PREFIXES[key] + name: rows for key, group in self.groups.items() for name, rows in group.items()}

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """For each of `columns`, from the last given frame on."""
        first, stride = self.case.warmup - 1, self.case.stride
        return {name: ragged_curve(first, stride, rows) for name, rows in self.columns.items()}

    @functools.cached_property
    def time_means(self) -> dict[str, Float[np.ndarray, " scenes"]]:
        """Each recording's score, for those of `columns` that it is made of."""
        own = {name: rows for name, rows in self.columns.items() if name.endswith(TIME_MEANS)}
        return {name: np.array([row.mean() for row in rows]) for name, rows in own.items()}


class Scorer:
    """Scores the cases of one dataset. `pybullet` has its poses for each recording, if it was run."""

    def __init__(self, meshes: Mapping[str, Mesh], pybullet: Mapping[Recording, Poses] | None = None) -> None:
        self.shapes = {shape: CollisionShape(mesh) for shape, mesh in meshes.items() if len(mesh.faces)}
        self._meshes, self._pybullet = meshes, pybullet
        self._true_depths: Depths = {}  # The truth is the same at every stride.

    def score(self, case: EvalCase, predictions: Iterable[PoseSequence | None]) -> Scores:
        """There is a prediction for each of the case's `parts`. For None, free flight itself is what is scored."""
        rows: dict[tuple[str, str], dict[Recording, np.ndarray]] = collections.defaultdict(dict)
        for part, predicted in zip(case.parts, predictions, strict=True):
            for key, group in self._groups(part, predicted).items():
                for name, values in group.items():
                    ended = (row[: last + 1] for row, last in zip(values.T, part.last_steps, strict=True))
                    rows[key, name].update(zip(part.recordings, ended, strict=True))
        groups: dict[str, dict[str, Rows]] = collections.defaultdict(dict)
        for (key, name), by_scene in rows.items():
            groups[key][name] = [by_scene[recording] for recording in case.recordings]
        return Scores(case, dict(groups))

    def _groups(self, case: EvalCase, predicted: PoseSequence | None) -> dict[str, dict[str, Values]]:
        flight = protocol.free_flight(case)
        baseline = case_errors(case, flight, self._meshes)
        errors = baseline if predicted is None else case_errors(case, predicted, self._meshes)
        groups = {
            "metrics": errors | {"penetration_depth": self._penetration(case, predicted or flight, {})},
            "free_flight": baseline,
            "truth": {"penetration_depth": self._penetration(case, case.truth, self._true_depths)},
        }
        if self._pybullet:
            groups["pybullet"] = case_errors(
                case, case.sampled(self._pybullet[each] for each in case.recordings), self._meshes
            )
        return groups

    def _penetration(self, case: EvalCase, poses: PoseSequence, known: Depths) -> Values:
        depths = np.full((case.num_steps, len(case.recordings)), np.nan)
        scored = np.array(case.scored_frames) // case.stride
        for scene, recording in enumerate(case.recordings):
            steps, by_frame = scored[scored <= case.last_steps[scene]], known.setdefault(recording, {})
            if new := [step for step in steps if step * case.stride not in by_frame]:
                own = PoseSequence(*(each[new].astype(np.float64) for each in case.of_scene(poses, scene)))
                measured = scene_penetration(recording, self.shapes, own)
                by_frame.update(zip(np.array(new) * case.stride, measured, strict=True))
            depths[steps, scene] = [by_frame[frame] for frame in steps * case.stride]
        return depths


def selection_score(model: Model, dataset: Dataset, view: View = "full", completion: Model | None = None) -> float:
    """The mean position RMSE at frames 200, 300 and 400, at the model's smallest stride. Lower is better.

    A scene that ends sooner is scored at one half, three quarters and all of its length, rounded down to the stride.
    The score is infinite only if the rollout diverges.
    """
    case, batch = _prepared(model, dataset, view, completion)
    try:
        positions = protocol.model_poses(model, batch, case).positions
    except Diverged:
        return math.inf
    except InputError:
        check_scenes(model, dataset, view, completion)  # The rollout's checks know a scene only by its number.
        raise
    steps = np.maximum(case.warmup, np.array([[2], [3], [4]]) * case.last_steps // 4)
    errors = position_rmse(positions, case.truth.positions, case.bodies)
    return float(np.take_along_axis(errors, steps, axis=0).mean())


def recording_errors(model: Model, dataset: Dataset, stride: int) -> Float[np.ndarray, "scenes 2"]:
    """Each recording's `TIME_MEANS`, as `evaluate` reports them for imported ones.

    Other scenes start as the benchmark has them, and end at its headline frame, after which chaos hides any gain.
    From where a rollout diverges, each frame counts as `_LOST`.
    """
    prepared, solver = _PREPARED.setdefault(dataset, {}), protocol.is_solver(model)
    if (key := (stride, solver)) not in prepared:
        warmup = protocol.earliest_warmup(model, dataset.recordings)
        if not protocol.is_imported(dataset):
            warmup, frames = protocol.warmup_for(dataset, stride), max(_HEADLINE_FRAME, protocol.WARMUP * stride) + 1
            dataset = dataclasses.replace(
                dataset, recordings=tuple(cut(x, None, slice(frames)) for x in dataset.recordings)
            )
        (case,) = protocol.cases_of(dataset, [stride], warmup)
        prepared[key] = list(zip(case.parts, protocol.warmup_batches(dataset, case.parts, solver=solver), strict=True))
    found = []
    for case, batch in prepared[key]:
        try:
            errors = case_errors(case, protocol.model_poses(model, batch, case, checked=False), dataset.meshes)
        except InputError:
            with naming(dataset.title):
                case.check(model, batch)  # The rollout knows a scene only by its number.
            raise
        both = np.stack([errors[name] for name in TIME_MEANS], axis=-1)
        is_recorded = np.arange(case.num_steps)[:, None, None] <= case.last_steps[:, None]
        found.append(np.where(np.isfinite(both), both, _LOST).mean(axis=0, where=is_recorded))
    return np.concatenate(found)


def check_scenes(model: Model, dataset: Dataset, view: View = "full", completion: Model | None = None) -> None:
    """Fails as `selection_score` would on these scenes, but computes nothing with the weights."""
    case, batch = _prepared(model, dataset, view, completion)
    with naming(dataset.title):
        case.check(model, batch)


def _prepared(model: Model, dataset: Dataset, view: View, completion: Model | None) -> tuple[EvalCase, Batch]:
    prepared, stride, solver = _PREPARED.setdefault(dataset, {}), min(model.strides), protocol.is_solver(model)
    if (key := (stride, solver, view, completion)) not in prepared:
        (case,) = protocol.cases_of(dataset, [stride])
        if view != "full":
            with naming(dataset.title):
                case = case.viewed(Observer(dataset), completion_network(completion) if view == "completed" else None)
        prepared[key] = case, protocol.warmup_batches(dataset, [case], solver=solver)[0]
    return prepared[key]
