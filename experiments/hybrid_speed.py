"""Times `rf.rollout` with `hybrid`, beside the accurate PyBullet or MJX in the same process.

python -m experiments.hybrid_speed [WORKLOAD ...] [--mjx]

By default it runs every workload but batch-4096, which is meant for a GPU.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from experiments.speed.turns import timed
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
    "batch-4096": (lambda: [tumbling(seed) for seed in range(4096)], 0.5),
    "scattered-100": (lambda: [scattered(100)], 1),
    "scattered-1000": (lambda: [scattered(1000)], 1),
    "pile": (lambda: [pile(50)], 2),
}
_BOXES = ("one", "batch", "batch-4096")
# In a frame: about MuJoCo's default step of 2 ms, and about the longest that its default contacts are meant for.
_MJX_SUBSTEPS = (10, 2)


def _in_turns(ours: Callable[[], Any], theirs: Callable[[], Any]) -> str:
    """They take turns, so that a machine whose speed drifts slows both alike."""
    times: list[tuple[float, float]] = []
    while len(times) < 3 or np.sum(times) < 10:
        times.append((timed(ours)[1], timed(theirs)[1]))
    (own, other), ratios = np.median(times, axis=0), np.divide(*np.transpose(times))
    return f"{own:.3f} s against {other:.3f} s; ratio {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def measure(name: str, beside_mjx: bool) -> Iterator[str]:
    make, seconds = WORKLOADS[name]
    model, scenes, steps = rf.load("hybrid"), make(), round(seconds * RATE)
    ours = functools.partial(rf.rollout, model, scenes, steps + 1)
    trajectory, first = timed(ours)
    yield f"{name}: first call {first:.0f} s"
    if not beside_mjx:
        yield f"  PyBullet: {_in_turns(ours, lambda: [accurate_bullet.simulate(scene, steps) for scene in scenes])}"
        return
    from experiments.speed import mjx

    for substeps in _MJX_SUBSTEPS:
        positions, first = timed(theirs := mjx.rollout(scenes, steps, substeps))
        apart = np.median(np.linalg.norm(positions[:, -1] - trajectory["positions"][:, -1], axis=-1))
        yield f"  MJX at {RATE * substeps} Hz: {_in_turns(ours, theirs)}"
        yield f"    Its first call takes {first:.0f} s, and the median body ends {apart:.2f} m from ours."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--mjx", action="store_true", help=f"compare with MJX, which runs {', '.join(_BOXES)}")
    args = parser.parse_args()
    known = _BOXES if args.mjx else WORKLOADS
    if unknown := set(args.workloads) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    for name in args.workloads or [name for name in known if name != "batch-4096"]:
        for line in measure(name, args.mjx):
            print(line, flush=True)


if __name__ == "__main__":
    main()
