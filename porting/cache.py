"""Converts each `.pth` file once."""

from pathlib import Path

from porting.checkpoint import Choice, read_checkpoint
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, cache_dir, file_lock, sha256
from rigidformer_jax.weights import read_verified, save_weights

# Raise this when the same `.pth` file gives another result, so that it is converted anew.
_VERSION = 2


def converted(path: PathLike, weights: Choice = None) -> Path:
    """The cached `.safetensors` file for this content. While that is whole, torch is not needed."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file.")
    digest = sha256(path)
    target = cache_dir() / "converted" / f"{digest}-{weights or 'only'}-v{_VERSION}.safetensors"
    if not _is_whole(target):
        with file_lock(target.with_suffix(".lock")):
            if not _is_whole(target):
                model = read_checkpoint(path, weights).model
                # A trainer replaces its `latest.pth` as it runs, and the new weights must not get the old key.
                if sha256(path) != digest:
                    raise InputError(f"{path} changed while it was being read. Try again.")
                target.unlink(missing_ok=True)
                save_weights(model, target)
    return target


def _is_whole(path: Path) -> bool:
    try:
        read_verified(path)
    except InputError:
        return False
    return True
