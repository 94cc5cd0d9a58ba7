"""Converts weights between the author's `.pth` and our `.safetensors`. Also `rigidformer-jax convert`."""

import logging
import sys
from pathlib import Path

from porting.checkpoint import AUTHOR_FRAME_RATE, SUFFIXES, Choice, as_checkpoint, read_checkpoint, write_checkpoint
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike, refuse_existing
from rigidformer_jax.weights import load_weights, save_weights


def convert(source: PathLike, target: PathLike, weights: Choice = None) -> None:
    """Writes the new file `target`; the suffixes give the direction. `weights` chooses from a training checkpoint."""
    source, target = Path(source), Path(target)
    refuse_existing(target)
    if source.suffix in SUFFIXES and target.suffix == ".safetensors":
        save_weights(read_checkpoint(source, weights).model, target)
    elif source.suffix == ".safetensors" and target.suffix in SUFFIXES:
        _to_torch(source, target, weights)
    else:
        raise InputError(f"cannot convert {source} to {target}: one must end in .pth and the other in .safetensors.")


def _to_torch(source: Path, target: Path, weights: Choice) -> None:
    if weights is not None:
        raise InputError(f"{source} holds one set of weights, so there is no choice of {weights!r}.")
    model = load_weights(source)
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
