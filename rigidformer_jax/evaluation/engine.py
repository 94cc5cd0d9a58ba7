"""PyBullet on recordings, to stand beside a model. Its workers need no JAX."""

import importlib.util
from collections.abc import Mapping, Sequence

import numpy as np

from rigidformer_jax.data.scenes import recorded_drive, recorded_scene, start_frames
from rigidformer_jax.data.workers import parallel_map
from rigidformer_jax.engines.accurate_bullet import simulate
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, install_line, naming
from rigidformer_jax.evaluation.relative import Poses
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.terminal import with_progress

# Below this many poses, which is a few seconds' work, starting workers does not pay.
_POSES_FOR_WORKERS = 5000


def pybullet_poses(recording: Recording, meshes: Mapping[str, Mesh], frames: int | None = None) -> Poses:
    """Every frame, by default up to the recording's end. It starts from as few as a solver can."""
    given = range(start_frames([recording]))
    with naming(f"scene {recording.name}"):
        orders = [np.arange(len(meshes[shape].vertices)) for shape in recording.shape]  # PyBullet reads no points.
        scene = recorded_scene(recording, meshes, orders, given)
        drive = recorded_drive(recording, scene, (frames or recording.num_frames) - len(given))
        run = simulate(scene, *drive, multibody=True)
        if not (np.isfinite(run.positions).all() and np.isfinite(run.quaternions).all()):
            raise InputError("PyBullet's simulation is not finite.")
    return (
        np.concatenate([recording.positions[given], run.positions[1:]]),
        np.concatenate([recording.quaternions[given], run.quaternions[1:]]),
    )


def pybullet_runs(recordings: Sequence[Recording], meshes: Mapping[str, Mesh]) -> dict[Recording, Poses]:
    """On all cores. Raises `InputError` if PyBullet is missing, or cannot run one of them."""
    if not importlib.util.find_spec("pybullet"):
        raise InputError(f"it is not installed. Run: {install_line('pybullet')}")
    tasks = [(each, {shape: meshes[shape] for shape in each.shape}) for each in recordings]
    if sum(each.num_frames * each.num_bodies for each in recordings) > _POSES_FOR_WORKERS:
        runs = parallel_map(_run, tasks, description="Running PyBullet")
    else:
        runs = list(map(_run, with_progress(tasks, "Running PyBullet")))
    return dict(zip(recordings, runs, strict=True))


def _run(task: tuple[Recording, Mapping[str, Mesh]]) -> Poses:
    return pybullet_poses(*task)
