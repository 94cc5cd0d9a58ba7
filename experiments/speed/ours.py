"""Times this project, through `rf.rollout`, `evaluate` and `train` themselves."""

import functools
import json
import statistics
import tempfile
from concurrent.futures import wait
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import rigidformer_jax as rf
from experiments.speed.turns import Result, Turn, keep_to_two_cores, median_seconds
from experiments.speed.workloads import WARMUP, Workload
from rigidformer_jax import presets
from rigidformer_jax.backend import Precision
from rigidformer_jax.dynamics.advance import unroll
from rigidformer_jax.evaluation.report import evaluate
from rigidformer_jax.training.prefetcher import Prefetcher
from rigidformer_jax.training.run import train
from rigidformer_jax.world.packed import pack

# In metres per frame squared, for all but a thousandth of the entries. Those may hang on a tie between nearest points.
_TOLERANCES = {"highest": 2e-8, "high": 2e-7, "bfloat16": 1e-4}
_SETTLING, _TIMED = 100, 400


def _memory() -> Result:
    statistics = jax.local_devices()[0].memory_stats()
    return {"peak_gib": statistics["peak_bytes_in_use"] / 2**30} if statistics else {}


def cpu_reference(workload: Workload, data: Path, weights: Path, out: Path, turn: Turn) -> Result:
    """Writes the first step's accelerations in float32. It runs in a process that sees only the CPU."""
    model, scenes = rf.load(weights), workload.scenes(data)
    world, state, placement = pack(scenes, model.network.shapes_type, slice(WARMUP - 2, WARMUP))
    _, step = jax.jit(functools.partial(unroll, steps=1, precision="highest"))(model.network, world, state)
    np.save(out, np.asarray(step.prediction.acceleration)[0, placement.slot])
    return {"written": True}


def step_time(
    workload: Workload, data: Path, weights: Path, precision: Precision, steps: int, reference: Path | None, turn: Turn
) -> Result:
    """The whole call, from checked scenes to poses on the host, over its steps."""
    model, scenes = rf.load(weights, precision=precision), workload.scenes(data)
    first = rf.rollout(model, scenes, WARMUP + 1)
    turn()
    result = {"device": jax.local_devices()[0].device_kind}
    if reference is not None:
        error = np.abs(first["anchor_accelerations"][:, 0][first["valid_obj_mask"]] - np.load(reference))
        result |= {"error_from_cpu": float(np.quantile(error, 0.999)), "largest_error_from_cpu": float(error.max())}
        if not result["error_from_cpu"] <= _TOLERANCES[precision]:
            return result | {"error": "its accelerations differ from the CPU's, so it was not timed"}
    seconds = median_seconds(lambda: rf.rollout(model, scenes, WARMUP + steps))
    return result | {"ms": 1e3 * seconds / steps, "steps": steps} | _memory()


@jax.jit(static_argnums=3)
def user_scan(model: rf.Model, world: rf.World, state: rf.State, steps: int) -> rf.State:
    return jax.lax.scan(lambda state, _: (rf.step(model, world, state),) * 2, state, length=steps)[1]


def scan_time(workload: Workload, data: Path, weights: Path, steps: int, turn: Turn) -> Result:
    """A user's own `lax.scan` over `rf.step`, from checked scenes to states on the host, beside `rf.rollout`."""
    model, scenes = rf.load(weights), workload.scenes(data)
    calls = {
        "ms": lambda: jax.device_get(user_scan(model, *rf.reset(model, scenes), steps)),
        "rollout_ms": lambda: rf.rollout(model, scenes, WARMUP + steps),
    }
    for call in calls.values():
        call()
    turn()
    result = {name: 1e3 * median_seconds(call) / steps for name, call in calls.items()}
    return result | {"ratio": result["ms"] / result["rollout_ms"]}


def step_time_on_two_cores(workload: Workload, data: Path, weights: Path, turn: Turn) -> Result:
    keep_to_two_cores()
    return step_time(workload, data, weights, "high", 16, None, turn)


def evaluation_time(data: Path, weights: Path, turn: Turn) -> Result:
    """The `evaluate` command on MOVi-A's test scenes, with reading the weights and the data and writing the report."""

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            evaluate(rf.load(weights), rf.open_dataset(data, "movi_a", split="test"), Path(folder))

    run()
    turn()
    return {"seconds": median_seconds(run, 1)}


def update_time(preset: str, dataset: str, windows: int, data: Path, turn: Turn) -> Result:
    """The mean that the run itself logs, once it has settled."""
    config = presets.PRESETS[preset]()
    config.data.update(name=dataset, dir=str(data))
    config.training.update(batch_size=windows, updates_per_epoch=1000)
    config.run.log_every = _SETTLING
    with tempfile.TemporaryDirectory() as folder, updating_in_turn(turn):
        train(config, Path(folder), load=rf.load, stop_after=_SETTLING + _TIMED)
        return {"ms": 1e3 * statistics.fmean(logged_seconds(Path(folder))[1:])} | _memory()


def updating_in_turn(turn: Turn) -> AbstractContextManager:
    """Makes a run wait for its turn once its programs are compiled."""

    def wait_for_turn(prefetcher: Prefetcher) -> None:
        wait(prefetcher.compile_ahead())
        turn()

    return mock.patch.object(Prefetcher, "wait_until_ready", wait_for_turn)


def logged_seconds(run: Path) -> list[float]:
    """Those of an update, for each of the run's logging intervals."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["seconds_per_update"] for line in lines if "seconds_per_update" in line]
