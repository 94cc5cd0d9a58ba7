"""`demo`: a physics engine and the model, side by side."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rigidformer_jax.cli.options import add_weights
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import atomic, refuse_existing

if TYPE_CHECKING:
    from rigidformer_jax.demo.scenes import DemoScene


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=("newton", "pybullet"), help="default: Newton if installed, else PyBullet")
    add_weights(parser)
    parser.add_argument("--out", type=Path, help="new folder (default: outputs/demo, then outputs/demo-2, and so on)")
    parser.add_argument("--frames", type=int, default=51, help="frames shown, the 4 given ones included (default: 51)")
    parser.add_argument("--stride", type=int, default=5, help="frames of physics between two shown (default: 5)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--seed", type=int, help="draws the scene of thrown bodies (default: 0)")
    source.add_argument("--data", type=Path, help="start from a scene of the dataset in this folder instead")
    scene = parser.add_argument_group("with --data")
    scene.add_argument("--dataset", help="which dataset, if the folder holds several")
    scene.add_argument("--split", choices=("train", "validation", "test"), help="default: test")
    scene.add_argument("--scene", help="the scene's name (default: the split's first)")
    scene.add_argument("--objects", type=int, nargs="+", metavar="N", help="keep only these bodies, counted from 0")


def run(args: argparse.Namespace) -> None:
    from rigidformer_jax.api import load
    from rigidformer_jax.demo.comparison import check_comparison, compare
    from rigidformer_jax.demo.engines import engines_for
    from rigidformer_jax.demo.outputs import write_outputs

    out = args.out or _unused(Path("outputs", "demo"))
    refuse_existing(out)
    engines = engines_for(args.engine)
    scene = _scene(args, has_engine=bool(engines))
    model = load(args.weights, precision=args.precision)
    check_comparison(model, scene, engines, frames=args.frames, stride=args.stride)
    with atomic(out) as folder:
        folder.mkdir()
        comparison = compare(model, scene, engines, frames=args.frames, stride=args.stride)
        summary = write_outputs(folder, comparison, model)
    _print(summary)
    print(f"wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")
    print(f"open {(out / 'rollout.html').absolute().as_uri()}")


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def _scene(args: argparse.Namespace, *, has_engine: bool) -> "DemoScene":
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.data.terminal import notify
    from rigidformer_jax.demo.engines import INSTALL
    from rigidformer_jax.demo.scenes import dataset_scene, recorded_scene, thrown_scene

    for option in ("dataset", "split", "scene", "objects"):
        if args.data is None and getattr(args, option) is not None:
            raise InputError(f"--{option} chooses from a dataset, so it needs --data.")
    if not has_engine:
        if args.seed or args.objects:
            raise InputError(f"{'--seed' if args.seed else '--objects'} needs a physics engine. {INSTALL}")
        notify(f"No physics engine is installed, so a recorded scene is shown. {INSTALL}")
    if args.data is not None:
        return dataset_scene(
            open_dataset(args.data, args.dataset, split=args.split or "test"), args.scene, args.objects
        )
    return thrown_scene(args.seed or 0) if has_engine else recorded_scene()


def _print(summary: dict[str, Any]) -> None:
    print(f"Distance between the bodies' centres, RMS in metres ({summary['scope']}):")
    for pair, errors in summary["centre_errors"].items():
        print(f"  {pair.replace('_', ' '):<20} mean {errors['mean']:.3f}   last frame {errors['final']:.3f}")
    print("Seconds:", ", ".join(f"{name.replace('_', ' ')} {value:.2f}" for name, value in summary["seconds"].items()))
