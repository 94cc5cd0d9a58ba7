"""Converts the real cube tosses of ContactNets (Pfrommer, Halm and Posa, 2020) into recordings for `import`.

    git clone https://github.com/DAIRLab/dair_pll
    python -m experiments.convert_contactnets dair_pll/assets/contactnets_cube --out tosses [--train N]
    rigidformer-jax import tosses --out data

Tosses 350 to 449 are for testing. The last seventh of the first N are for validation, and the others for training.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rigidformer_jax.errors import InputError, naming, require
from rigidformer_jax.files import atomic
from rigidformer_jax.geometry.mesh import format_obj
from rigidformer_jax.geometry.primitives import Box
from rigidformer_jax.geometry.quaternions import rotate

TEST = range(350, 450)
SHAPE = "contactnets_cube"  # not `cube`, which is another mesh in a folder that holds the benchmark
WIDTH = 0.1048  # m
# Friction and restitution are those against the table, whose own coefficients multiply them. Gravity and the table's
# height are as the recordings show them.
CONSTANTS: dict[str, Any] = {
    "shape": [SHAPE],
    "size": [1.0],
    "mass": [0.37],
    "inertia": [8.1e-4 * np.eye(3)],
    "friction": [0.18],
    "restitution": [0.125],
    "floor_friction": 1.0,
    "floor_restitution": 1.0,
    "floor_height": -0.0012,
    "gravity": 9.61,
    "frame_rate": 148,
}


def read_toss(path: Path) -> dict[str, Any]:
    """A row of the file is a quaternion (wxyz), a position, an angular velocity in the cube's frame and a velocity."""
    torch = require("torch", extra="porting")
    with naming(path):
        if not path.is_file():
            raise InputError("no such file. Name the folder assets/contactnets_cube of DAIRLab/dair_pll.")
        try:
            states = torch.load(path, map_location="cpu", weights_only=True).detach().double().numpy()
        except Exception:  # A damaged file fails in whatever way its bytes lead to.
            raise InputError("not a complete torch file that holds one tensor and nothing else.") from None
        if states.ndim != 2 or states.shape[1] != 13 or not len(states):
            raise InputError(f"its tensor has shape {list(states.shape)}, but a toss of the cube has [frames, 13].")
        quaternions, positions, spins, velocities = np.split(states[:, None], [4, 7, 10], axis=-1)
        if not 0.4 * WIDTH < (lowest := positions[..., 2].min()) < WIDTH:
            raise InputError(
                f"its centre comes down to z = {lowest:.3g}, not to about {WIDTH / 2}. It must be in metres, "
                "with the quaternion before the position."
            )
    return {
        "positions": positions,
        "quaternions": quaternions,
        "velocities": velocities,
        "angular_velocities": rotate(spins, quaternions),
    }


def convert(source: Path, out: Path, train: int = TEST.start) -> dict[str, range]:
    """Writes the new folder `out`, and returns the tosses of each split."""
    if not 2 <= train <= TEST.start:
        raise InputError(f"--train is {train}, but it must be from 2 to {TEST.start}.")
    held = max(1, round(train / 7))
    splits = {"train": range(train - held), "validation": range(train - held, train), "test": TEST}
    with atomic(out) as scratch:
        for split, numbers in splits.items():
            (scratch / split).mkdir(parents=True)
            for number in numbers:
                np.savez(scratch / split / f"toss_{number}.npz", **CONSTANTS | read_toss(source / f"{number}.pt"))
        (scratch / f"{SHAPE}.obj").write_bytes(format_obj(Box((WIDTH, WIDTH, WIDTH)).mesh))
    return splits


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder that holds 0.pt, 1.pt, ...")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--train", type=int, default=TEST.start, metavar="N", help="tosses to learn from (default: 350)"
    )
    args = parser.parse_args(argv)
    try:
        splits = convert(args.source, args.out, args.train)
    except (InputError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{args.out} holds the tosses: {', '.join(f'{len(numbers)} {split}' for split, numbers in splits.items())}.")


if __name__ == "__main__":
    main()
