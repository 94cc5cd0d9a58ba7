"""Runs the engines and the model from one start, on the device that the user names."""

import contextlib
import dataclasses
import importlib.util
import re
import time
from collections.abc import Iterator, Mapping, Sequence

import jax

from rigidformer_jax.demo.scenes import DemoScene
from rigidformer_jax.dynamics.rollout import rollout
from rigidformer_jax.engines import bullet, newton
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, install_line, naming
from rigidformer_jax.evaluation.protocol import WARMUP
from rigidformer_jax.networks.model import Model
from rigidformer_jax.scene.checks import MAX_FRAMES, check_limit
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.terminal import notify
from rigidformer_jax.viewing.clip import MODEL, Track

LABELS = {"newton": "Newton", "pybullet": "PyBullet"}
INSTALL = f"To get one, run: {install_line('newton')}"
RECORDING = "recording"  # stands in for an engine where none is installed


def engines_for(choice: str | None) -> list[str]:
    """The engine that is shown, then any that is compared with it. Empty if none is chosen and none is installed."""
    if choice == "pybullet":
        bullet.import_pybullet()
        return [choice]
    if choice == "newton":
        newton.import_newton()
    return [name for name in LABELS if importlib.util.find_spec(name)]


@contextlib.contextmanager
def on_device(name: str | None, engines: Sequence[str]) -> Iterator[None]:
    """`name` is cpu, cuda or cuda:N. Without one, JAX and Warp each take a GPU if they find one."""
    with contextlib.ExitStack() as stack:
        if name is not None:
            stack.enter_context(jax.default_device(_jax_device(name)))
            if "newton" in engines:
                _, warp = newton.import_newton()
                stack.enter_context(warp.ScopedDevice(name))
        yield


def _jax_device(name: str) -> jax.Device:
    if name == "cpu":
        # The model chooses how it computes by JAX's first platform, and a GPU is then not even opened.
        jax.config.update("jax_platforms", "cpu")
        return jax.devices("cpu")[0]
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise InputError(f"--device is {name!r}, but it must be cpu, cuda or cuda:N.")
    gpus, index = jax.devices() if jax.default_backend() == "gpu" else [], int(found[1] or 0)
    if index >= len(gpus):
        hint = "" if gpus else " A GPU needs the extra cuda12 or cuda13."
        raise InputError(f"--device is {name}, but the number of GPUs that JAX sees is {len(gpus)}.{hint}")
    return gpus[index]


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    scene: DemoScene
    stride: int
    engine: str  # the track that is shown, and whose first frames the model is given
    tracks: Mapping[str, Track]  # by engine, and "model"
    seconds: Mapping[str, float]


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

    tracks, seconds = {}, {}
    for name in engines:
        if name == "newton":
            notify("Running Newton. The first time, it compiles its kernels, which can take a minute.")
        started = time.perf_counter()
        simulate = newton.simulate if name == "newton" else bullet.simulate
        tracks[name] = track(LABELS[name], simulate(scene.recording, scene.meshes, needed))
        seconds[name] = time.perf_counter() - started
    tracks = tracks or {RECORDING: track("Recording", scene.recording)}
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
