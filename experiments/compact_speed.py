"""The speed figures of docs/compact.md, on whatever device JAX has.

    python -m experiments.compact_speed --data data [--weights W] [--batch 1024] [--meshes KUBASIC]

`data` holds movi_a and movi_b. With `--meshes`, PyBullet is timed on one core as well.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import rigidformer_jax as rf
from experiments.speed.turns import Turn, median_seconds
from experiments.speed.workloads import WARMUP, Movi
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.engines import kubasic, movi

_CHECKED_SCENES = 8


def _error_from_cpu(model: rf.Model, weights: str, scenes: list[rf.Scene], frames: int) -> float:
    """The median over bodies of how far the two devices' rollouts have drifted apart, in metres."""
    here = rf.rollout(model, scenes, frames)["positions"][:_CHECKED_SCENES, -1]
    with jax.default_device(jax.devices("cpu")[0]):
        there = rf.rollout(rf.load(weights, precision="highest"), scenes[:_CHECKED_SCENES], frames)
    distance = np.linalg.norm(here[:, : there["positions"].shape[2]] - there["positions"][:, -1], axis=-1)
    return float(np.median(distance[there["valid_obj_mask"]]))


def measure(weights: str, data: Path, batch: int, meshes: Path | None, turn: Turn = lambda: None) -> dict[str, float]:
    model, figures = rf.load(weights), {}
    singles = {workload: workload.scenes(data) for workload in (Movi("movi_a", "movi_72"), Movi("movi_b", "movi_40"))}
    tests = Movi("movi_a").scenes(data)
    many = [tests[index % len(tests)] for index in range(batch)]
    for scenes in singles.values():
        rf.rollout(model, scenes, WARMUP + 1)
    if many:
        figures["metres from the CPU at frame 160"] = _error_from_cpu(model, weights, many, 160)
    turn()
    for workload, scenes in singles.items():
        figures[f"seconds for 480 frames of {workload}"] = median_seconds(lambda s=scenes: rf.rollout(model, s, 480))  # type: ignore[misc]
    if many:
        seconds = median_seconds(lambda: rf.rollout(model, many, 480), 1)
        figures[f"scene-steps a second for {batch} MOVi-A scenes"] = batch * (480 - WARMUP) / seconds
    if meshes:
        objs, seeds, start = kubasic.read_kubasic(meshes), SEEDS["test"][:10], time.process_time()
        for seed in seeds:
            movi.simulate_scene(movi.VARIANTS["movi_a"], objs, seed)
        figures["PyBullet's frames a second on one core"] = len(seeds) * movi.NUM_FRAMES / (time.process_time() - start)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", default="compact")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1024, help="0 leaves the batch out")
    parser.add_argument("--meshes", type=Path)
    args = parser.parse_args()
    for name, value in measure(args.weights, args.data, args.batch, args.meshes).items():
        print(f"{name}: {value:.4g}")


if __name__ == "__main__":
    main()
