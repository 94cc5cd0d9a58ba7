"""Converts weights between the author's `.pth` and our `.safetensors`, into a new file or into the cache."""

import contextlib
import logging
import sys
from pathlib import Path

from porting.checkpoint import SUFFIXES, Choice, as_checkpoint, read_checkpoint, write_checkpoint
from rigidformer_jax.api import load
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike, cache_dir, file_lock, refuse_existing, sha256
from rigidformer_jax.networks.model import Model, NetworkName
from rigidformer_jax.networks.weights import load_weights, save
from rigidformer_jax.scene.environment import FRAME_RATE

# Raise this when the same `.pth` file gives another result, so that it is converted anew.
_CACHE_VERSION = 2


def convert(source: PathLike, target: PathLike, weights: Choice = None, network: NetworkName = None) -> None:
    """Writes the new file `target`, in the form that its suffix names. The other arguments are those of `load`."""
    target, from_torch = Path(target), Path(source).suffix in SUFFIXES and not Path(source).is_dir()
    refuse_existing(target)
    if target.suffix == ".safetensors" and Path(source).suffix != ".safetensors":
        # `load` would leave a second copy of a .pth file's weights in the cache.
        direct = from_torch and network is None
        save(
            read_checkpoint(source, weights).model if direct else load(source, weights=weights, network=network), target
        )
    elif target.suffix in SUFFIXES and not from_torch:
        _to_torch(load(source, weights=weights, network=network), source, target)
    else:
        raise InputError(
            f"cannot convert {source} to {target}: the new file must end in .pth or .safetensors, and be of another "
            "kind than the source."
        )


def _to_torch(model: Model, source: PathLike, target: Path) -> None:
    with naming(source):
        checkpoint = as_checkpoint(model)
    write_checkpoint(checkpoint, target)
    if model.strides and model.frame_rate != FRAME_RATE:
        logging.getLogger(__name__).warning(
            "warning: these weights are for %g Hz. %s records that, but the author's code does not check it.",
            model.frame_rate,
            target,
        )


def load_converted(path: PathLike, weights: Choice = None, network: NetworkName = None) -> Model:
    """A `.pth` file's weights, converted once and cached by content. While that copy is whole, torch is not needed."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file.")
    digest = sha256(path)
    target = cache_dir() / "converted" / f"{digest}-{weights or 'only'}-v{_CACHE_VERSION}.safetensors"
    with contextlib.suppress(InputError):  # Not cached yet, or damaged.
        return load_weights(target, network)
    with file_lock(target.with_suffix(".lock")):
        with contextlib.suppress(InputError):  # Another process may have converted it meanwhile.
            return load_weights(target, network)
        model = read_checkpoint(path, weights).model
        # A trainer replaces its `latest.pth` as it runs, and the new weights must not get the old key.
        if sha256(path) != digest:
            raise InputError(f"{path} changed while it was being read. Try again.")
        target.unlink(missing_ok=True)
        save(model, target)
    return load_weights(target, network)


if __name__ == "__main__":
    from rigidformer_jax.cli.main import main

    sys.exit(main(["convert", *sys.argv[1:]]))
