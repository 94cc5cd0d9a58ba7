"""The scenes that the demo runs: one drawn from a seed, one of a dataset, or the recording that stands in for both."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.importing.readers import read_recording
from rigidformer_jax.data.scenes import cut
from rigidformer_jax.engines.movi import MATERIALS, BodySpec
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation.protocol import is_imported
from rigidformer_jax.geometry import primitives
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.viewing.clip import body_meshes

RECORDED = Path(__file__).with_name("recorded.npz")
_SHAPES = ("cube", "sphere", "cylinder") * 2
# Thrown bodies start on rings of 6, 12, 18 and so on, where neighbours are this far apart or further.
_SPACING = 2.8
# That suits bodies of up to this radius: none then touches another, or the floor.
_RADIUS = 1.2


class DemoScene(NamedTuple):
    recording: Recording
    meshes: Mapping[str, Mesh]
    about: str  # where it comes from, in words
    is_imported: bool = False
    is_truth: bool = False  # whether it is an imported recording as it is, which the model is then compared with


def thrown_scene(seed: int) -> DemoScene:
    """The first frame of six bodies, of the benchmark's kinds, that are thrown at each other. It needs no engine."""
    random = _rng(seed)
    bodies = [BodySpec(shape, random.uniform(0.7, 1.3), MATERIALS[random.integers(2)]) for shape in _SHAPES]
    recording = Recording(
        name=f"seed {seed}",
        **_throw(random, len(bodies), scale=1),
        shape=_SHAPES,
        size=np.array([body.size for body in bodies]),
        mass=np.array([body.mass for body in bodies]),
        friction=np.array([body.material.friction for body in bodies]),
        restitution=np.array([body.material.restitution for body in bodies]),
        frame_rate=FRAME_RATE,
    )
    return DemoScene(recording, _own_meshes(), f"six thrown bodies, seed {seed}")


def thrown_anew(scene: DemoScene, seed: int) -> DemoScene:
    """The first frame of the same bodies, thrown at each other on a scale that suits the largest."""
    radius = max(np.linalg.norm(shape.vertices, axis=-1).max() for shape in body_meshes(scene.recording, scene.meshes))
    recording = scene.recording
    if kinematic := ", ".join(map(str, np.flatnonzero(recording.is_kinematic))):
        raise InputError(f"{scene.about}: kinematic bodies cannot be thrown. Leave out {kinematic}, with --objects.")
    throw = _throw(_rng(seed), recording.num_bodies, scale=radius / _RADIUS)
    throw["positions"][..., 2] += recording.floor.height
    recording = dataclasses.replace(recording, **throw, forces=None, torques=None)
    return scene._replace(recording=recording, about=f"{scene.about}, thrown anew with seed {seed}", is_truth=False)


def _rng(seed: int) -> np.random.Generator:
    if seed < 0:
        raise InputError(f"the seed is {seed}, but it must be 0 or more.")
    return np.random.default_rng(seed)


def _throw(random: np.random.Generator, count: int, *, scale: float) -> dict[str, Any]:
    """A recording's poses and velocities, for one frame."""
    places: list[tuple[int, float]] = []
    ring = 0
    while len(places) < count:
        ring += 1
        members = min(6 * ring, count - len(places))
        places += [(ring, member / members) for member in range(members)]
    rings, fractions = np.transpose(places)
    angles = 2 * np.pi * (fractions + random.uniform())
    outward = np.stack([np.cos(angles), np.sin(angles), np.zeros(count)], axis=-1)
    positions = _SPACING * rings[:, None] * outward + random.uniform(_RADIUS, 2 * _RADIUS, (count, 1)) * [0, 0, 1]
    # Each aims a little past the middle, so that bodies glance off each other instead of ending in one heap.
    sideways = np.cross([0, 0, 1], outward)
    velocities = random.uniform(0, 2, (count, 1)) * sideways - random.uniform(2, 4.5, (count, 1)) * outward
    frame = {
        "positions": scale * positions,
        "quaternions": Rotation.from_quat(random.normal(size=(count, 4))).as_quat(scalar_first=True),
        "velocities": np.sqrt(scale) * velocities,  # so that paths keep their shape under the same gravity
        "angular_velocities": np.zeros((count, 3)),
    }
    return {name: values[None].astype(np.float32) for name, values in frame.items()}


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
        recording = cut(recording, chosen)
        about += f", objects {listed}"
    imported = is_imported(dataset)
    return DemoScene(recording, dataset.meshes, f"{about} ({dataset.scope})", imported, imported and objects is None)


def _own_meshes() -> dict[str, Mesh]:
    return {"cube": primitives.cube(), "cylinder": primitives.cylinder(), "sphere": primitives.sphere()}
