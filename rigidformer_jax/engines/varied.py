"""Scenes beyond the benchmark's: shapes from rods to tables, in many sizes and materials, thrown, piled or stacked."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.bullet import BulletWorld
from rigidformer_jax.engines.movi import NUM_FRAMES
from rigidformer_jax.engines.primitives import slab
from rigidformer_jax.engines.recording import STEP_RATE, Recording
from rigidformer_jax.geometry.mesh import Mesh, format_obj, joined
from rigidformer_jax.geometry.primitives import convex, sphere
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.scene.environment import FRAME_RATE

Points = Float[np.ndarray, "n 3"]

NAME = "varied"
SIZES, FRICTIONS, RESTITUTIONS = (0.1, 3.0), (0.1, 1.0), (0.0, 0.9)
_STACKABLE = ("box", "drum")  # have a flat top and bottom
_SHAPES_PER_KIND = 12
_SEED_OFFSET = 10_000  # keeps these scenes' seeds clear of the benchmark's
_FLOOR_SHAPE = "slab"  # not KuBasic's name, so that one folder can hold both
_GAP = 0.0021  # Bullet keeps a margin of 1 mm around each of two bodies in contact.


def _log_uniform(random: np.random.RandomState, low: float, high: float, count: int | None = None) -> np.ndarray:
    return np.exp(random.uniform(np.log(low), np.log(high), count))


def _box(extents: Sequence[float] | np.ndarray, centre: Sequence[float] = (0, 0, 0)) -> Points:
    return np.array(list(itertools.product((-0.5, 0.5), repeat=3))) * extents + centre


def _ring(count: int, radius: float, z: float) -> Points:
    angles = np.arange(count) * (2 * np.pi / count)
    return np.stack([radius * np.cos(angles), radius * np.sin(angles), np.full(count, z)], axis=1)


def _one_of_each(random: np.random.RandomState) -> Iterator[tuple[str, list[Points]]]:
    """Each kind of shape as its convex parts, with drawn proportions."""
    ratio = functools.partial(_log_uniform, random)
    ball, thick, sides = sphere().vertices, random.uniform(0.12, 0.3), random.randint(3, 9)
    yield "box", [_box([1, *np.sort(ratio(0.25, 1, 2))[::-1]])]
    yield "rod", [_box([1, *ratio(0.07, 0.25, 2)])]
    yield "plate", [_box([1, float(ratio(0.4, 1)), float(ratio(0.05, 0.15))])]
    height = float(ratio(0.1, 1.2))
    yield "drum", [np.concatenate([_ring(24, 0.5, 0), _ring(24, 0.5, height)])]
    yield "pole", [np.concatenate([_ring(16, 0.5, 0), _ring(16, 0.5, 1 / thick)])]
    yield "egg", [ball * ratio(0.35, 1, 3)]
    yield "pyramid", [np.concatenate([_ring(sides, 0.5, 0), _ring(sides, random.uniform(0.02, 0.3), height + 0.3)])]
    yield "rock", [random.normal(size=(random.randint(10, 40), 3)) * ratio(0.5, 1, 3)]

    width = random.uniform(0.5, 1)
    yield "corner", [_box([1, thick, thick]), _box([thick, width, thick], [(1 - thick) / 2, (width + thick) / 2, 0])]
    posts = [_box([thick, thick, width], [x * (1 - thick) / 2, 0, (width + thick) / 2]) for x in (-1, 1)]
    yield "arch", [_box([1, thick, thick]), *posts]
    legs = [_box([0.12, 0.12, 0.5], [0.44 * x, (width / 2 - 0.06) * y, -0.3]) for x in (-1, 1) for y in (-1, 1)]
    yield "table", [_box([1, width, 0.1]), *legs]
    yield "dumbbell", [_box([1, thick / 2, thick / 2]), *(ball * 2 * thick + [x, 0, 0] for x in (-0.6, 0.6))]
    section = _ring(6, thick / 2, 0)
    around = _ring(sides + 4, 1, 0)
    cuts = [(0.5 + section[:, :1]) * direction + section[:, 1:2] * [0, 0, 1] for direction in around]
    yield "ring", [np.concatenate(pair) for pair in itertools.pairwise([*cuts, cuts[0]])]


@functools.cache
def varied_meshes() -> dict[str, Mesh]:
    """Meshes named `kind_number`. Each has its centre of mass at the origin, and 1 as its longest side."""
    random, meshes = np.random.RandomState(0), {}
    for number in range(_SHAPES_PER_KIND):
        for kind, parts in _one_of_each(random):
            solid = solid_of_mesh(joined([convex(part) for part in parts]))
            # Bullet takes a body's inertia from its bounding box, so the box is made to follow the principal axes.
            axes = np.linalg.eigh(solid.spread)[1] if kind in ("rock", "corner") else np.eye(3)
            parts = [(part - solid.centre) @ (axes * np.linalg.det(axes)) for part in parts]
            longest = np.ptp(np.concatenate(parts), axis=0).max()
            meshes[f"{kind}_{number}"] = joined([convex(part / longest) for part in parts])
    return meshes


@functools.cache
def varied_objs() -> dict[str, bytes]:
    """OBJ files in which each convex part is a group."""
    objs = {name: format_obj(mesh, grouped=True) for name, mesh in varied_meshes().items()}
    return objs | {_FLOOR_SHAPE: format_obj(slab())}


class _Builder:
    def __init__(self, world: BulletWorld, seed: int) -> None:
        self.world, self.random = world, np.random.RandomState(seed)
        self.scale = self.log_uniform(0.15, 2.2)

    def log_uniform(self, low: float, high: float) -> float:
        return float(_log_uniform(self.random, low, high))

    def add(self, kinds: tuple[str, ...] = ("",), size: float | None = None) -> tuple[int, Points]:
        """A new body's handle and its vertices. Most bodies are about as large as the others of their scene."""
        random = self.random
        shape = str(random.choice([name for name in varied_meshes() if name.startswith(kinds)]))
        if size is None:
            size = self.log_uniform(*SIZES) if random.rand() < 0.1 else self.scale * self.log_uniform(0.65, 1.5)
        size, mesh = float(np.float32(np.clip(size, *SIZES))), varied_meshes()[shape]
        mass = self.log_uniform(0.7, 4) * solid_of_mesh(mesh).volume * size**3
        friction, restitution = random.uniform(*FRICTIONS), random.uniform(*RESTITUTIONS)
        return self.world.add_body(shape, size, mass, friction, restitution), size * mesh.vertices

    def put(self, *, reach: float, height: float, upright: bool = False) -> tuple[int, Float[np.ndarray, "3"]]:
        """Adds a body in a free place, up to `reach` from the z axis and up to `height` above the floor."""
        handle, vertices = self.add()
        while True:
            rotation = self.yaw() if upright else Rotation.from_quat(self.random.normal(size=4))
            lift = _GAP + self.random.uniform(0, height) - rotation.apply(vertices)[:, 2].min()
            position = np.array([*self.random.uniform(-reach, reach, 2), lift])
            self.world.set_pose(handle, position, rotation.as_quat(scalar_first=True))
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
            self.world.set_velocity(
                handle, inward + self.random.normal(size=3) * 0.6 * np.sqrt(self.scale), self.spin()
            )


def _toss(builder: _Builder) -> None:
    builder.throw(builder.random.randint(3, 11), height=1.5 * builder.scale + 0.5)


def _pile(builder: _Builder) -> None:
    for _ in range(builder.random.randint(4, 11)):
        handle, _ = builder.put(reach=0.4 * builder.scale, height=1.5 * builder.scale)
        builder.world.set_velocity(handle, np.zeros(3), builder.spin() / 3)


def _stack(builder: _Builder) -> None:
    random, top, centre, size = builder.random, 0.0, np.zeros(2), 1.3 * builder.scale
    drop = random.choice([0, 0.03 * builder.scale])
    for _ in range(random.randint(2, 7)):
        handle, vertices = builder.add(_STACKABLE, size)
        bottom = top + _GAP + random.uniform(0, drop)
        position = np.array([*centre, bottom - vertices[:, 2].min()])
        builder.world.set_pose(handle, position, builder.yaw().as_quat(scalar_first=True))
        top = bottom + np.ptp(vertices[:, 2])
        centre, size = centre + random.normal(size=2) * 0.04 * size, size * random.uniform(0.75, 1.05)
    builder.throw(random.choice([0, 1, 2], p=[0.5, 0.3, 0.2]), height=top)


def _rest(builder: _Builder) -> None:
    for _ in range(builder.random.randint(2, 8)):
        handle, _ = builder.put(reach=1.3 * builder.scale, height=0, upright=True)
        if builder.random.rand() < 0.3:
            builder.world.set_velocity(handle, builder.random.normal(size=3) * [1, 1, 0], builder.spin() * [0, 0, 1])
    builder.throw(builder.random.randint(4), height=builder.scale)


_KINDS = (_toss, _pile, _stack, _rest, _toss)


def simulate_varied(objs: Mapping[str, bytes], number: int) -> Recording:
    """Scene `<kind>_<seed>`, for the split lists' `number`."""
    seed = _SEED_OFFSET + number
    kind = _KINDS[seed % len(_KINDS)]
    with BulletWorld(objs, floor=objs[_FLOOR_SHAPE], step_rate=STEP_RATE) as world:
        kind(_Builder(world, seed))
        return world.record(f"{kind.__name__.strip('_')}_{seed}", frames=NUM_FRAMES, frame_rate=FRAME_RATE, seed=seed)
