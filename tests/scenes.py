"""Small scenes for tests."""

import numpy as np
from scipy.spatial.transform import Rotation

MATERIAL = {"mass": 1.0, "friction": 0.5, "restitution": 0.4}


def tumbling(seed, counts, frames=4):
    """For each count, the path [frames, count, 3] of a cloud of points in flight."""
    random, time = np.random.default_rng(seed), np.arange(frames)[:, None] / 240
    paths = []
    for index, count in enumerate(counts):
        turns = Rotation.from_rotvec(time * random.normal(size=3)).as_matrix()
        centres = [1.2 * index, 0, 1] + time * random.normal(size=3) - 5 * time**2 * [0, 0, 1]
        paths.append(random.uniform(-0.4, 0.4, (count, 3)) @ turns.mT + centres[:, None])
    return paths
