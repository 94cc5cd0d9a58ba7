"""`export`: inference weights from a training run."""

import argparse
from pathlib import Path

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import refuse_existing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("--weights", choices=("ema", "raw"), required=True, help="the averaged or the raw weights")
    parser.add_argument("--checkpoint", choices=("latest", "best"), default="latest", help="best is by validation")
    parser.add_argument("--out", type=Path, required=True, help=".safetensors file to write")


def run(args: argparse.Namespace) -> None:
    from rigidformer_jax.training.export import read_model
    from rigidformer_jax.weights import save_weights

    if args.out.suffix != ".safetensors":
        raise InputError(f"{args.out} must end in .safetensors. `convert` makes a .pth file from that.")
    refuse_existing(args.out)
    model = read_model(args.folder, args.weights, args.checkpoint)
    save_weights(model, args.out)
    print(f"wrote {args.out}: {model.source}")
