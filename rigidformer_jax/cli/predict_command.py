"""`predict`: a free rollout from the end of a scene file."""

import argparse
from pathlib import Path

from rigidformer_jax.errors import naming
from rigidformer_jax.files import atomic, refuse_existing

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scene", type=Path, help=".npz file with obj_positions, phys_params and skip_step_size")
    parser.add_argument("--weights", required=True, help=".safetensors or .pth file, run folder, or name")
    parser.add_argument("--frames", type=int, required=True, help="frames in the result, the file's own included")
    parser.add_argument("--out", type=Path, required=True, help=".npz file to write")
    parser.add_argument("--precision", choices=("highest", "high", "bfloat16"), default="high")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from rigidformer_jax.api import load
    from rigidformer_jax.dynamics.rollout import rollout
    from rigidformer_jax.dynamics.trajectory import check_points_fit
    from rigidformer_jax.scene.archive import read_npz
    from rigidformer_jax.scene.batch import as_batch

    refuse_existing(args.out)
    fields = read_npz(args.scene)
    with naming(args.scene):
        batch = as_batch(fields)
        check_points_fit(batch, args.frames)
    model = load(args.weights, precision=args.precision)
    with naming(args.scene):
        trajectory = rollout(model, batch, args.frames)
    about = {
        "format_version": FORMAT_VERSION,
        "warmup_frames": trajectory.warmup_frames,
        "skip_step_size": [scene.stride for scene in batch.scenes],
        "frame_rate": model.frame_rate,
    }
    with atomic(args.out) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **trajectory, **about)  # type: ignore[arg-type]
    print(f"wrote {args.out}: obj_positions {list(trajectory['obj_positions'].shape)}")
