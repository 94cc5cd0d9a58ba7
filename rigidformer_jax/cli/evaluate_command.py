"""`evaluate`: the benchmark's protocol."""

import argparse
from pathlib import Path

from rigidformer_jax.cli.options import add_weights
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import refuse_existing
from rigidformer_jax.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, names="name, such as small or free-flight")
    parser.add_argument("--data", type=Path, required=True, help="folder that `prepare` or `import` wrote")
    parser.add_argument("--dataset", help="which dataset, if the folder holds several")
    parser.add_argument("--split", choices=("validation", "test"), required=True)
    parser.add_argument("--out", type=Path, required=True, help="new folder for the report")
    parser.add_argument("--viewer", action="store_true", help="add rollout.html, which plays one scene")
    viewer = parser.add_argument_group("with --viewer")
    viewer.add_argument("--viewer-scene", metavar="NAME", help="default: the split's first")
    viewer.add_argument("--viewer-stride", type=int, metavar="N", help="default: the smallest that is scored")
    viewer.add_argument("--viewer-layout", choices=("beside", "over"), help="where the truth is (default: beside)")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from rigidformer_jax.api import load
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.evaluation.report import evaluate
    from rigidformer_jax.evaluation.summary import FREE_FLIGHT
    from rigidformer_jax.evaluation.table import render

    for option in ("scene", "stride", "layout"):
        if not args.viewer and getattr(args, f"viewer_{option}") is not None:
            raise InputError(f"--viewer-{option} needs --viewer.")
    refuse_existing(args.out)
    # The data comes first, since the weights may be a long download.
    dataset = open_dataset(args.data, args.dataset, split=args.split)
    model = None if args.weights == FREE_FLIGHT else load(args.weights, precision=args.precision)
    add_page = None
    if args.viewer:
        from rigidformer_jax.viewing.trials import page_writer

        add_page = page_writer(model, dataset, args.viewer_scene, args.viewer_stride, args.viewer_layout or "beside")
    Console().print(render(evaluate(model, dataset, args.out, on_rollout=add_page)))
    say(f"wrote {args.out}: summary.json, scenes.csv, errors.png{', rollout.html' if args.viewer else ''}")
