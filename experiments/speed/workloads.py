"""The scenes and the weights that are timed."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from porting.synthetic import synthetic_checkpoint
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.networks.rigidformer.config import NetworkConfig
from rigidformer_jax.networks.weights import save
from rigidformer_jax.scene.batch import as_batch

WARMUP = 4


def write_weights(path: Path, config: NetworkConfig) -> None:
    """Synthetic weights. Speed does not depend on their values, and these make every tensor show in the output."""
    save(synthetic_checkpoint(config).model, path)


@dataclasses.dataclass(frozen=True)
class Movi:
    """One test scene of a dataset, or all."""

    dataset: str
    scene: str | None = None

    def __str__(self) -> str:
        return f"{self.dataset}, {self.scene or 'all test scenes'}"

    def scenes(self, data: Path) -> list[rf.Scene]:
        dataset = rf.open_dataset(data, self.dataset, split="test")
        names = [self.scene] if self.scene else [recording.name for recording in dataset.recordings]
        return [as_batch(dataset.window(name, start=0, frames=WARMUP, stride=1)).scenes[0] for name in names]


@dataclasses.dataclass(frozen=True)
class Grid:
    """Falling balls of 1 m on a grid of 2 m. Each is turned at random, so that no two distances tie."""

    bodies: int
    points: int

    def __str__(self) -> str:
        return f"{self.bodies:,} bodies of {self.points:,} points"

    def scenes(self, data: Path) -> list[rf.Scene]:
        random, side = np.random.default_rng(0), math.ceil(self.bodies ** (1 / 3) - 1e-9)
        directions = random.normal(size=(self.points, 3))
        ball = Mesh(0.5 * directions / np.linalg.norm(directions, axis=1, keepdims=True))
        start = 2.0 * np.stack(np.unravel_index(np.arange(self.bodies), (side,) * 3), axis=1) + [0, 0, 1]
        fall = 5 * (np.arange(WARMUP)[:, None, None] / 240) ** 2 * [0, 0, 1]
        turns = np.tile(Rotation.random(self.bodies, rng=random).as_quat(), (WARMUP, 1, 1))
        properties = {"mass": 0.6, "friction": 0.4, "restitution": 0.3}
        return [rf.Scene.from_meshes([ball] * self.bodies, positions=start - fall, quaternions=turns, **properties)]  # type: ignore[arg-type]


Workload = Movi | Grid

TABLE = (Movi("movi_a", "movi_72"), Movi("movi_b", "movi_40"), Movi("movi_a"), Movi("movi_b"), Grid(216, 64))
SCANS = (Grid(7, 64), Grid(216, 64))
GROWTH = (*(Grid(bodies, 64) for bodies in (10, 100, 1000, 2000)), Grid(10, 1000), Grid(10, 10000))
UPDATES = {"movi_a": 32, "movi_b": 21}
