"""How far Newton and PyBullet part on the demo's scenes: python experiments/engine_gap.py"""

import dataclasses

import numpy as np

from rigidformer_jax.demo.scenes import thrown_scene
from rigidformer_jax.engines import bullet, newton
from rigidformer_jax.evaluation.scores import position_rmse

SEEDS, FRAMES = range(20), [50, 125, 250]


def main() -> None:
    errors: dict[str, list[np.ndarray]] = {"Newton": [], "PyBullet, started 1 mm higher": []}
    for seed in SEEDS:
        start, meshes = thrown_scene(seed)[:2]
        raised = dataclasses.replace(start, positions=start.positions + np.array([0, 0, 1e-3], np.float32))
        reference, *others = (
            engine.simulate(scene, meshes, FRAMES[-1] + 1).positions[FRAMES]
            for engine, scene in ((bullet, start), (newton, start), (bullet, raised))
        )
        for each, other in zip(errors.values(), others, strict=True):
            each.append(position_rmse(other, reference, np.array([start.num_bodies]))[:, 0])
    print(f"RMS distance from PyBullet's centres at frames {FRAMES}, in metres, mean of {len(SEEDS)} scenes")
    for name, each in errors.items():
        print(f"{name}: {np.mean(each, axis=0).round(3)}")


if __name__ == "__main__":
    main()
