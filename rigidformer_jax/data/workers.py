"""Runs a function over many items on all cores.

`multiprocessing` does not fit: forking a process that has JAX loaded can deadlock, and spawning runs the caller's
script again unless it has a main guard. These workers are fresh interpreters that import only what the function needs.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The caller's import path comes first, so that a worker runs the same copy of the package.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], *, workers: int | None = None
) -> Generator[Result, None, None]:
    """Yields `function(item)` for each item, in order. The function must be importable and its values picklable."""
    count = max(1, min(workers or usable_cores(), len(items)))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def ask(item: Item) -> Result:
        process = idle.get()
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, item), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ChildProcessError(f"a worker process ended with status {process.wait()}.") from None
        finally:
            idle.put(process)
        if error is not None:
            raise error
        return result

    with contextlib.ExitStack() as stack:
        # The stack unwinds backwards: it kills the workers, which frees the threads, and then closes the pipes.
        cleanup = stack.enter_context(contextlib.ExitStack())
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(count):
            command = [sys.executable, "-c", _START, *map(str, sys.path)]
            # In a session of its own, a worker does not see Ctrl-C. It ends when its input does.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
            )
            cleanup.callback(_close_pipes, process)
            stack.callback(process.kill)
            idle.put(process)
        yield from threads.map(ask, items)


def _close_pipes(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:  # A request may still be in the buffer.
        pass


def serve() -> None:
    """A worker's loop: reads requests from standard input, and answers on standard output."""
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the caller is killed, end without a traceback.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything printed would corrupt the answers.
    while True:
        try:
            function, item = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        answer: tuple[Any, Exception | None]
        try:
            answer = function(item), None
        except Exception as error:
            answer = None, error
        pickle.dump(answer, answers)
        answers.flush()
