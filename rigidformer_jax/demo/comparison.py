"""Runs the engines and the model from one start, on the device that the user names."""

import contextlib
import dataclasses
import importlib.util
import re
import time
from collections.abc import Iterator, Mapping, Sequence

import jax

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.scenes import cut, recorded_scene
from rigidformer_jax.demo.scenes import DemoScene
from rigidformer_jax.engines import bullet, newton
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation import protocol
from rigidformer_jax.evaluation.engine import pybullet_poses
from rigidformer_jax.geometry.quaternions import rotate
from rigidformer_jax.networks.model import Model
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.body import point_order
from rigidformer_jax.scene.checks import MAX_FRAMES, check_limit
from rigidformer_jax.scene.scene import check_timing
from rigidformer_jax.terminal import notify
from rigidformer_jax.viewing import clip
from rigidformer_jax.viewing.clip import Track

ENGINES = {"newton": "Newton", "pybullet": clip.PYBULLET}
RECORDING = "recording"  # an imported scene's truth, and what stands in for an engine where none is installed
_FRAMES, _STRIDE = 51, 5


def engines_for(choice: str | None, dataset: Dataset | None) -> list[str]:
    """The engine that is shown, then any that is compared with it. Empty if none is chosen and none is installed."""
    if choice == "pybullet":
        bullet.import_pybullet()
        return [choice]
    if choice == "newton":
        newton.import_newton()
    # Newton is set up for the benchmark's bodies.
    names = [choice or "pybullet"] if dataset and protocol.is_imported(dataset) else ENGINES
    return [name for name in names if importlib.util.find_spec(name)]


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
        jax.config.update("jax_platforms", "cpu")  # A GPU is then not even opened.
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
    warmup: int
    engine: str  # the track that is shown, and whose first frames the model is given
    tracks: Mapping[str, Track]  # by engine, and "model"
    seconds: Mapping[str, float]


def plan(
    model: Model, scene: DemoScene, engines: Sequence[str], *, frames: int | None, stride: int | None
) -> tuple[int, int]:
    """The frames and the stride, checked and with their defaults."""
    recording = scene.recording
    if stride is None:
        stride = _STRIDE if not scene.is_imported else 1 if protocol.is_solver(model) else min(model.strides, default=1)
    with naming(scene.about):
        model.check_view()
        model.check_timing(stride, recording.frame_rate)
        check_timing(stride, recording.frame_rate)
        if "newton" in engines:
            newton.check(recording)
    # Forces and kinematic paths end with the recording. A scene that is thrown anew has none, and runs for a second.
    recorded, is_thrown = (recording.num_frames - 1) // stride + 1, recording.num_frames == 1
    if frames is None:
        frames = _FRAMES if not scene.is_imported else int(recording.frame_rate / stride) + 1 if is_thrown else recorded
    if frames <= (warmup := _warmup(model, scene)):
        raise InputError(f"the {frames} frames asked for include the {warmup} that the model is given. Ask for more.")
    check_limit((frames - 1) * stride + 1, MAX_FRAMES, "simulated frames")
    if recorded < frames and not is_thrown and (scene.is_imported or not engines):
        cause = "" if scene.is_imported else "no engine is installed, and "
        raise InputError(f"{cause}the recording has only {recorded} frames at stride {stride}.")
    return frames, stride


def _warmup(model: Model, scene: DemoScene) -> int:
    return protocol.earliest_warmup(model, [scene.recording]) if scene.is_truth else protocol.WARMUP


def compare(model: Model, scene: DemoScene, engines: Sequence[str], *, frames: int, stride: int) -> Comparison:
    """Takes what `plan` returns. Without engines, the model is compared with the scene's own recording."""
    needed, seconds = (frames - 1) * stride + 1, {}
    runs = {RECORDING: cut(scene.recording, frames=slice(needed))} if scene.is_truth or not engines else {}
    for name in engines:
        started = time.perf_counter()
        runs[name] = _simulate(name, scene, needed)
        seconds[name] = time.perf_counter() - started
    labels, engine = ENGINES | {RECORDING: clip.RECORDING}, next(iter(runs))
    tracks = {
        name: Track(labels[name], run.positions[::stride], run.quaternions[::stride]) for name, run in runs.items()
    }

    case = protocol.EvalCase(stride, _warmup(model, scene), (runs[engine],), to_the_end=True)
    case.check(model, given := _first_frames(model, scene, case))
    for name in ("model_with_compilation", "model"):
        started = time.perf_counter()
        tracks["model"] = Track(clip.label_of(model), *protocol.model_poses(model, given, case))
        seconds[name] = time.perf_counter() - started
    return Comparison(scene, stride, case.warmup, engine, tracks, seconds)


def _simulate(engine: str, scene: DemoScene, frames: int) -> Recording:
    if engine == "newton":
        notify("Running Newton. The first time, it compiles its kernels, which can take a minute.")
        return newton.simulate(scene.recording, scene.meshes, frames)
    if scene.is_imported:
        return scene.recording.with_poses(*pybullet_poses(scene.recording, scene.meshes, frames))
    return bullet.simulate(scene.recording, scene.meshes, frames)


def _first_frames(model: Model, scene: DemoScene, case: protocol.EvalCase) -> Batch:
    """All that the model learns of the run that it is compared with."""
    run = protocol.as_told(case.recordings[0], solver=protocol.is_solver(model))
    shapes = zip(clip.body_meshes(run, scene.meshes), run.quaternions[0], strict=True)
    orders = [point_order(rotate(shape.vertices, quaternion)) for shape, quaternion in shapes]
    return as_batch(recorded_scene(run, scene.meshes, orders, case.given_frames))
