"""Scenes and recordings that every model takes, and that none was trained or tuned on: rocks thrown at each other."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.engines import accurate_bullet

DATASET = "throws"
_PROPERTIES = {"mass": 1.3, "friction": 0.55, "restitution": 0.45}
_RECORDED_BODIES, _FRAMES = 4, 300


def _rocks() -> dict[str, trimesh.Trimesh]:
    random, rocks = np.random.default_rng(0), {}
    for corners in (11, 23, 47):
        directions = random.normal(size=(corners, 3))
        points = directions / np.linalg.norm(directions, axis=1, keepdims=True) * [0.6, 0.5, 0.4]
        rocks[f"rock_{corners}"] = trimesh.convex.convex_hull(points)
    return rocks


_ROCKS = _rocks()


def _shapes(bodies: int) -> list[str]:
    return [list(_ROCKS)[index % len(_ROCKS)] for index in range(bodies)]


def scene(bodies: int, seed: int = 0, stride: int = 5, meshes: Path | None = None) -> rf.Scene:
    """Rocks on a grid, of which each four fly towards their middle. With `meshes`, they are read from files."""
    random, side = np.random.default_rng(seed), 2 * math.ceil(math.sqrt(bodies) / 2)
    cells = np.indices((side, side)).reshape(2, -1).T[:bodies]
    return rf.Scene.from_meshes(
        [meshes / f"{name}.obj" if meshes else _ROCKS[name] for name in _shapes(bodies)],
        positions=np.column_stack([1.8 * (cells - cells.mean(axis=0)), random.uniform(0.7, 1.2, bodies)]),
        quaternions=Rotation.random(bodies, random).as_quat(),
        velocities=np.pad(2 - 4 * (cells % 2), [(0, 0), (0, 1)]) + 0.5 * random.normal(size=(bodies, 3)),
        stride=stride,
        **_PROPERTIES,  # type: ignore[arg-type]
    )


def write_recordings(folder: Path, scenes: int) -> None:
    """As `import` takes them: `scenes` for training and for testing, and a quarter as many for validation."""
    splits = ["train"] * scenes + ["test"] * scenes + ["validation"] * math.ceil(scenes / 4)
    stated = {name: np.full(_RECORDED_BODIES, value) for name, value in (_PROPERTIES | {"size": 1.0}).items()}
    for seed, split in enumerate(splits):
        (folder / split).mkdir(parents=True, exist_ok=True)
        run = accurate_bullet.simulate(scene(_RECORDED_BODIES, seed, stride=1).exact, _FRAMES - 1)
        fields: dict[str, Any] = run._asdict() | stated | {"shape": _shapes(_RECORDED_BODIES), "frame_rate": 240}
        np.savez(folder / split / f"throw_{seed}.npz", **fields)
    for name, rock in _ROCKS.items():
        rock.export(folder / f"{name}.obj")
