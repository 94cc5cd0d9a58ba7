"""`demo`: a physics engine and the model, side by side."""

import argparse
import itertools
import os
import sys
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rigidformer_jax.cli.options import add_weights
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import atomic, refuse_existing
from rigidformer_jax.terminal import say

if TYPE_CHECKING:
    from rigidformer_jax.demo.scenes import DemoScene


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=("newton", "pybullet"), help="default: Newton if installed, else PyBullet")
    add_weights(parser)
    parser.add_argument("--out", type=Path, help="new folder (default: outputs/demo, then outputs/demo-2, and so on)")
    parser.add_argument("--frames", type=int, default=51, help="frames shown, the 4 given ones included (default: 51)")
    parser.add_argument("--stride", type=int, default=5, help="frames of physics between two shown (default: 5)")
    parser.add_argument(
        "--device", help="cpu, cuda or cuda:N, for the model and Newton (default: a GPU if there is one)"
    )
    parser.add_argument("--headless", action="store_true", help="do not open the page in a browser")
    parser.add_argument("--seed", type=int, help="draws the throw (default: 0, or with --data the scene's own start)")
    parser.add_argument("--data", type=Path, help="start from a scene of the dataset in this folder instead")
    scene = parser.add_argument_group("with --data")
    scene.add_argument("--dataset", help="which dataset, if the folder holds several")
    scene.add_argument("--split", choices=("train", "validation", "test"), help="default: test")
    scene.add_argument("--scene", help="the scene's name (default: the split's first)")
    scene.add_argument("--objects", type=int, nargs="+", metavar="N", help="keep only these bodies, counted from 0")


def run(args: argparse.Namespace) -> None:
    from rigidformer_jax.api import load
    from rigidformer_jax.demo.comparison import check_comparison, compare
    from rigidformer_jax.demo.device import on_device
    from rigidformer_jax.demo.engines import engines_for
    from rigidformer_jax.demo.outputs import write_outputs

    out = args.out or _unused(Path("outputs", "demo"))
    refuse_existing(out)
    engines = engines_for(args.engine)
    scene = _scene(args, has_engine=bool(engines))
    with on_device(args.device, engines):
        model = load(args.weights, precision=args.precision)
        check_comparison(model, scene, engines, frames=args.frames, stride=args.stride)
        with atomic(out) as folder:
            folder.mkdir()
            comparison = compare(model, scene, engines, frames=args.frames, stride=args.stride)
            summary = write_outputs(folder, comparison, model)
    _print(summary)
    say(f"wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")
    page = (out / "rollout.html").absolute().as_uri()
    say(f"open {page}")
    if not args.headless and _has_display():
        webbrowser.open(page)


def _has_display() -> bool:
    """Without one, `webbrowser` would start a text browser in the terminal."""
    if sys.platform in ("darwin", "win32"):
        return "SSH_CONNECTION" not in os.environ
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def _scene(args: argparse.Namespace, *, has_engine: bool) -> "DemoScene":
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.demo.engines import INSTALL
    from rigidformer_jax.demo.scenes import dataset_scene, recorded_scene, thrown_anew, thrown_scene
    from rigidformer_jax.terminal import notify

    for option in ("dataset", "split", "scene", "objects"):
        if args.data is None and getattr(args, option) is not None:
            raise InputError(f"--{option} chooses from a dataset, so it needs --data.")
    if not has_engine:
        # The recording that ships is the scene of seed 0.
        throws = args.seed is not None if args.data else bool(args.seed)
        if throws or args.objects:
            raise InputError(f"{'--seed' if throws else '--objects'} needs a physics engine. {INSTALL}")
        notify(f"No physics engine is installed, so a recorded scene is shown. {INSTALL}")
    if args.data is not None:
        dataset = open_dataset(args.data, args.dataset, split=args.split or "test")
        scene = dataset_scene(dataset, args.scene, args.objects)
        return scene if args.seed is None else thrown_anew(scene, args.seed)
    return thrown_scene(args.seed or 0) if has_engine else recorded_scene()


def _print(summary: dict[str, Any]) -> None:
    say(f"Distance between the bodies' centres, RMS in metres ({summary['scope']}):")
    for pair, errors in summary["centre_errors"].items():
        print(f"  {pair.replace('_', ' '):<20} mean {errors['mean']:.3f}   last frame {errors['final']:.3f}")
    print("Seconds:", ", ".join(f"{name.replace('_', ' ')} {value:.2f}" for name, value in summary["seconds"].items()))
