"""Converts weights between the author's `.pth` and our `.safetensors`. Also `rigidformer-jax convert`."""

import logging
import sys
from pathlib import Path

from porting.checkpoint import AUTHOR_FRAME_RATE, SUFFIXES, Choice, as_checkpoint, read_checkpoint, write_checkpoint
from rigidformer_jax.api import load
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike, refuse_existing
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.weights import save_weights


def convert(source: PathLike, target: PathLike, weights: Choice = None) -> None:
    """Writes the new file `target`, in the form that its suffix names. The other arguments are those of `load`."""
    target, from_torch = Path(target), Path(source).suffix in SUFFIXES and not Path(source).is_dir()
    refuse_existing(target)
    if target.suffix == ".safetensors" and Path(source).suffix != ".safetensors":
        # `load` would leave a second copy of a .pth file's weights in the cache.
        save_weights(read_checkpoint(source, weights).model if from_torch else load(source, weights=weights), target)
    elif target.suffix in SUFFIXES and not from_torch:
        _to_torch(load(source, weights=weights), source, target)
    else:
        raise InputError(
            f"cannot convert {source} to {target}: the new file must end in .pth or .safetensors, and be of another "
            "kind than the source."
        )


def _to_torch(model: Model, source: PathLike, target: Path) -> None:
    with naming(source):
        checkpoint = as_checkpoint(model)
    write_checkpoint(checkpoint, target)
    if model.frame_rate != AUTHOR_FRAME_RATE:
        logging.getLogger(__name__).warning(
            "warning: these weights are for %g Hz. %s records that, but the author's code does not check it.",
            model.frame_rate,
            target,
        )


if __name__ == "__main__":
    from rigidformer_jax.cli.main import main

    sys.exit(main(["convert", *sys.argv[1:]]))
