"""Flags that several commands share."""

import argparse


def add_weights(parser: argparse.ArgumentParser, *, names: str = "name, such as small") -> None:
    described = f".safetensors or .pth file, run folder, or {names} (default: compact)"
    parser.add_argument("--weights", default="compact", help=described)
    parser.add_argument("--precision", choices=("highest", "high", "bfloat16"), default="high")
