"""`export`: inference weights from a training run."""

import argparse
from pathlib import Path

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import check_new_file
from rigidformer_jax.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("--weights", choices=("ema", "raw"), required=True, help="the averaged or the raw weights")
    parser.add_argument(
        "--checkpoint", type=_checkpoint, default="latest", help="latest (default), best by validation, or an update"
    )
    parser.add_argument("--out", type=Path, required=True, help=".safetensors file to write")


def _checkpoint(text: str) -> str | int:
    if text not in ("latest", "best") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not latest, best or the number of an update")
    return int(text) if text.isdecimal() else text


def run(args: argparse.Namespace) -> None:
    from rigidformer_jax.networks.weights import save_weights
    from rigidformer_jax.training.export import read_model

    if args.out.suffix != ".safetensors":
        raise InputError(f"{args.out} must end in .safetensors. `convert` makes a .pth file from that.")
    check_new_file(args.out)
    model = read_model(args.folder, args.weights, args.checkpoint)
    save_weights(model, args.out)
    say(f"wrote {args.out}: {model.source}")
