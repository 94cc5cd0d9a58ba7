"""How long the commands take to give a first result, with an empty compilation cache and with a filled one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rigidformer_jax as rf
from experiments.speed.turns import Result, Turn


def _twice(command: list[str], output_flag: str, folder: Path) -> Result:
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    result = {}
    for name in ("first_seconds", "cached_seconds"):
        start = time.perf_counter()
        program = [sys.executable, "-m", "rigidformer_jax", *command, output_flag, str(folder / name)]
        subprocess.run(program, env=environment, check=True, capture_output=True)
        result[name] = time.perf_counter() - start
    return result


def first_rollout(data: Path, weights: Path, turn: Turn) -> Result:
    """`predict` on MOVi-A's scene 72, from the program's start to its end."""
    with tempfile.TemporaryDirectory() as folder:
        scene = Path(folder, "scene.npz")
        fields = rf.open_dataset(data, "movi_a", split="test").window("movi_72", start=0, frames=4, stride=1)
        np.savez(scene, allow_pickle=False, **fields)
        turn()
        return _twice(["predict", str(scene), "--weights", str(weights), "--frames", "100"], "--out", Path(folder))


def first_update(preset: str, data: Path, turn: Turn) -> Result:
    """`train --stop-after 1` with 32 windows, from the program's start to its end, and so with one checkpoint."""
    command = ["train", "--config", preset, f"--config.data.dir={data}", "--config.training.batch_size=32"]
    with tempfile.TemporaryDirectory() as folder:
        turn()
        return _twice([*command, "--stop-after", "1"], "--workdir", Path(folder))
