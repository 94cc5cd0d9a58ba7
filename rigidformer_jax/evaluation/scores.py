"""The benchmark's errors, and the score by which training chooses its best checkpoint.

Each error belongs to one scene at one frame. Scenes then count equally.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.views.observing import Observer
from rigidformer_jax.dynamics.rollout import Diverged, rollout
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation import protocol
from rigidformer_jax.evaluation.curves import Curve, curve_of
from rigidformer_jax.evaluation.penetration import CollisionShape, scene_penetration
from rigidformer_jax.evaluation.protocol import EvalCase, PoseSequence
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import conjugate, product
from rigidformer_jax.networks.completion.complete import completion_network
from rigidformer_jax.networks.model import Model, View
from rigidformer_jax.scene.batch import Batch
from rigidformer_jax.world.segments import starts

Vectors = Float[np.ndarray, "steps bodies 3"]
Values = Float[np.ndarray, "steps scenes"]
Depths = dict[Recording, dict[int, float]]  # by scene and frame

# Training asks after every epoch. What is prepared for a dataset lives as long as the dataset does.
_PREPARED: weakref.WeakKeyDictionary[Dataset, dict[tuple, tuple[EvalCase, Batch]]] = weakref.WeakKeyDictionary()


def scene_errors(predicted: PoseSequence, truth: PoseSequence, bodies: Int[np.ndarray, " scenes"]) -> dict[str, Values]:
    angles = angle_between(predicted.quaternions, truth.quaternions)
    return {
        "position_rmse": position_rmse(predicted.positions, truth.positions, bodies),
        "rotation_rmse_deg": np.sqrt(_scene_means(angles**2, bodies)),
        "rotation_mae_deg": _scene_means(angles, bodies),
    }


def position_rmse(predicted: Vectors, truth: Vectors, bodies: Int[np.ndarray, " scenes"]) -> Values:
    offsets = np.subtract(predicted, truth, dtype=np.float64)
    return np.sqrt(_scene_means(np.einsum("...i,...i", offsets, offsets), bodies))


def angle_between(first: Float[np.ndarray, "*batch 4"], second: Float[np.ndarray, "*batch 4"]) -> np.ndarray:
    """The geodesic angle in degrees, from 0 to 180. The quaternions need not have unit length."""
    relative = product(conjugate(first), second)
    # The author's arcsine is the same angle, but loses digits near 180 degrees.
    sine = np.sqrt(np.einsum("...i,...i", relative[..., 1:], relative[..., 1:]))
    return np.degrees(2 * np.arctan2(sine, np.abs(relative[..., 0])))


def _scene_means(values: Float[np.ndarray, "steps bodies"], bodies: Int[np.ndarray, " scenes"]) -> Values:
    return np.add.reduceat(values, starts(bodies), axis=1) / bodies


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Values are NaN where a scene has ended. Penetration is measured only at the scored frames."""

    case: EvalCase
    model: Mapping[str, Values]
    free_flight: Mapping[str, Values]
    truth: Mapping[str, Values]

    @property
    def columns(self) -> dict[str, Values]:
        """All values, by their names in the CSV files."""
        groups = {"": self.model, "free_flight_": self.free_flight, "truth_": self.truth}
        return {prefix + name: values for prefix, group in groups.items() for name, values in group.items()}

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """For each of `columns`, from the last given frame on."""
        steps = np.arange(self.case.warmup - 1, self.case.num_steps)
        return {name: curve_of(steps * self.case.stride, values[steps]) for name, values in self.columns.items()}


class Scorer:
    """Scores the cases of one dataset."""

    def __init__(self, meshes: Mapping[str, Mesh]) -> None:
        self.shapes = {shape: CollisionShape(mesh) for shape, mesh in meshes.items() if len(mesh.faces)}
        self._true_depths: Depths = {}  # The truth is the same at every stride.

    def score(self, case: EvalCase, predicted: PoseSequence | None) -> Scores:
        """Without `predicted`, free flight itself is what is scored."""
        flight = protocol.free_flight(case)
        baseline = scene_errors(flight, case.truth, case.bodies)
        errors = baseline if predicted is None else scene_errors(predicted, case.truth, case.bodies)
        return Scores(
            case,
            model=errors | {"penetration_depth": self._penetration(case, predicted or flight, {})},
            free_flight=baseline,
            truth={"penetration_depth": self._penetration(case, case.truth, self._true_depths)},
        )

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
    case, batch = _prepared(dataset, min(model.strides), view, completion)
    try:
        positions = protocol.without_padding(rollout(model, batch, case.num_steps), "positions")
    except Diverged:
        return math.inf
    except InputError:
        check_scenes(model, dataset, view, completion)  # The rollout knows a scene only by its number.
        raise
    steps = np.maximum(case.warmup, np.array([[2], [3], [4]]) * case.last_steps // 4)
    errors = position_rmse(positions, case.truth.positions, case.bodies)
    return float(np.take_along_axis(errors, steps, axis=0).mean())


def check_scenes(model: Model, dataset: Dataset, view: View = "full", completion: Model | None = None) -> None:
    """Fails as `selection_score` would on these scenes, but computes nothing with the weights."""
    case, batch = _prepared(dataset, min(model.strides), view, completion)
    with naming(dataset.title):
        case.check(model, batch)


def _prepared(dataset: Dataset, stride: int, view: View, completion: Model | None) -> tuple[EvalCase, Batch]:
    prepared = _PREPARED.setdefault(dataset, {})
    if (key := (stride, view, completion)) not in prepared:
        (case,) = protocol.cases_of(dataset, [stride])
        if view != "full":
            with naming(dataset.title):
                case = case.viewed(Observer(dataset), completion_network(completion) if view == "completed" else None)
        prepared[key] = case, protocol.warmup_batches(dataset, [case])[0]
    return prepared[key]
