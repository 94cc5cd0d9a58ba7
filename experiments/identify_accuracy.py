"""How well `identify` recovers a box's friction and restitution from two slides and two bounces in PyBullet.

python -m experiments.identify_accuracy [--maximal-coordinates]
"""

import argparse
import itertools
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.engines import accurate_bullet
from rigidformer_jax.engines.recording import VELOCITIES, Recording
from rigidformer_jax.geometry.primitives import BOX_CORNERS, convex

_SIDES, _RATE, _FRAMES, _GRAVITY = (0.12, 0.08, 0.05), 200, 150, (0, 0, -9.81)
_STATED = {"size": np.ones(1), "mass": np.array([0.3]), "friction": np.array([0.5]), "restitution": np.array([0.5])}
_TRUTHS = (0.15, 0.3), (0.35, 0.6), (0.6, 0.85), (0.8, 0.2), (0.25, 0.9)


def recordings(friction: float, restitution: float, tilt: float, with_velocities: bool, multibody: bool) -> Dataset:
    """The drops are thrown sideways, and tilted by `tilt` degrees."""
    made, level, floor = [], _SIDES[2] / 2, rf.Floor(0, 1, 1)
    for index, (height, speed) in enumerate([(level, 0.8), (level, 1.4), (0.2, 0.3), (0.35, 0.5)]):
        turn = Rotation.from_euler("xy", [tilt / 2, tilt] if height > level else [0, 0], degrees=True)
        start: dict[str, Any] = {"positions": [[0, 0, height]], "quaternions": [turn.as_quat(scalar_first=True)]}
        material: dict[str, Any] = {
            "mass": 0.3,
            "friction": friction,
            "restitution": restitution,
            "velocities": [[speed, 0, 0]],
        }
        scene = rf.Scene.from_meshes(
            [rf.Box(_SIDES)], **start, **material, gravity=_GRAVITY, floor=floor, frame_rate=_RATE
        )
        tracks = accurate_bullet.simulate(scene.exact, _FRAMES - 1, multibody=multibody)._asdict()
        kept = {name: np.float32(x) for name, x in tracks.items() if with_velocities or name not in VELOCITIES}
        world = {"gravity": _GRAVITY, "frame_rate": _RATE, "floor_friction": 1, "floor_restitution": 1}
        made.append(Recording(name=str(index), shape=("box",), **kept, **_STATED, **world))  # type: ignore[arg-type]
    return Dataset("own", "train", tuple(made), {"box": convex(BOX_CORNERS * _SIDES)}, Origin("imported"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--maximal-coordinates", action="store_true", help="PyBullet's other solver, whose friction leaves the cone"
    )
    multibody = not parser.parse_args().maximal_coordinates
    for tilt, with_velocities, truth in itertools.product((0, 20), (True, False), _TRUTHS):
        estimates = rf.identify(recordings(*truth, tilt, with_velocities, multibody)).estimates
        cells = (
            f"{each.name} {each.value:.3f} for {true} ({each.value / true - 1:+.1%}; {each.low:.3f} to {each.high:.3f})"
            for each, true in zip(estimates, truth, strict=True)
        )
        print(f"tilt {tilt}, {'with' if with_velocities else 'no'} velocities: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
