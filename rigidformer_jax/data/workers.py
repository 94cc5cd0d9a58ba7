"""Runs a function over many items on all cores, with loky.

Its workers are fresh interpreters, so a process that has JAX loaded is not forked, and a script needs no main guard.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import resource_tracker
from typing import TypeVar

import loky

from rigidformer_jax.terminal import with_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORKER_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": ""}


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], *, description: str, workers: int | None = None
) -> list[Result]:
    """`function(item)` for each item, in order, with a progress bar. An error or Ctrl-C ends all workers at once."""
    count = max(1, min(workers or loky.cpu_count(), len(items)))
    pool = loky.ProcessPoolExecutor(count, initializer=_exit_with, initargs=(os.getpid(),), env=_WORKER_VARIABLES)

    def submit() -> list[Future[Result]]:
        # Workers inherit this thread's signal mask, so Ctrl-C reaches only the caller. Starting the tracker resets it.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        return [pool.submit(function, item) for item in items]

    try:
        with ThreadPoolExecutor(1) as thread:
            futures = thread.submit(submit).result()
        return [future.result() for future in with_progress(futures, description)]
    except loky.BrokenProcessPool as error:
        raise ChildProcessError("a worker process crashed or was killed, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(kill_workers=True)


def _exit_with(parent: int) -> None:
    """If the caller is killed, loky's workers would wait for it for ever."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
