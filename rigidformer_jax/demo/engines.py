"""Chooses the demo's engines and runs them."""

import importlib.util
import time
from typing import NamedTuple

from rigidformer_jax.demo.scenes import DemoScene
from rigidformer_jax.engines import bullet, bullet_run, newton_run
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import install_line
from rigidformer_jax.terminal import notify

LABELS = {"newton": "Newton", "pybullet": "PyBullet"}
INSTALL = f"To get one, run: {install_line('newton')}"


class Simulation(NamedTuple):
    recording: Recording
    seconds: float


def engines_for(choice: str | None) -> list[str]:
    """The engine that is shown, then any that is compared with it. Empty if none is chosen and none is installed."""
    if choice == "pybullet":
        bullet.import_pybullet()
        return [choice]
    if choice == "newton":
        newton_run.import_newton()
    return [name for name in LABELS if importlib.util.find_spec(name)]


def simulate(engine: str, scene: DemoScene, frames: int) -> Simulation:
    if engine == "newton":
        notify("Running Newton. The first time, it compiles its kernels, which can take a minute.")
    started = time.perf_counter()
    recording = {"newton": newton_run, "pybullet": bullet_run}[engine].simulate(scene.recording, scene.meshes, frames)
    return Simulation(recording, time.perf_counter() - started)
