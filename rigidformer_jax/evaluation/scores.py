"""Every scene's errors and penetration depths at one stride."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.evaluation.metrics import scene_errors
from rigidformer_jax.evaluation.penetration import scene_penetration
from rigidformer_jax.evaluation.predictors import free_flight
from rigidformer_jax.evaluation.protocol import EvalCase, Poses
from rigidformer_jax.evaluation.solids import Solid
from rigidformer_jax.geometry.mesh import Mesh

Values = Float[np.ndarray, "entries scenes"]
Depths = dict[Recording, dict[int, float]]  # by scene and frame


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Values are NaN where a scene has ended. Penetration is measured only at the scored frames."""

    trial: EvalCase
    model: Mapping[str, Values]
    free_flight: Mapping[str, Values]
    truth: Mapping[str, Values]


class Scorer:
    """Scores the trials of one dataset."""

    def __init__(self, meshes: Mapping[str, Mesh]) -> None:
        self.solids = {shape: Solid(mesh) for shape, mesh in meshes.items() if len(mesh.faces)}
        self._true_depths: Depths = {}  # The truth is the same at every stride.

    def score(self, trial: EvalCase, predicted: Poses | None) -> Scores:
        """Without `predicted`, free flight itself is what is scored."""
        flight = free_flight(trial)
        baseline = scene_errors(flight, trial.truth, trial.bodies)
        errors = baseline if predicted is None else scene_errors(predicted, trial.truth, trial.bodies)
        return Scores(
            trial,
            model=errors | {"penetration_depth": self._penetration(trial, predicted or flight, {})},
            free_flight=baseline,
            truth={"penetration_depth": self._penetration(trial, trial.truth, self._true_depths)},
        )

    def _penetration(self, trial: EvalCase, poses: Poses, known: Depths) -> Values:
        depths = np.full((trial.num_entries, len(trial.scenes)), np.nan)
        scored, (positions, quaternions) = trial.scored_frames, map(trial.by_scene, poses)
        for scene, recording in enumerate(trial.recordings):
            frames = [frame for frame in scored if frame <= trial.last_entries[scene] * trial.stride]
            by_frame = known.setdefault(recording, {})
            if new := [frame for frame in frames if frame not in by_frame]:
                entries = np.array(new) // trial.stride
                own = Poses(positions[scene][entries].astype(np.float64), quaternions[scene][entries])
                by_frame.update(zip(new, scene_penetration(recording, self.solids, own), strict=True))
            depths[np.array(frames) // trial.stride, scene] = [by_frame[frame] for frame in frames]
        return depths


def mean_over_scenes(values: Float[np.ndarray, "*entries scenes"]) -> Float[np.ndarray, "*entries"]:
    """The plain mean of the scenes that have a value, and NaN if none has."""
    counts = np.isfinite(values).sum(axis=-1)
    return np.nansum(values, axis=-1) / np.where(counts > 0, counts, np.nan)
