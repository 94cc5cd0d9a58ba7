"""`convert`: weights from `.pth` to `.safetensors`, or back."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", type=Path, help="a .pth or .safetensors file")
    parser.add_argument("target", metavar="OUT", type=Path, help="a new file of the other kind")
    parser.add_argument("--weights", choices=("ema", "raw"), help="which to take from a .pth file that holds both")


def run(args: argparse.Namespace) -> None:
    from porting.convert import convert

    convert(args.source, args.target, args.weights)
    print(f"wrote {args.target}")
