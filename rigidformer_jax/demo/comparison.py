"""Runs the engines and the model from one start, and measures how far they part."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rigidformer_jax.demo.engines import LABELS, simulate
from rigidformer_jax.demo.scenes import DemoScene
from rigidformer_jax.dynamics.rollout import rollout
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation.metrics import position_rmse
from rigidformer_jax.evaluation.protocol import WARMUP
from rigidformer_jax.networks.model import Model
from rigidformer_jax.scene.checks import MAX_FRAMES, check_limit
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.viewing.clip import MODEL, Track

RECORDING = "recording"  # stands in for an engine where none is installed


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    scene: DemoScene
    stride: int
    engine: str  # the track that is shown, and whose first frames the model is given
    tracks: Mapping[str, Track]  # by engine, and "model"
    seconds: Mapping[str, float]

    def centre_errors(self) -> dict[str, dict[str, Any]]:
        """For each pair of tracks, the root mean square over bodies of the distance between centres, in metres."""
        engines = [name for name in self.tracks if name != "model"]
        errors = {}
        for first, second in [("model", name) for name in engines] + [(name, self.engine) for name in engines[1:]]:
            bodies = np.array([self.scene.recording.num_bodies])
            each = position_rmse(self.tracks[first].positions, self.tracks[second].positions, bodies)[:, 0]
            errors[f"{first}_vs_{second}"] = {
                "mean": float(each[WARMUP:].mean()),
                "final": float(each[-1]),
                "by_frame": each.tolist(),
            }
        return errors


def check_comparison(model: Model, scene: DemoScene, engines: Sequence[str], *, frames: int, stride: int) -> None:
    if frames <= WARMUP:
        raise InputError(f"the {frames} frames asked for include the {WARMUP} that the model is given. Ask for more.")
    with naming(scene.about):
        model.check_view()
        model.check_timing(stride, scene.recording.frame_rate)
    check_limit((frames - 1) * stride + 1, MAX_FRAMES, "simulated frames")
    recorded = (scene.recording.num_frames - 1) // stride + 1
    if not engines and recorded < frames:
        raise InputError(f"no engine is installed, and the recording has only {recorded} frames at stride {stride}.")


def compare(model: Model, scene: DemoScene, engines: Sequence[str], *, frames: int, stride: int) -> Comparison:
    """Takes what `check_comparison` accepts. Without engines, the model is compared with the scene's own recording."""
    needed = (frames - 1) * stride + 1

    def track(label: str, recording: Recording) -> Track:
        return Track(label, recording.positions[:needed:stride], recording.quaternions[:needed:stride])

    runs = {name: simulate(name, scene, needed) for name in engines}
    tracks = {name: track(LABELS[name], run.recording) for name, run in runs.items()}
    tracks = tracks or {RECORDING: track("Recording", scene.recording)}
    seconds = {name: run.seconds for name, run in runs.items()}
    engine = next(iter(tracks))

    given = _first_frames(scene, tracks[engine], stride)
    for name in ("model_with_compilation", "model"):
        started = time.perf_counter()
        trajectory = rollout(model, given, frames)
        tracks["model"] = Track(MODEL, trajectory.positions[0], trajectory.quaternions[0])
        seconds[name] = time.perf_counter() - started
    return Comparison(scene, stride, engine, tracks, seconds)


def _first_frames(scene: DemoScene, track: Track, stride: int) -> Scene:
    """All that the model learns of the engine's run."""
    recording = scene.recording
    return Scene.from_meshes(
        [scene.meshes[shape] for shape in recording.shape],
        positions=track.positions[:WARMUP],
        quaternions=track.quaternions[:WARMUP],
        size=recording.size,
        mass=recording.mass,
        friction=recording.friction,
        restitution=recording.restitution,
        stride=stride,
        frame_rate=recording.frame_rate,
    )
