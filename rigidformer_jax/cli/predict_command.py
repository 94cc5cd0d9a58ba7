"""`predict`: a free rollout from the end of a scene file."""

import argparse
import contextlib
from pathlib import Path

from rigidformer_jax.cli.options import add_weights
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import atomic, check_new_file
from rigidformer_jax.terminal import say

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scene", type=Path, help=".npz file with obj_positions, phys_params and skip_step_size")
    add_weights(parser)
    parser.add_argument("--frames", type=int, required=True, help="frames in the result, the file's own included")
    parser.add_argument("--out", type=Path, required=True, help=".npz file to write")
    parser.add_argument("--viewer", type=Path, metavar="PAGE", help=".html file to write too, which plays the rollout")
    parser.add_argument("--viewer-scene", type=int, metavar="N", help="which of the file's scenes (default: 0)")


def run(args: argparse.Namespace) -> None:
    _check_outputs(args)
    # Entered before the work, so that a place which cannot be written costs no time.
    with atomic(args.out) as out, atomic(args.viewer) if args.viewer else contextlib.nullcontext() as viewer:
        shape = _predict(args, out, viewer)
    say(f"wrote {args.out}: obj_positions {list(shape)}")
    if args.viewer:
        say(f"wrote {args.viewer}")


def _predict(args: argparse.Namespace, out: Path, viewer: Path | None) -> tuple[int, ...]:
    import numpy as np

    from rigidformer_jax.api import load
    from rigidformer_jax.dynamics.rollout import rollout
    from rigidformer_jax.dynamics.trajectory import check_points_fit
    from rigidformer_jax.scene.batch import as_batch
    from rigidformer_jax.scene.checks import read_npz

    fields = read_npz(args.scene)
    with naming(args.scene):
        batch = as_batch(fields)
        check_points_fit(batch, args.frames)
        if viewer:
            from rigidformer_jax.viewing.rollouts import check_scene_number, write_viewer

            check_scene_number(args.viewer_scene or 0, len(batch.scenes))
    model = load(args.weights, precision=args.precision)
    with naming(args.scene):
        trajectory = rollout(model, batch, args.frames)
    about = {
        "format_version": FORMAT_VERSION,
        "warmup_frames": trajectory.warmup_frames,
        "skip_step_size": [scene.stride for scene in batch.scenes],
        "frame_rate": model.frame_rate,
    }
    with out.open("wb") as file:
        np.savez(file, allow_pickle=False, **trajectory, **about)  # type: ignore[arg-type]
    if viewer:
        write_viewer(viewer, trajectory, scene=args.viewer_scene or 0, title=args.scene.name)
    return trajectory["obj_positions"].shape


def _check_outputs(args: argparse.Namespace) -> None:
    for path in filter(None, (args.out, args.viewer)):
        check_new_file(path)
    if args.viewer:
        out, viewer = args.out.resolve(), args.viewer.resolve()
        if viewer.is_relative_to(out) or out.is_relative_to(viewer):
            raise InputError("--out and --viewer must name two separate files.")
    elif args.viewer_scene is not None:
        raise InputError("--viewer-scene needs --viewer.")
