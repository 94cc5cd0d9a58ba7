"""The MOVi scenes that HopNet (Wei and Fink, 2025) made with Kubric, each drawn from its seed alone.

Every draw, its order and each rounding to float32 is needed to get the published trajectories bit for bit.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from rigidformer_jax.engines.bullet import BulletWorld
from rigidformer_jax.engines.kubasic import ASSETS, FLOOR_SHAPE
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.scene.environment import FRAME_RATE

NUM_FRAMES = 480
MIN_BODIES, MAX_BODIES = 3, 10
_SMALL, _LARGE = 0.7, 1.4
_PLACEMENT_TRIALS = 100
_LIGHT_DRAWS = 12


@dataclasses.dataclass(frozen=True)
class Variant:
    objects_set: str  # Kubric's name for it
    shapes: tuple[str, ...]
    step_rate: int
    any_size: bool  # or else only small and large
    seeded_camera: bool  # or else Kubric drew it from a generator without a seed


VARIANTS = {
    "movi_sphere": Variant("spheres", ("sphere",), step_rate=1200, any_size=False, seeded_camera=True),
    "movi_a": Variant("clevr", ("cube", "cylinder", "sphere"), step_rate=2400, any_size=False, seeded_camera=True),
    "movi_b": Variant("kubasic", tuple(ASSETS), step_rate=2400, any_size=True, seeded_camera=False),
}


class Material(NamedTuple):
    name: str
    density: float
    friction: float
    restitution: float


MATERIALS = (Material("metal", 2.7, 0.4, 0.3), Material("rubber", 1.1, 0.8, 0.7))


class BodySpec(NamedTuple):
    shape: str
    size: float
    material: Material

    @property
    def mass(self) -> float:
        return ASSETS[self.shape].mass * (self.material.density * self.size**3)


def variant_named(name: str) -> Variant:
    if name not in VARIANTS:
        raise InputError(f"there is no benchmark dataset {name!r}. Choose one of {', '.join(VARIANTS)}.")
    return VARIANTS[name]


def simulate_scene(variant: Variant, objs: Mapping[str, bytes], seed: int) -> Recording:
    """Scene `movi_<seed>`, with its bodies in the order of their creation."""
    random = np.random.RandomState(seed)
    random.random_sample(_LIGHT_DRAWS + 3 * variant.seeded_camera)
    with BulletWorld(objs, floor=objs[FLOOR_SHAPE], step_rate=variant.step_rate) as world:
        bodies = [_add_body(world, random, variant, seed) for _ in range(random.randint(MIN_BODIES, MAX_BODIES + 1))]
        recording = world.record(f"movi_{seed}", frames=NUM_FRAMES, frame_rate=FRAME_RATE, seed=seed)
    return dataclasses.replace(
        recording,
        size=np.array([body.size for body in bodies]),  # Kubric simulates a float32 size, but records the drawn one.
        material=tuple(body.material.name for body in bodies),
        generator={"objects_set": variant.objects_set, "min_num_objects": MIN_BODIES, "max_num_objects": MAX_BODIES},
    )


def camera_position(variant: Variant, seed: int) -> Float[np.ndarray, " 3"]:
    """Where Kubric's camera stood in scene `movi_<seed>`, or if the seed did not decide that, a place drawn alike."""
    if variant.seeded_camera:
        jitter = np.random.RandomState(seed).random_sample(_LIGHT_DRAWS + 3)[_LIGHT_DRAWS:]
        return np.array([7.48113, -6.50764, 5.34367]) + jitter
    random = np.random.default_rng(seed)
    while (direction := random.standard_normal(3))[2] < 0.1:
        pass
    return direction / np.linalg.norm(direction) * np.cbrt(random.uniform(7**3, 9**3))


def _add_body(world: BulletWorld, random: np.random.RandomState, variant: Variant, seed: int) -> BodySpec:
    """Draws a body, and then poses until one overlaps nothing."""
    body = _draw_body(random, variant)
    size, material = float(np.float32(body.size)), body.material
    handle = world.add_body(body.shape, size, body.mass, material.friction, material.restitution)
    for _ in range(_PLACEMENT_TRIALS):
        position, wxyz = _draw_pose(random, body)
        world.set_pose(handle, position, wxyz)
        if not world.overlaps(handle):
            break
    else:
        raise InputError(f"scene {seed} has no room for a {body.shape}. Its meshes should be about 1 m across.")
    # Bodies are thrown towards the middle, so that they meet.
    velocity = random.uniform((-4, -4, 0), (4, 4, 0)) - np.array([position[0], position[1], 0], dtype=np.float64)
    world.set_velocity(handle, velocity.astype(np.float32), np.zeros(3))
    return body


def _draw_body(random: np.random.RandomState, variant: Variant) -> BodySpec:
    shape = variant.shapes[random.randint(len(variant.shapes))]  # With one shape this draws nothing.
    if variant.any_size:
        size, _colour = random.uniform(_SMALL, _LARGE), random.uniform()
    else:
        size, _colour = (_SMALL, _LARGE)[random.randint(2)], random.randint(8)
    return BodySpec(shape, size, MATERIALS[random.randint(2)])


def _draw_pose(
    random: np.random.RandomState, body: BodySpec
) -> tuple[Float32[np.ndarray, " 3"], Float32[np.ndarray, " 4"]]:
    """A uniform rotation, and a position that keeps the body's bounding box inside the spawn region."""
    fraction, *phases = random.random_sample(3)
    radii, angles = np.sqrt([1 - fraction, fraction]), 2 * np.pi * np.array(phases)
    wxyz = np.stack([radii * np.sin(angles), radii * np.cos(angles)], axis=1).ravel().astype(np.float32)

    asset = ASSETS[body.shape]
    bounds = np.array([asset.lower, asset.upper], dtype=np.float32) * np.float32(body.size)
    corners = np.array(list(itertools.product(*bounds.T))) @ rotation_matrix(wxyz).T
    position = random.uniform((-5, -5, 1) - corners.min(axis=0), (5, 5, 5) - corners.max(axis=0))
    return position.astype(np.float32), wxyz
