import os
import subprocess
import sys
import time

import pytest

from rigidformer_jax.data.workers import parallel_map


def test_results_come_in_order_from_a_script_without_a_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"from {parallel_map.__module__} import parallel_map\nprint(*parallel_map(abs, range(-9, 0)))")
    assert subprocess.check_output([sys.executable, script], text=True) == "9 8 7 6 5 4 3 2 1\n"


def test_what_a_worker_prints_does_not_corrupt_its_answer():
    assert list(parallel_map(print, ["noise" * 9999], workers=1)) == [None]


def test_an_error_reaches_the_caller_without_waiting_for_other_work():
    start = time.monotonic()
    with pytest.raises(ValueError, match="non-negative"):
        list(parallel_map(time.sleep, [-1, 60, 60, 60], workers=2))
    assert time.monotonic() - start < 30


def test_a_dead_worker_is_an_error_and_not_a_hang():
    with pytest.raises(ChildProcessError, match="status 3"):
        list(parallel_map(os._exit, [3, 3, 3], workers=1))
