"""Converts each `.pth` file once."""

from pathlib import Path
from typing import NamedTuple

from porting.checkpoint import Choice, read_checkpoint
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, cache_dir, file_lock, sha256
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.weights import load_weights, save_weights

# Raise this when the same `.pth` file gives another result, so that it is converted anew.
_VERSION = 2


class Converted(NamedTuple):
    file: Path
    model: Model


def converted(path: PathLike, weights: Choice = None) -> Converted:
    """The cached `.safetensors` file for this content, and its weights. While that is whole, torch is not needed."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file.")
    digest = sha256(path)
    target = cache_dir() / "converted" / f"{digest}-{weights or 'only'}-v{_VERSION}.safetensors"
    if cached := _if_whole(target):
        return cached
    with file_lock(target.with_suffix(".lock")):
        if cached := _if_whole(target):
            return cached
        model = read_checkpoint(path, weights).model
        # A trainer replaces its `latest.pth` as it runs, and the new weights must not get the old key.
        if sha256(path) != digest:
            raise InputError(f"{path} changed while it was being read. Try again.")
        target.unlink(missing_ok=True)
        save_weights(model, target)
    return Converted(target, load_weights(target))


def _if_whole(path: Path) -> Converted | None:
    try:
        return Converted(path, load_weights(path))
    except InputError:
        return None
