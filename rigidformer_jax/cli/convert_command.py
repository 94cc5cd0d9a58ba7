"""`convert`: any weights as a `.safetensors` or `.pth` file."""

import argparse
from pathlib import Path

from rigidformer_jax.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a .pth, .pt or .safetensors file, a run folder or a name")
    parser.add_argument("target", metavar="OUT", type=Path, help="a new .safetensors or .pth file")
    parser.add_argument("--weights", choices=("ema", "raw"), help="which to take from a source that holds both")


def run(args: argparse.Namespace) -> None:
    from porting.convert import convert

    convert(args.source, args.target, args.weights)
    say(f"wrote {args.target}")
