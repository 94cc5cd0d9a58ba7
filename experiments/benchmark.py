"""Times rollouts, updates and evaluation, and with `--reference` the author's code in the same run.

    python -m experiments.benchmark --data data --out speed.json [--reference CHECKOUT] [--only steps growth]

`data` holds movi_a and movi_b. Every measurement has a process of its own, and so its own peak of memory.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from experiments.speed import ours, waiting
from experiments.speed.turns import Job, report, run_jobs
from experiments.speed.workloads import GROWTH, SCANS, TABLE, UPDATES, Workload, write_weights
from rigidformer_jax import presets
from rigidformer_jax.backend import Precision
from rigidformer_jax.networks.model import read_settings

SECTIONS = ("steps", "scans", "growth", "updates", "evaluate", "cpu", "waiting")
_CPU_ONLY = {"JAX_PLATFORMS": "cpu"}


def _steps(
    workload: Workload, precisions: tuple[Precision, ...], steps: int, data: Path, weights: Path
) -> Iterator[Job]:
    reference = weights.with_name(f"{workload}.npy")
    yield Job(f"reference, {workload}", partial(ours.cpu_reference, workload, data, weights, reference), _CPU_ONLY)
    for precision in precisions:
        yield Job(
            f"step, {workload}, {precision}",
            partial(ours.step_time, workload, data, weights, precision, steps, reference),
        )


def _our_jobs(sections: list[str], preset: str, data: Path, weights: Path) -> Iterator[Job]:
    for workload in TABLE if "steps" in sections else ():
        yield from _steps(workload, ("high", "bfloat16"), 400, data, weights)
    for workload in SCANS if "scans" in sections else ():
        yield Job(f"scan, {workload}", partial(ours.scan_time, workload, data, weights, 400))
    for grid in GROWTH if "growth" in sections else ():
        yield from _steps(grid, ("bfloat16",), 48, data, weights)
    for dataset, windows in UPDATES.items() if "updates" in sections else ():
        yield Job(f"update, {dataset}, {windows} windows", partial(ours.update_time, preset, dataset, windows, data))
    if "evaluate" in sections:
        yield Job("evaluate, movi_a", partial(ours.evaluation_time, data, weights))
    if "cpu" in sections:
        yield Job(
            f"step, {TABLE[0]}, two cores", partial(ours.step_time_on_two_cores, TABLE[0], data, weights), _CPU_ONLY
        )
    if "waiting" in sections:
        yield Job("first rollout, predict", partial(waiting.first_rollout, data, weights, False))
        yield Job("first rollout, Python", partial(waiting.first_rollout, data, weights, True))
        yield Job("first update", partial(waiting.first_update, preset, data))


def _their_jobs(sections: list[str], data: Path, weights: Path, checkout: Path) -> Iterator[Job]:
    from experiments.speed import theirs

    for workload in TABLE if "steps" in sections else ():
        yield Job(f"step, {workload}, author", partial(theirs.step_time, workload, data, weights, checkout), _CPU_ONLY)
    for dataset, windows in UPDATES.items() if "updates" in sections else ():
        measure = partial(theirs.update_time, dataset, windows, data, weights, checkout)
        yield Job(f"update, {dataset}, {windows} windows, author", measure, _CPU_ONLY)
    if "cpu" in sections:
        measure = partial(theirs.step_time_on_two_cores, TABLE[0], data, weights, checkout)
        yield Job(f"step, {TABLE[0]}, two cores, author", measure, _CPU_ONLY | {"CUDA_VISIBLE_DEVICES": ""})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="JSON file for the results")
    parser.add_argument("--reference", type=Path, help="a checkout of the author's code")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--preset", choices=("movi_a", "tiny"), default="movi_a", help="tiny is a quick trial")
    parser.add_argument("--at-once", type=int, default=6, help="jobs that compile together, with about 3 GB each")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "synthetic.safetensors")
        write_weights(weights, read_settings(presets.PRESETS[args.preset]().model.to_dict())[1])
        jobs = list(_our_jobs(args.only, args.preset, args.data, weights))
        jobs += _their_jobs(args.only, args.data, weights, args.reference) if args.reference else []
        report(run_jobs(jobs, at_once=args.at_once), args.out)


if __name__ == "__main__":
    main()
