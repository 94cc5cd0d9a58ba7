"""`evaluate`: the benchmark's protocol."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rigidformer_jax.files import PathLike, refuse_existing

if TYPE_CHECKING:
    from rigidformer_jax.model.precision import Precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, help=".safetensors or .pth file, run folder, name, or free-flight")
    parser.add_argument("--data", type=Path, required=True, help="folder that `prepare` or `import` wrote")
    parser.add_argument("--dataset", help="which dataset, if the folder holds several")
    parser.add_argument("--split", choices=("validation", "test"), required=True)
    parser.add_argument("--out", type=Path, required=True, help="new folder for the report")
    parser.add_argument("--precision", choices=("highest", "high", "bfloat16"), default="high")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from rigidformer_jax.evaluation.table import render

    summary = evaluate_files(
        args.weights, args.data, args.dataset, split=args.split, out=args.out, precision=args.precision
    )
    Console().print(render(summary))
    print(f"wrote {args.out}: summary.json, scenes.csv, errors.png")


def evaluate_files(
    weights: PathLike,
    data: PathLike,
    name: str | None = None,
    *,
    split: str,
    out: PathLike,
    precision: "Precision" = "high",
) -> dict[str, Any]:
    """All that the command does, apart from printing. Returns the summary."""
    from rigidformer_jax.api import load
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.evaluation.report import evaluate
    from rigidformer_jax.evaluation.summary import FREE_FLIGHT

    refuse_existing(out)
    # The data comes first, since the weights may be a long download.
    dataset = open_dataset(data, name, split=split)
    return evaluate(None if weights == FREE_FLIGHT else load(weights, precision=precision), dataset, out)
