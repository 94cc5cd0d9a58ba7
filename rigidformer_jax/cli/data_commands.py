"""The commands that make a dataset: `prepare` and `import`."""

import argparse
from pathlib import Path

from rigidformer_jax.data.splits import SPLITS
from rigidformer_jax.errors import InputError
from rigidformer_jax.terminal import say


def prepare_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_prepare(args: argparse.Namespace) -> None:
    from rigidformer_jax.data.manifest import Manifest
    from rigidformer_jax.data.sources.hub import fetch_weights
    from rigidformer_jax.data.sources.prepare import download_or_advise, simulate_dataset
    from rigidformer_jax.engines import varied
    from rigidformer_jax.engines.kubasic import WHERE_TO_GET

    if args.dataset == varied.NAME and (args.source, args.assets) != ("procedural", "data"):
        raise InputError(f"{varied.NAME} is made here and has no official weights. Use --source procedural.")
    if args.source == "simulate" and args.meshes is None:
        raise InputError(f"--source simulate needs --meshes DIR.\n{WHERE_TO_GET}")
    if args.source != "simulate" and args.meshes is not None:
        raise InputError("--meshes is only for --source simulate.")

    if args.assets != "weights":
        if args.source == "hub":
            download_or_advise(args.dataset, args.out, args.limit_per_split, local_files_only=args.local_files_only)
        else:
            simulate_dataset(args.dataset, args.out, meshes=args.meshes, limit_per_split=args.limit_per_split)
        say(Manifest.read(args.out).describe(args.dataset))
    if args.assets != "data":
        path = fetch_weights(args.dataset, local_files_only=args.local_files_only)
        say(f"The official weights for {args.dataset} are in {path}. Use them with --weights {args.dataset}")


def import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="an .npz recording, a CSV of timed poses, Kubric's metadata.json(.gz), or a folder to search for them",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the dataset's folder")
    parser.add_argument(
        "--meshes",
        type=Path,
        metavar="DIR",
        help="holds SHAPE.obj, .stl, .ply or .glb, or SHAPE/collision_geometry.obj (default: the inputs' folder)",
    )
    parser.add_argument("--dataset", default="imported", metavar="NAME", help="its name (default: imported)")
    parser.add_argument(
        "--split",
        choices=SPLITS,
        help="put every scene into this split. By default, folders named after the splits decide; "
        "without those, the scenes are divided 80/10/10 in the order of their names",
    )
    parser.add_argument(
        "--quaternions",
        choices=("wxyz", "xyzw"),
        help="their order in arrays (default: wxyz, as in Kubric; PyBullet and SciPy have xyzw), "
        "and in a CSV whose columns are only numbered",
    )
    parser.add_argument(
        "--setup",
        type=Path,
        metavar="FILE",
        help="JSON that gives the shapes, masses, friction, gravity and floor for CSV files "
        "(default: the setup.json beside them)",
    )
    parser.add_argument(
        "--frame-rate",
        type=float,
        metavar="HZ",
        help="the rate to which CSV files are resampled (default: the one at which they were recorded)",
    )


def run_import(args: argparse.Namespace) -> None:
    from rigidformer_jax.data.importing.importer import import_dataset
    from rigidformer_jax.data.manifest import Manifest

    import_dataset(
        args.inputs,
        args.out,
        meshes=args.meshes,
        name=args.dataset,
        split=args.split,
        quaternions=args.quaternions,
        setup=args.setup,
        frame_rate=args.frame_rate,
    )
    say(Manifest.read(args.out).describe(args.dataset))
