"""The commands that roll out a model: `predict`, `evaluate` and `demo`, and `compare` for their reports."""

import argparse
import contextlib
import dataclasses
import itertools
import os
import sys
import webbrowser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rigidformer_jax.data.splits import SPLITS
from rigidformer_jax.errors import InputError, install_line, naming
from rigidformer_jax.files import atomic, check_new_file, refuse_existing
from rigidformer_jax.garbage import collector_paused
from rigidformer_jax.terminal import notify, say

if TYPE_CHECKING:
    from rigidformer_jax.data.dataset import Dataset
    from rigidformer_jax.demo.scenes import DemoScene

FORMAT_VERSION = 1  # of the file that `predict` writes
_PICTURES = ("viewer", "still", "video")  # the flags that show a scene
_VIEWS = ("full", "seen", "completed")


def _add_weights(parser: argparse.ArgumentParser, *, names: str = "name, such as small") -> None:
    described = f".safetensors or .pth file, run folder, or {names} (default: compact)"
    parser.add_argument("--weights", default="compact", help=described)
    parser.add_argument("--precision", choices=("highest", "high", "bfloat16"), default="high")
    parser.add_argument("--network", metavar="MODULE:NAME", help="the class, for weights of a network of your own")


def _check_needs(args: argparse.Namespace, needed: Sequence[str], *flags: str) -> None:
    """Refuses `flags` that are given without any of the flags which they qualify."""
    for flag in flags:
        if getattr(args, flag) is not None and not any(getattr(args, each) for each in needed):
            raise InputError(f"--{flag.replace('_', '-')} needs {' or '.join(f'--{each}' for each in needed)}.")


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scene", type=Path, help=".npz file with obj_positions, phys_params and skip_step_size")
    _add_weights(parser)
    parser.add_argument("--view", choices=_VIEWS, default="full", help="what the file's points are (default: full)")
    parser.add_argument("--frames", type=int, required=True, help="frames in the result, the file's own included")
    parser.add_argument("--out", type=Path, required=True, help=".npz file to write")
    parser.add_argument("--viewer", type=Path, metavar="PAGE", help=".html file to write too, which plays the rollout")
    parser.add_argument("--still", type=Path, metavar="PNG", help=".png file to write too, of one frame")
    parser.add_argument("--video", type=Path, metavar="MP4", help=".mp4 file to write too (needs the extra video)")
    parser.add_argument(
        "--viewer-scene", type=int, metavar="N", help="which of the file's scenes they show (default: 0)"
    )
    parser.add_argument("--still-frame", type=int, metavar="N", help="counted from 0 (default: the last)")


def run_predict(args: argparse.Namespace) -> None:
    paths = {flag: path for flag in ("out", *_PICTURES) if (path := getattr(args, flag))}
    for path in paths.values():
        check_new_file(path)
    _check_needs(args, _PICTURES, "viewer_scene")
    _check_needs(args, ["still"], "still_frame")
    for flag, suffix in (("still", ".png"), ("video", ".mp4")):
        if flag in paths and paths[flag].suffix.lower() != suffix:
            raise InputError(f"--{flag} is {paths[flag]}, but its name must end in {suffix}.")
    for first, second in itertools.permutations(paths, 2):
        if paths[first].resolve().is_relative_to(paths[second].resolve()):
            raise InputError(f"--{first} and --{second} must name two separate files.")
    # Entered before the work, so that a place which cannot be written costs no time.
    with contextlib.ExitStack() as stack:
        shape = _predict(args, {flag: stack.enter_context(atomic(path)) for flag, path in paths.items()})
    say(f"wrote {paths.pop('out')}: obj_positions {list(shape)}")
    for path in paths.values():
        say(f"wrote {path}")


def _predict(args: argparse.Namespace, paths: Mapping[str, Path]) -> tuple[int, ...]:
    with collector_paused():
        import numpy as np

        from rigidformer_jax.api import load
        from rigidformer_jax.dynamics.rollout import rollout
        from rigidformer_jax.dynamics.trajectory import check_points_fit
        from rigidformer_jax.scene.batch import as_batch
        from rigidformer_jax.scene.checks import read_npz

    shown = args.viewer_scene or 0
    if args.still or args.video:
        from rigidformer_jax.viewing.pictures import check_still_frame, find_ffmpeg, write_pictures

        check_still_frame(args.still_frame, args.frames)
        if args.video:
            find_ffmpeg()
    fields = read_npz(args.scene)
    with naming(args.scene):
        batch = as_batch(fields)
        check_points_fit(batch, args.frames)
        if paths.keys() & _PICTURES:
            from rigidformer_jax.viewing.rollouts import check_scene_number, solid_clip, write_viewer

            check_scene_number(shown, len(batch.scenes))
    model = load(args.weights, precision=args.precision, network=args.network)
    if model.view not in ("full", args.view):
        raise InputError(
            f"the weights were trained on the {model.view} view. If the file has that, add --view {model.view}."
        )
    with naming(args.scene):
        trajectory = rollout(dataclasses.replace(model, view="full"), batch, args.frames, tune=False)
    rates = [scene.frame_rate for scene in batch.scenes]
    about = {
        "format_version": FORMAT_VERSION,
        "warmup_frames": trajectory.warmup_frames,
        "skip_step_size": [scene.stride for scene in batch.scenes],
        "frame_rate": rates if len(set(rates)) > 1 else rates[0],
    }
    with paths["out"].open("wb") as file:
        np.savez(file, allow_pickle=False, **trajectory, **about)  # type: ignore[arg-type]
    if args.viewer:
        write_viewer(paths["viewer"], trajectory, scene=shown, title=args.scene.name)
    if args.still or args.video:
        write_pictures(solid_clip(trajectory, shown), paths.get("still"), paths.get("video"), args.still_frame)
    return trajectory["obj_positions"].shape


def evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_weights(parser, names="name, such as small or free-flight")
    parser.add_argument("--data", type=Path, required=True, help="folder that `prepare` or `import` wrote")
    parser.add_argument("--dataset", help="which dataset, if the folder holds several")
    parser.add_argument("--split", choices=("validation", "test"), required=True)
    parser.add_argument("--out", type=Path, required=True, help="new folder for the report")
    described = "whole shapes, what one depth camera sees, or that completed (default: what the weights expect)"
    parser.add_argument("--view", choices=_VIEWS, help=described)
    parser.add_argument("--completion", metavar="W", help="completion weights, for that view (default: the bundled)")
    parser.add_argument("--label", metavar="NAME", help="the report's name in `compare`")
    described = "default: all that the weights were trained for, or 1 for hybrid on imported recordings"
    parser.add_argument("--strides", type=int, nargs="+", metavar="N", help=described)
    described = "do not score PyBullet beside the model on imported recordings"
    parser.add_argument("--no-pybullet", dest="pybullet", action="store_false", help=described)
    parser.add_argument("--viewer", action="store_true", help="add rollout.html, which plays one scene")
    parser.add_argument("--still", action="store_true", help="add frame.png, one frame of that scene")
    parser.add_argument("--video", action="store_true", help="add rollout.mp4 of that scene (needs the extra video)")
    viewer = parser.add_argument_group("with --viewer, --still or --video")
    viewer.add_argument("--viewer-scene", metavar="NAME", help="default: the split's first")
    viewer.add_argument("--viewer-stride", type=int, metavar="N", help="default: the smallest that is scored")
    viewer.add_argument("--viewer-layout", choices=("beside", "over"), help="of the page's truth (default: beside)")
    viewer.add_argument("--still-frame", type=int, metavar="N", help="as the report numbers it (default: the last)")


def run_evaluate(args: argparse.Namespace) -> None:
    from rich.console import Console

    from rigidformer_jax.api import load
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.evaluation.formats import check_label
    from rigidformer_jax.evaluation.report import evaluate
    from rigidformer_jax.evaluation.summary import FREE_FLIGHT
    from rigidformer_jax.evaluation.tables import report_tables

    _check_needs(args, _PICTURES, "viewer_scene", "viewer_stride")
    _check_needs(args, ["viewer"], "viewer_layout")
    _check_needs(args, ["still"], "still_frame")
    check_label(args.label)
    refuse_existing(args.out)
    # The data comes first, since the weights may be a long download.
    dataset = open_dataset(args.data, args.dataset, split=args.split)
    model = None if args.weights == FREE_FLIGHT else load(args.weights, precision=args.precision, network=args.network)
    show, options = None, {"view": args.view, "strides": args.strides, "pybullet": args.pybullet}
    if args.viewer or args.still or args.video:
        from rigidformer_jax.viewing.evaluations import scene_writer

        show = scene_writer(
            model,
            dataset,
            args.viewer_scene,
            args.viewer_stride,
            layout=(args.viewer_layout or "beside") if args.viewer else None,
            still=args.still,
            video=args.video,
            still_frame=args.still_frame,
            **options,
        )
    completion = None if args.completion is None else load(args.completion)
    summary = evaluate(model, dataset, args.out, completion=completion, label=args.label, on_rollout=show, **options)
    Console().print(report_tables(summary))
    _say_written(args.out)


def _say_written(folder: Path) -> None:
    say(f"wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")


def compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", type=Path, nargs="+", metavar="REPORT", help="folder that `evaluate` wrote")
    parser.add_argument("--out", type=Path, required=True, help="new folder for the table and the plot")
    parser.add_argument("--strides", type=int, nargs="+", metavar="N", help="keep only these (default: all)")
    described = "scored frames in the terminal and in LaTeX (default: 50, 100, 200 and the last, or recordings' scores)"
    parser.add_argument("--frames", type=int, nargs="+", metavar="N", help=described)


def run_compare(args: argparse.Namespace) -> None:
    from rich.console import Console

    from rigidformer_jax.evaluation.comparison import compare
    from rigidformer_jax.evaluation.tables import comparison_table

    blocks = compare(args.reports, args.out, strides=args.strides, frames=args.frames)
    Console().print(comparison_table(blocks))
    if len({block.title for block in blocks}) > 1:
        notify("The reports differ in their scenes or warm-ups, so they are set apart. Compare only within one part.")
    _say_written(args.out)


def demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=("newton", "pybullet"), help="default: Newton if installed, else PyBullet")
    _add_weights(parser)
    parser.add_argument("--out", type=Path, help="new folder (default: outputs/demo, then outputs/demo-2, and so on)")
    described = "frames shown, the given ones included (default: 51, or all of an imported recording)"
    parser.add_argument("--frames", type=int, help=described)
    described = "frames of physics between two shown (default: 5, or the smallest that `evaluate` scores if imported)"
    parser.add_argument("--stride", type=int, help=described)
    parser.add_argument("--device", help="cpu, cuda or cuda:N, for the model and Newton (default: a GPU, if any)")
    parser.add_argument("--headless", action="store_true", help="do not open the page in a browser")
    parser.add_argument("--seed", type=int, help="draws the throw (default: 0, or with --data the scene's own start)")
    parser.add_argument("--data", type=Path, help="start from a scene of the dataset in this folder instead")
    scene = parser.add_argument_group("with --data")
    scene.add_argument("--dataset", help="which dataset, if the folder holds several")
    scene.add_argument("--split", choices=SPLITS, help="default: test")
    scene.add_argument("--scene", help="the scene's name (default: the split's first)")
    scene.add_argument("--objects", type=int, nargs="+", metavar="N", help="keep only these bodies, counted from 0")


def run_demo(args: argparse.Namespace) -> None:
    from rigidformer_jax.api import load
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.demo.comparison import compare, engines_for, on_device, plan
    from rigidformer_jax.demo.outputs import print_results, write_outputs

    out = args.out or _unused(Path("outputs", "demo"))
    refuse_existing(out)
    _check_needs(args, ["data"], "dataset", "split", "scene", "objects")
    dataset = None if args.data is None else open_dataset(args.data, args.dataset, split=args.split or "test")
    engines = engines_for(args.engine, dataset)
    scene = _demo_scene(args, dataset, has_engine=bool(engines))
    with on_device(args.device, engines):
        model = load(args.weights, precision=args.precision, network=args.network)
        frames, stride = plan(model, scene, engines, frames=args.frames, stride=args.stride)
        with atomic(out) as folder:
            folder.mkdir()
            comparison = compare(model, scene, engines, frames=frames, stride=stride)
            write_outputs(folder, comparison, model)
    print_results(comparison)
    _say_written(out)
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


def _demo_scene(args: argparse.Namespace, dataset: "Dataset | None", *, has_engine: bool) -> "DemoScene":
    from rigidformer_jax.demo.scenes import dataset_scene, recorded_scene, thrown_anew, thrown_scene
    from rigidformer_jax.evaluation.protocol import is_imported

    install = f"To get one, run: {install_line('pybullet' if dataset and is_imported(dataset) else 'newton')}"
    if not has_engine:
        # The recording that ships is the scene of seed 0.
        throws = args.seed is not None if args.data else bool(args.seed)
        if throws or args.objects:
            raise InputError(f"{'--seed' if throws else '--objects'} needs a physics engine. {install}")
        notify(f"No physics engine is installed, so a recorded scene is shown. {install}")
    if dataset is not None:
        scene = dataset_scene(dataset, args.scene, args.objects)
        return scene if args.seed is None else thrown_anew(scene, args.seed)
    return thrown_scene(args.seed or 0) if has_engine else recorded_scene()
