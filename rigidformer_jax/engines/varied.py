"""Scenes beyond the benchmark's: many shapes, sizes and materials, thrown, piled, stacked and at rest."""

import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.bullet import BulletWorld
from rigidformer_jax.engines.movi import NUM_FRAMES
from rigidformer_jax.engines.primitives import slab
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.engines.shapes import STACKABLE, varied_meshes
from rigidformer_jax.engines.start import STEP_RATE
from rigidformer_jax.geometry.mesh import format_obj
from rigidformer_jax.geometry.shells import pieces
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.scene.environment import FLOOR, FRAME_RATE

NAME = "varied"
SIZES, FRICTIONS, RESTITUTIONS = (0.1, 3.0), (0.1, 1.0), (0.0, 0.9)
_SEED_OFFSET = 10_000  # keeps these scenes' seeds clear of the benchmark's
_FLOOR = "slab"  # not KuBasic's name, so that one folder can hold both
_GAP = 0.0021  # Bullet keeps a margin of 1 mm around each of two bodies in contact.


@functools.cache
def varied_objs() -> dict[str, bytes]:
    """OBJ files in which each convex part is a group."""
    objs = {name: format_obj(mesh, groups=pieces(mesh.faces)) for name, mesh in varied_meshes().items()}
    return objs | {_FLOOR: format_obj(slab())}


class _Builder:
    def __init__(self, world: BulletWorld, objs: Mapping[str, bytes], seed: int) -> None:
        self.world, self.objs, self.random = world, objs, np.random.RandomState(seed)
        self.scale = self.log_uniform(0.15, 2.2)
        self.bodies: list[dict] = []

    def log_uniform(self, least: float, greatest: float) -> float:
        return float(np.exp(self.random.uniform(np.log(least), np.log(greatest))))

    def add(self, kinds: tuple[str, ...] = ("",), size: float | None = None) -> tuple[int, Float[np.ndarray, "n 3"]]:
        """A new body's handle and its vertices. Most bodies are about as large as the others of their scene."""
        random = self.random
        shape = str(random.choice([name for name in varied_meshes() if name.startswith(kinds)]))
        if size is None:
            size = self.log_uniform(*SIZES) if random.rand() < 0.1 else self.scale * self.log_uniform(0.65, 1.5)
        size, mesh = float(np.float32(np.clip(size, *SIZES))), varied_meshes()[shape]
        body = {
            "size": size,
            "mass": self.log_uniform(0.7, 4) * solid_of_mesh(mesh).volume * size**3,
            "friction": random.uniform(*FRICTIONS),
            "restitution": random.uniform(*RESTITUTIONS),
        }
        self.bodies.append(body | {"shape": shape})
        return self.world.add_body(self.objs[shape], **body), size * mesh.vertices

    def put(self, *, reach: float, height: float, upright: bool = False) -> tuple[int, Float[np.ndarray, "3"]]:
        """Adds a body in a free place, up to `reach` from the z axis and up to `height` above the floor."""
        handle, vertices = self.add()
        while True:
            turn = self.yaw() if upright else Rotation.from_quat(self.random.normal(size=4))
            lift = _GAP + self.random.uniform(0, height) - turn.apply(vertices)[:, 2].min()
            position = np.array([*self.random.uniform(-reach, reach, 2), lift])
            self.world.place(handle, position, turn.as_quat(scalar_first=True))
            if not self.world.overlaps(handle):
                return handle, position
            reach, height = 1.03 * reach, 1.1 * height

    def yaw(self) -> Rotation:
        return Rotation.from_rotvec([0, 0, self.random.uniform(0, 2 * np.pi)])

    def spin(self) -> Float[np.ndarray, "3"]:
        return self.random.normal(size=3) * self.random.uniform(0, 3) / np.sqrt(self.scale)

    def throw(self, count: int, *, height: float) -> None:
        """Adds bodies that fly towards the middle."""
        for _ in range(count):
            handle, position = self.put(reach=2.5 * self.scale, height=height)
            inward = -position * [1, 1, 0] * self.random.uniform(0.7, 2.0) / np.sqrt(self.scale)
            self.world.throw(handle, inward + self.random.normal(size=3) * 0.6 * np.sqrt(self.scale), self.spin())


def _toss(builder: _Builder) -> None:
    builder.throw(builder.random.randint(3, 11), height=1.5 * builder.scale + 0.5)


def _pile(builder: _Builder) -> None:
    for _ in range(builder.random.randint(4, 11)):
        handle, _ = builder.put(reach=0.4 * builder.scale, height=1.5 * builder.scale)
        builder.world.throw(handle, np.zeros(3), builder.spin() / 3)


def _stack(builder: _Builder) -> None:
    random, top, centre, size = builder.random, 0.0, np.zeros(2), 1.3 * builder.scale
    drop = random.choice([0, 0.03 * builder.scale])
    for _ in range(random.randint(2, 7)):
        handle, vertices = builder.add(STACKABLE, size)
        bottom = top + _GAP + random.uniform(0, drop)
        position = np.array([*centre, bottom - vertices[:, 2].min()])
        builder.world.place(handle, position, builder.yaw().as_quat(scalar_first=True))
        top = bottom + np.ptp(vertices[:, 2])
        centre, size = centre + random.normal(size=2) * 0.04 * size, size * random.uniform(0.75, 1.05)
    builder.throw(random.choice([0, 1, 2], p=[0.5, 0.3, 0.2]), height=top)


def _rest(builder: _Builder) -> None:
    for _ in range(builder.random.randint(2, 8)):
        handle, _ = builder.put(reach=1.3 * builder.scale, height=0, upright=True)
        if builder.random.rand() < 0.3:
            builder.world.throw(handle, builder.random.normal(size=3) * [1, 1, 0], builder.spin() * [0, 0, 1])
    builder.throw(builder.random.randint(4), height=builder.scale)


_KINDS = (_toss, _pile, _stack, _rest, _toss)


def simulate_varied(objs: Mapping[str, bytes], number: int) -> Recording:
    """Scene `<kind>_<seed>`, for the split lists' `number`."""
    seed = _SEED_OFFSET + number
    kind = _KINDS[seed % len(_KINDS)]
    with BulletWorld(step_rate=STEP_RATE) as world:
        world.add_floor(objs[_FLOOR])
        builder = _Builder(world, objs, seed)
        kind(builder)
        motion = world.record(frames=NUM_FRAMES, frame_rate=FRAME_RATE)
    columns = {key: np.array([body[key] for body in builder.bodies]) for key in builder.bodies[0] if key != "shape"}
    return Recording(
        name=f"{kind.__name__.strip('_')}_{seed}",
        shape=tuple(body["shape"] for body in builder.bodies),
        frame_rate=FRAME_RATE,
        seed=seed,
        step_rate=STEP_RATE,
        floor_friction=FLOOR.friction,
        floor_restitution=FLOOR.restitution,
        **columns,  # type: ignore[arg-type]
        **motion._asdict(),
    )
