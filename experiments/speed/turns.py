"""Runs measurements in processes of their own. All prepare at once, and then each has the machine to itself."""

import dataclasses
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from rigidformer_jax.files import atomic

Result = dict[str, Any]
Turn = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Job:
    """`measure(turn)` prepares, calls `turn()` to wait until nothing else runs, and then times its work."""

    name: str
    measure: Callable[[Turn], Result]
    environment: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # None takes a variable away


def _serve(job: Job, pipe: Connection) -> None:
    def turn() -> None:
        pipe.send(None)
        pipe.recv()

    try:
        pipe.send(job.measure(turn))
    except Exception:
        pipe.send({"error": traceback.format_exc()})
    sys.stdout.flush()
    os._exit(0)  # An orderly end would take seconds of the next job's turn.


def _receive(pipe: Connection) -> Result | None:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "its process ended without a result"}


def run_jobs(jobs: Sequence[Job], *, at_once: int) -> Iterator[tuple[str, Result]]:
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(jobs), at_once):
        pipes = []
        for job in jobs[first : first + at_once]:
            ours, theirs = context.Pipe()
            wanted = {**os.environ, **job.environment}
            with mock.patch.dict(os.environ, {name: x for name, x in wanted.items() if x is not None}, clear=True):
                context.Process(target=_serve, args=(job, theirs)).start()
            theirs.close()
            pipes.append((job.name, ours))
        early = [_receive(pipe) for _, pipe in pipes]
        for (name, pipe), result in zip(pipes, early, strict=True):
            if result is None:
                pipe.send(None)
            yield name, result or _receive(pipe) or {}


def report(results: Iterable[tuple[str, Result]], path: Path) -> None:
    """Prints each result as it comes, writes all of them as JSON, and ends the program with 1 if any has an error."""
    kept = {}
    with atomic(path) as out:
        for name, result in results:
            kept[name] = result
            figures = (f"{key} {x:.4g}" if isinstance(x, float) else f"{key} {x}" for key, x in result.items())
            print(f"{name}: {', '.join(figures)}", flush=True)
        out.write_text(json.dumps(kept, indent=2))
    raise SystemExit(any("error" in result for result in kept.values()))


def keep_to_two_cores() -> None:
    """Two physical cores if there are two: neighbouring CPU numbers may be the threads of one."""
    cpus = sorted(os.sched_getaffinity(0))
    cores = {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(): cpu for cpu in cpus}
    os.sched_setaffinity(0, list(cores.values())[-2:] if len(cores) > 1 else cpus)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and its seconds."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def median_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Of at least `repeats` calls, and of as many as fill a second."""
    times: list[float] = []
    while len(times) < repeats or sum(times) < 1:
        times.append(timed(work)[1])
    return sorted(times)[len(times) // 2]
