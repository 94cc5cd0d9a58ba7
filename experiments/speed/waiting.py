"""How long the commands take to give a first result, with an empty cache and with a filled one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rigidformer_jax as rf
from experiments.speed.turns import Result, Turn

_COMMAND = ["-m", "rigidformer_jax"]
_SCRIPT = """
import sys, numpy as np, rigidformer_jax as rf
scene, weights, out = sys.argv[1:]
trajectory = rf.rollout(rf.load(weights), dict(np.load(scene)), 100)
np.savez(open(out, "wb"), **trajectory)
"""


def _twice(arguments: list[str], folder: Path, **milestones: Callable[[Path], bool]) -> Result:
    """The seconds from Python's start until its output, the last argument, has reached each of the milestones."""
    environment = os.environ | {"RIGIDFORMER_CACHE": str(folder / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    result = {}
    for name in ("first", "cached"):
        start = time.perf_counter()
        program = [sys.executable, *arguments, str(folder / name)]
        with subprocess.Popen(program, env=environment, stdout=subprocess.DEVNULL) as process:
            for milestone, is_reached in milestones.items():
                while not is_reached(folder / name) and process.poll() is None:
                    time.sleep(0.02)
                result[f"{name}_{milestone}"] = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, program)
    return result


def first_rollout(data: Path, weights: Path, as_script: bool, turn: Turn) -> Result:
    """`predict` or `rf.rollout` on MOVi-A's scene 72, until its file is written."""
    with tempfile.TemporaryDirectory() as folder:
        scene = Path(folder, "scene.npz")
        fields = rf.open_dataset(data, "movi_a", split="test").window("movi_72", start=0, frames=4, stride=1)
        np.savez(scene, allow_pickle=False, **fields)
        turn()
        command = [*_COMMAND, "predict", str(scene), "--weights", str(weights), "--frames", "100", "--out"]
        script = ["-c", _SCRIPT, str(scene), str(weights)]
        return _twice(script if as_script else command, Path(folder), written=Path.exists)


def first_update(preset: str, data: Path, turn: Turn) -> Result:
    """`train` with 32 windows, until it logs its first update and its hundredth. Those need a second capacity."""
    command = [*_COMMAND, "train", "--config", preset, f"--config.data.dir={data}", "--config.training.batch_size=32"]
    command += ["--config.run.log_every=1", "--stop-after", "100", "--workdir"]
    with tempfile.TemporaryDirectory() as folder:
        turn()
        return _twice(command, Path(folder), update_1=_logged(1), update_100=_logged(100))


def _logged(updates: int) -> Callable[[Path], bool]:
    return lambda run: (log := run / "metrics.jsonl").exists() and log.read_bytes().count(b"\n") >= updates
