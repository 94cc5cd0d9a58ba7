"""How far the demo's tracks diverge, and the files and lines that show it."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from rigidformer_jax.demo.comparison import Comparison
from rigidformer_jax.engines.recording import PROPERTIES
from rigidformer_jax.errors import install_line
from rigidformer_jax.evaluation.scores import position_rmse
from rigidformer_jax.evaluation.summary import about_weights
from rigidformer_jax.networks.model import Model
from rigidformer_jax.terminal import notify, say
from rigidformer_jax.viewing.clip import SLOW_MOTION, Clip, body_meshes
from rigidformer_jax.viewing.page import write_page
from rigidformer_jax.viewing.pictures import write_pictures

FORMAT_VERSION = 1
SCOPE = "an engine comparison on one scene, not a benchmark score"


def centre_errors(comparison: Comparison) -> dict[str, Float[np.ndarray, " frames"]]:
    """For each pair of tracks, the root mean square over bodies of the distance between centres, in metres."""
    positions = {name: track.positions for name, track in comparison.tracks.items()}
    engines, bodies = [name for name in positions if name != "model"], np.array([comparison.scene.recording.num_bodies])
    pairs = [("model", name) for name in engines] + [(name, comparison.engine) for name in engines[1:]]
    return {f"{a}_vs_{b}": position_rmse(positions[a], positions[b], bodies)[:, 0] for a, b in pairs}


def print_results(comparison: Comparison) -> None:
    say(f"Distance between the bodies' centres, RMS in metres ({SCOPE}):")
    for pair, errors in centre_errors(comparison).items():
        mean = errors[comparison.warmup :].mean()
        say(f"  {pair.replace('_', ' '):<22} mean {mean:.3f}   last frame {errors[-1]:.3f}")
    say("Seconds: " + ", ".join(f"{name.replace('_', ' ')} {value:.2f}" for name, value in comparison.seconds.items()))


def write_outputs(folder: Path, comparison: Comparison, model: Model) -> None:
    scene, tracks, warmup = comparison.scene, comparison.tracks, comparison.warmup
    shown = {name: track.above(scene.recording.floor.height) for name, track in tracks.items()}
    prediction, truth = shown.pop("model"), shown.pop(comparison.engine)
    clip = Clip(
        title=f"{truth.label} and {prediction.label}: {scene.about}",
        shapes=body_meshes(scene.recording, scene.meshes),
        prediction=prediction,
        truth=truth,
        engine=next(iter(shown.values()), None) if scene.is_truth else None,
        warmup_frames=warmup,
        slow_motion=1 if scene.is_imported else SLOW_MOTION,
        seconds_per_frame=comparison.stride / scene.recording.frame_rate,
    )
    about: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "engine": comparison.engine,
        "stride": comparison.stride,
        "frame_rate": float(scene.recording.frame_rate),
        "warmup_frames": warmup,
    }
    summary = about | {
        "frames": clip.num_frames,
        "scope": SCOPE,
        "scene": scene.about,
        "weights": about_weights(model),
        "seconds": dict(comparison.seconds),
        "centre_errors": {
            pair: {"mean": float(errors[warmup:].mean()), "final": float(errors[-1]), "by_frame": errors.tolist()}
            for pair, errors in centre_errors(comparison).items()
        },
    }
    (folder / "summary.json").write_text(json.dumps(summary, indent=1, allow_nan=False) + "\n")

    arrays = {key: getattr(scene.recording, key) for key in ("shape", *PROPERTIES)}
    for name, track in tracks.items():
        arrays |= {f"{name}_positions": track.positions, f"{name}_quaternions": track.quaternions}
    np.savez(folder / "trajectory.npz", allow_pickle=False, **about, **arrays)

    write_page(folder / "rollout.html", clip)
    video = folder / "rollout.mp4" if importlib.util.find_spec("imageio_ffmpeg") else None
    write_pictures(clip, folder / "frame.png", video)
    if video is None:
        notify(f"For rollout.mp4 too, run: {install_line('video')}")
