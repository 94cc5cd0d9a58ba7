"""A library of our own shapes, from rods and plates to rings and tables, for the varied scenes."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.primitives import convex, sphere
from rigidformer_jax.geometry.mesh import Mesh, joined
from rigidformer_jax.geometry.solid import solid_of_mesh

Points = Float[np.ndarray, "n 3"]

STACKABLE = ("box", "drum")  # have a flat top and bottom
_EACH = 12


def _box(extents: Sequence[float] | np.ndarray, centre: Sequence[float] = (0, 0, 0)) -> Points:
    return np.array(list(itertools.product((-0.5, 0.5), repeat=3))) * extents + centre


def _ring(count: int, radius: float, z: float) -> Points:
    angles = np.arange(count) * (2 * np.pi / count)
    return np.stack([radius * np.cos(angles), radius * np.sin(angles), np.full(count, z)], axis=1)


def _one_of_each(random: np.random.RandomState) -> Iterator[tuple[str, list[Points]]]:
    """Each kind of shape as its convex parts, with drawn proportions."""

    def ratio(least: float, greatest: float, count: int | None = None) -> np.ndarray:
        return np.exp(random.uniform(np.log(least), np.log(greatest), count))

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
    for number in range(_EACH):
        for kind, parts in _one_of_each(random):
            solid = solid_of_mesh(joined([convex(part) for part in parts]))
            # Bullet takes a body's inertia from its bounding box, so the box is made to follow the principal axes.
            axes = np.linalg.eigh(solid.spread)[1] if kind in ("rock", "corner") else np.eye(3)
            parts = [(part - solid.centre) @ (axes * np.linalg.det(axes)) for part in parts]
            longest = np.ptp(np.concatenate(parts), axis=0).max()
            meshes[f"{kind}_{number}"] = joined([convex(part / longest) for part in parts])
    return meshes
