"""`prepare`: downloads or simulates a dataset, and downloads the official weights."""

import argparse
from pathlib import Path

from rigidformer_jax.errors import InputError
from rigidformer_jax.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", required=True, choices=("movi_sphere", "movi_a", "movi_b", "varied"))
    parser.add_argument(
        "--source",
        choices=("hub", "simulate", "procedural"),
        default="hub",
        help="download the official scenes (the default), simulate them from --meshes, "
        "or simulate similar ones from built-in shapes",
    )
    parser.add_argument("--meshes", type=Path, metavar="DIR", help="the KuBasic meshes, for --source simulate")
    parser.add_argument(
        "--assets",
        choices=("data", "weights", "all"),
        default="data",
        help="the dataset (the default), the official weights for it, or both",
    )
    parser.add_argument("--limit-per-split", type=int, metavar="N", help="keep only each split's N lowest seeds")
    parser.add_argument("--local-files-only", action="store_true", help="download nothing; use the verified cache")
    parser.add_argument("--out", type=Path, default=Path("data"), metavar="DIR", help="the folder (default: data)")


def run(args: argparse.Namespace) -> None:
    from rigidformer_jax.data.manifest import Manifest
    from rigidformer_jax.data.sources.hub import fetch_weights
    from rigidformer_jax.engines import varied
    from rigidformer_jax.engines.kubasic import WHERE_TO_GET

    if args.dataset == varied.NAME and (args.source, args.assets) != ("procedural", "data"):
        raise InputError(f"{varied.NAME} is made here and has no official weights. Use --source procedural.")
    if args.source == "simulate" and args.meshes is None:
        raise InputError(f"--source simulate needs --meshes DIR.\n{WHERE_TO_GET}")
    if args.source != "simulate" and args.meshes is not None:
        raise InputError("--meshes is only for --source simulate.")

    if args.assets != "weights":
        _prepare_data(args)
        say(Manifest.read(args.out).describe(args.dataset))
    if args.assets != "data":
        path = fetch_weights(args.dataset, local_files_only=args.local_files_only)
        say(f"The official weights for {args.dataset} are in {path}. Use them with --weights {args.dataset}")


def _prepare_data(args: argparse.Namespace) -> None:
    from rigidformer_jax.data.sources.fetch import offline_advice
    from rigidformer_jax.data.sources.hub import UnavailableError, download_dataset
    from rigidformer_jax.data.sources.simulation import simulate_dataset

    limit = args.limit_per_split
    if args.source != "hub":
        simulate_dataset(args.dataset, args.out, meshes=args.meshes, limit_per_split=limit)
        return
    try:
        download_dataset(args.dataset, args.out, limit_per_split=limit, local_files_only=args.local_files_only)
    except UnavailableError as error:
        raise InputError(f"{error}\n\n{offline_advice(args.dataset, limit)}") from None
