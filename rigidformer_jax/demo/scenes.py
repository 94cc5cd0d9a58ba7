"""The scenes that the demo runs: one drawn from a seed, one of a dataset, or the recording that stands in for both."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.recording_files import read_recording
from rigidformer_jax.data.tables import PROPERTIES
from rigidformer_jax.engines import primitives
from rigidformer_jax.engines.movi import MATERIALS, Body
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.engines.start import with_poses
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.scene.units import FRAME_RATE

RECORDED = Path(__file__).with_name("recorded.npz")
_SHAPES = ("cube", "sphere", "cylinder") * 2
# Neighbours on this ring start further apart than the largest bodies' diagonals, so nothing overlaps.
_RING = 2.8


class DemoScene(NamedTuple):
    recording: Recording
    meshes: Mapping[str, Mesh]
    about: str  # where it comes from, in words


def thrown_scene(seed: int) -> DemoScene:
    """The first frame of six bodies, of the benchmark's kinds, that are thrown at each other. It needs no engine."""
    if seed < 0:
        raise InputError(f"the seed is {seed}, but it must be 0 or more.")
    random, count = np.random.default_rng(seed), len(_SHAPES)
    bodies = [Body(shape, random.uniform(0.7, 1.3), MATERIALS[random.integers(2)]) for shape in _SHAPES]
    angles = 2 * np.pi * (np.arange(count) / count + random.uniform())
    outward = np.stack([np.cos(angles), np.sin(angles), np.zeros(count)], axis=-1)
    positions = _RING * outward + random.uniform(1.2, 2.4, (count, 1)) * [0, 0, 1]
    # Each aims a little past the middle, so that bodies glance off each other instead of ending in one heap.
    sideways = np.cross([0, 0, 1], outward)
    velocities = random.uniform(0, 2, (count, 1)) * sideways - random.uniform(2, 4.5, (count, 1)) * outward
    turns = Rotation.from_quat(random.normal(size=(count, 4)))
    recording = Recording(
        name=f"seed {seed}",
        positions=positions[None].astype(np.float32),
        quaternions=turns.as_quat(scalar_first=True)[None].astype(np.float32),
        velocities=velocities[None].astype(np.float32),
        angular_velocities=np.zeros((1, count, 3), np.float32),
        shape=_SHAPES,
        size=np.array([body.size for body in bodies]),
        mass=np.array([body.mass for body in bodies]),
        friction=np.array([body.material.friction for body in bodies]),
        restitution=np.array([body.material.restitution for body in bodies]),
        frame_rate=FRAME_RATE,
    )
    return DemoScene(recording, _own_meshes(), f"six thrown bodies, seed {seed}")


def recorded_scene() -> DemoScene:
    """`thrown_scene(0)`, as PyBullet ran it. `experiments/record_demo_scene.py` writes the file."""
    return DemoScene(read_recording(RECORDED), _own_meshes(), thrown_scene(0).about)


def dataset_scene(dataset: Dataset, name: str | None, objects: Sequence[int] | None) -> DemoScene:
    """The scene `name`, or else the split's first, with all its bodies or only those numbered in `objects`."""
    recording = dataset.recordings[0] if name is None else dataset.recording(name)
    about = f"{recording.name} of {dataset.name}"
    if objects is not None:
        chosen, listed = list(objects), ", ".join(map(str, objects))
        if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(range(recording.num_bodies)):
            raise InputError(f"{about} has objects 0 to {recording.num_bodies - 1}. Name each at most once: {listed}.")
        recording = dataclasses.replace(
            with_poses(recording, recording.positions[:, chosen], recording.quaternions[:, chosen]),
            shape=tuple(recording.shape[index] for index in chosen),
            **{key: getattr(recording, key)[chosen] for key in PROPERTIES},
        )
        about += f", objects {listed}"
    return DemoScene(recording, dataset.meshes, f"{about} ({dataset.scope})")


def _own_meshes() -> dict[str, Mesh]:
    return {"cube": primitives.cube(), "cylinder": primitives.cylinder(), "sphere": primitives.sphere()}
