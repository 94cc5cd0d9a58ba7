"""Times `rf.rollout` with `hybrid`, beside the accurate PyBullet in the same process.

python -m experiments.hybrid_speed [WORKLOAD ...]
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from experiments.speed.turns import median_seconds
from rigidformer_jax.engines import accurate_bullet

RATE = 48
_SHAPES = rf.Box((0.9, 0.6, 0.5)), rf.Sphere(0.35), rf.Cylinder(0.3, 0.7), rf.Capsule(0.2, 0.5)


def _scene(shapes: Sequence[Any], positions: np.ndarray, **given: Any) -> rf.Scene:
    return rf.Scene.from_meshes(
        shapes, positions=positions, mass=1, friction=0.6, restitution=0.4, frame_rate=RATE, **given
    )


def tumbling(seed: int) -> rf.Scene:
    random = np.random.default_rng(seed)
    positions = random.uniform(-0.1, 0.1, (3, 3)) + np.outer([0.8, 2.2, 3.6], [0, 0, 1])
    turns = {"quaternions": Rotation.random(3, random).as_quat(), "angular_velocities": 2 * random.normal(size=(3, 3))}
    return _scene([rf.Box((1, 0.6, 0.3))] * 3, positions, velocities=np.outer([0, -2, -4], [0, 0, 1]), **turns)


def scattered(count: int) -> rf.Scene:
    random, side = np.random.default_rng(0), math.isqrt(count - 1) + 1
    positions = np.column_stack(
        [3 * np.indices((side, side)).reshape(2, -1).T[:count], random.uniform(0.7, 1.5, count)]
    )
    start = {"quaternions": Rotation.random(count, random).as_quat(), "velocities": random.normal(size=(count, 3))}
    return _scene([_SHAPES[index % 4] for index in range(count)], positions, **start)


def pile(count: int) -> rf.Scene:
    """Boxes that fall into a bin of four fixed walls."""
    places = 1.25 * (np.indices((count // 9 + 1, 3, 3)).reshape(3, -1).T[:count, ::-1] - [1, 1, -0.5])
    walls = [rf.Box((0.2, 4.2, 4))] * 2 + [rf.Box((4.2, 0.2, 4))] * 2
    positions = np.concatenate([places, [[-2, 0, 2], [2, 0, 2], [0, -2, 2], [0, 2, 2]]])
    quaternions = np.concatenate([Rotation.random(count, np.random.default_rng(0)).as_quat(), np.eye(4)[[0] * 4]])
    return _scene(
        [_SHAPES[0]] * count + walls, positions, quaternions=quaternions, kinematic=np.arange(count + 4) >= count
    )


# The scenes, and the seconds that they run for.
WORKLOADS: dict[str, tuple[Callable[[], list[rf.Scene]], float]] = {
    "one": (lambda: [tumbling(0)], 2),
    "batch": (lambda: [tumbling(seed) for seed in range(64)], 0.5),
    "scattered-100": (lambda: [scattered(100)], 1),
    "scattered-1000": (lambda: [scattered(1000)], 1),
    "pile": (lambda: [pile(50)], 2),
}


def measure(name: str) -> str:
    make, seconds = WORKLOADS[name]
    model, scenes, steps, began = rf.load("hybrid"), make(), round(seconds * RATE), time.perf_counter()
    rf.rollout(model, scenes, steps + 1)
    first = time.perf_counter() - began
    ours = median_seconds(lambda: rf.rollout(model, scenes, steps + 1), 1)
    theirs = median_seconds(lambda: [accurate_bullet.simulate(scene, steps) for scene in scenes], 1)
    return f"{name}: first call {first:.0f} s, then {ours:.2f} s; PyBullet {theirs:.2f} s; ratio {ours / theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    for name in parser.parse_args().workloads or WORKLOADS:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
