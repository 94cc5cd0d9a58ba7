"""Where files are cached, how writers take turns, and how outputs appear either whole or not at all."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from rigidformer_jax.errors import InputError

PathLike = str | os.PathLike[str]


def cache_dir() -> Path:
    """The user's cache: `RIGIDFORMER_CACHE`, or else `rigidformer-jax` in the XDG cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rigidformer-jax"
    return Path(os.environ.get("RIGIDFORMER_CACHE") or default).absolute()


def sha256(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_lock(path: PathLike) -> filelock.BaseFileLock:
    """A lock among processes, not yet acquired. It is freed when its holder ends.

    Some cluster file systems have no `flock`, and there the lock is the existence of its `lock_file`. A killed holder
    leaves that file, which only a process on the same host can tell to be stale. So a message about a held lock
    should name it.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lock-", dir=path.parent) as folder:
        try:
            # filelock's own fallback knows only ENOSYS, and would take the file that `flock` leaves for a held lock.
            with filelock.FileLock(Path(folder, "trial"), fallback_to_soft=False):
                return filelock.FileLock(path)
        except OSError:
            return filelock.SoftFileLock(f"{path}.held")


def refuse_existing(path: PathLike) -> None:
    """Fails if writing `path` would overwrite something. An empty folder counts as nothing."""
    path = Path(path)
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is never overwritten. Choose another name.")


def check_new_file(path: PathLike) -> None:
    """As `refuse_existing`, but an empty folder cannot stand for a file."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Name a new file.")
    refuse_existing(path)


@contextlib.contextmanager
def atomic(path: PathLike, *, replace: bool = False) -> Iterator[Path]:
    """Yields a scratch path for a file or folder, and moves it to `path` if the block succeeds."""
    # A folder cannot be moved onto a link, so it goes where the link leads.
    path = Path(path).resolve() if Path(path).is_dir() else Path(path).absolute()
    if not replace:
        refuse_existing(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as folder:
        scratch = Path(folder) / path.name
        yield scratch
        if not replace:
            refuse_existing(path)
        scratch.replace(path)
