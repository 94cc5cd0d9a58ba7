import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rigidformer_jax.data.workers import parallel_map

IMPORT = f"from {parallel_map.__module__} import parallel_map"
WAITING = f"""{IMPORT}
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
try:
    parallel_map(lambda _: (print(flush=True), time.sleep(60)), range(99), description="", workers=2)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_results_come_in_order_from_a_script_without_a_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""{IMPORT}
import time
print(*parallel_map(lambda x: time.sleep(0.5 * (x == 0)) or x, range(9), description="", workers=2))""")
    assert subprocess.check_output([sys.executable, script], text=True) == "0 1 2 3 4 5 6 7 8\n"


def test_workers_have_no_jax_and_one_blas_thread():
    def look(_):
        return "jax" in sys.modules, os.environ["OMP_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"]

    assert "jax" in sys.modules
    assert parallel_map(look, [0], description="") == [(False, "1", "1")]


def test_an_error_reaches_the_caller_at_once_and_waiting_items_are_never_copied():
    copied = []

    class Minute:
        def __reduce__(self):
            copied.append(self)
            return int, (60,)

    start = time.monotonic()
    with pytest.raises(ValueError, match="non-negative"):
        parallel_map(time.sleep, [-1, *(Minute() for _ in range(999))], description="", workers=2)
    assert time.monotonic() - start < 30
    assert 0 < len(copied) < 20


def test_a_crashed_worker_is_one_error_and_not_a_hang(capfd):
    with pytest.raises(ChildProcessError, match="crashed or was killed"):
        parallel_map(ctypes.string_at, [0] * 99, description="", workers=2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("event", ["Ctrl-C at the start", "Ctrl-C", "killed"])
def test_workers_end_with_their_caller(event):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    caller = psutil.Popen([sys.executable, "-c", WAITING], start_new_session=True, **pipes)
    try:
        while len(caller.children()) < 3:  # Two resource trackers come first.
            assert caller.poll() is None
            time.sleep(0.01)
        if event != "Ctrl-C at the start":
            caller.stdout.readline()
        if event == "killed":
            caller.kill()
        else:
            os.killpg(caller.pid, signal.SIGINT)
        # The pipe stays open for as long as any worker lives.
        output, _ = caller.communicate(timeout=30)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(caller.pid, signal.SIGKILL)
    assert "Traceback" not in output
    assert event == "killed" or output.split() == ["interrupted"]
