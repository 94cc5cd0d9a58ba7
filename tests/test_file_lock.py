import errno
import os
import subprocess
import sys

import filelock
import pytest

from rigidformer_jax.files import file_lock

# The last is what Linux's own ENOTSUPP looks like from Python.
REFUSALS = [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524]


def without_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)


@pytest.mark.parametrize("refusal", [None, *REFUSALS])
def test_a_lock_has_one_holder_at_a_time(tmp_path, monkeypatch, refusal):
    path = tmp_path / "new" / ".lock"
    with file_lock(path):  # leaves its file, as in a folder that was copied from another file system
        pass
    if refusal:
        without_flock(monkeypatch, refusal)
    for _ in range(2):
        with file_lock(path).acquire(blocking=False), pytest.raises(filelock.Timeout):
            file_lock(path).acquire(blocking=False)
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_holder_frees_the_lock_without_flock(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    lock = file_lock(tmp_path / ".lock")
    holder = "import filelock, os, sys; held = filelock.SoftFileLock(sys.argv[1]).acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", holder, lock.lock_file], check=True)
    assert os.path.exists(lock.lock_file)
    with lock.acquire(blocking=False):
        assert lock.is_locked
