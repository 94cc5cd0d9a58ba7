"""`import`: makes a dataset from a user's own recordings."""

import argparse
from pathlib import Path

from rigidformer_jax.data.splits import SPLITS
from rigidformer_jax.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="an .npz recording, Kubric's metadata.json (or .json.gz), or a folder to search for them",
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
        default="wxyz",
        help="their order in the files (default: wxyz, as in Kubric; PyBullet and SciPy have xyzw)",
    )


def run(args: argparse.Namespace) -> None:
    from rigidformer_jax.data.importing.importer import import_dataset
    from rigidformer_jax.data.manifest import Manifest

    import_dataset(
        args.inputs, args.out, meshes=args.meshes, name=args.dataset, split=args.split, quaternions=args.quaternions
    )
    say(Manifest.read(args.out).describe(args.dataset))
