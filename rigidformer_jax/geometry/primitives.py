"""Spheres, boxes, cylinders and capsules: their exact form, and the meshes that stand for them as points."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.solid import CORNERS, Solid

BOX_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


class Swept(NamedTuple):
    """The hull of some corners, swept by a disc about the z axis and by a ball."""

    corners: Float[np.ndarray, "corners 3"]
    disc: float = 0.0
    ball: float = 0.0


@dataclasses.dataclass(frozen=True)
class Primitive:
    """An exact shape, centred on its body's origin. Lengths are in m."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given, shape = getattr(self, field.name), () if field.type is float else (3,)
            try:
                value = np.asarray(given, float)
            except (TypeError, ValueError):
                value = np.array(np.nan)
            if value.shape != shape or not ((value > 0) & (value < np.inf)).all():
                needed = "three positive numbers" if shape else "a positive number"
                raise InputError(f"a {type(self).__name__}'s {field.name} is {given!r}, but it must be {needed}.")
            object.__setattr__(self, field.name, tuple(value.tolist()) if shape else value.item())

    @classmethod
    def within(cls, extents: Float[np.ndarray, "3"]) -> Self:
        """The one whose bounding box has these sides."""
        raise NotImplementedError

    def scaled(self, size: float) -> Self:
        return self if size == 1 else self.within(size * self.bounds)

    @property
    def bounds(self) -> Float[np.ndarray, "3"]:
        """The sides of its bounding box."""
        corners, disc, ball = self.swept
        return np.asarray(np.ptp(corners, axis=0) + 2 * ball + 2 * disc * np.array([1, 1, 0]))

    @property
    def swept(self) -> Swept:
        raise NotImplementedError

    @property
    def mesh(self) -> Mesh:
        raise NotImplementedError

    @property
    def solid(self) -> Solid:
        """Its volume and its spread are exact."""
        raise NotImplementedError

    def _solid(self, corners: Float[np.ndarray, "n 3"], volume: float, spread: Any) -> Solid:
        return Solid(np.resize(corners, (1, CORNERS, 3)), volume, np.zeros(3), np.diag(spread))


@dataclasses.dataclass(frozen=True)
class Box(Primitive):
    """A box whose sides along x, y and z are `extents`, in m."""

    extents: tuple[float, float, float]

    @classmethod
    def within(cls, extents: Float[np.ndarray, "3"]) -> Self:
        return cls(tuple(extents))

    @property
    def swept(self) -> Swept:
        return Swept(BOX_CORNERS * self.extents)

    @property
    def mesh(self) -> Mesh:
        return Mesh(cube().vertices * self.extents, cube().faces)

    @property
    def solid(self) -> Solid:
        return self._solid(self.swept.corners, math.prod(self.extents), np.square(self.extents) / 12)


@dataclasses.dataclass(frozen=True)
class Sphere(Primitive):
    """A sphere of this `radius`, in m."""

    radius: float

    @classmethod
    def within(cls, extents: Float[np.ndarray, "3"]) -> Self:
        return cls(extents[0] / 2)

    @property
    def swept(self) -> Swept:
        return Swept(np.zeros((1, 3)), ball=self.radius)

    @property
    def mesh(self) -> Mesh:
        return Mesh(sphere().vertices * 2 * self.radius, sphere().faces)

    @property
    def solid(self) -> Solid:
        return self._solid(self.mesh.vertices, 4 / 3 * np.pi * self.radius**3, [self.radius**2 / 5] * 3)


@dataclasses.dataclass(frozen=True)
class Cylinder(Primitive):
    """A cylinder along z, with its `radius` and its whole `height` in m."""

    radius: float
    height: float

    @classmethod
    def within(cls, extents: Float[np.ndarray, "3"]) -> Self:
        return cls(extents[0] / 2, extents[2])

    @property
    def swept(self) -> Swept:
        return Swept(np.outer((-0.5, 0.5), (0, 0, self.height)), disc=self.radius)

    @property
    def mesh(self) -> Mesh:
        return Mesh(cylinder().vertices * self.bounds, cylinder().faces)

    @property
    def solid(self) -> Solid:
        r, h = self.radius, self.height
        return self._solid(self.mesh.vertices, np.pi * r**2 * h, [r**2 / 4, r**2 / 4, h**2 / 12])


@dataclasses.dataclass(frozen=True)
class Capsule(Primitive):
    """A capsule along z, in m. `height` lies between the centres of its two caps, each of this `radius`."""

    radius: float
    height: float

    @classmethod
    def within(cls, extents: Float[np.ndarray, "3"]) -> Self:
        return cls(extents[0] / 2, extents[2] - extents[0])

    @property
    def swept(self) -> Swept:
        return Swept(np.outer((-0.5, 0.5), (0, 0, self.height)), ball=self.radius)

    @property
    def mesh(self) -> Mesh:
        ball = Sphere(self.radius).mesh
        return Mesh(ball.vertices + np.sign(ball.vertices) * (0, 0, self.height / 2), ball.faces)

    @property
    def solid(self) -> Solid:
        r, h, shaft, caps = (
            self.radius,
            self.height,
            Cylinder(self.radius, self.height).solid,
            Sphere(self.radius).solid,
        )
        # The middle of a half ball is 3 r / 8 from its flat side.
        spread = np.diag(caps.spread) + np.array([0, 0, h**2 / 4 + 3 * h * r / 8])
        volume = shaft.volume + caps.volume
        return self._solid(
            self.mesh.vertices, volume, (shaft.volume * np.diag(shaft.spread) + caps.volume * spread) / volume
        )


PRIMITIVES: dict[str, type[Primitive]] = {kind.__name__.lower(): kind for kind in (Box, Sphere, Cylinder, Capsule)}


@functools.cache
def cube() -> Mesh:
    """The 56 outer points of a 4 x 4 x 4 lattice."""
    lattice = np.array(list(itertools.product(np.linspace(-0.5, 0.5, 4), repeat=3)))
    points = lattice[np.abs(lattice).max(axis=1) == 0.5]
    # A hull skips points inside a flat side, so the triangles come from a slightly inflated copy.
    return convex(points, inflated=points * (1 - 0.01 * (points**2).sum(axis=1, keepdims=True)))


@functools.cache
def cylinder() -> Mesh:
    """Two rings of 32 points around the z axis."""
    angles = np.arange(32) * (2 * np.pi / 32)
    return convex(0.5 * np.array([(np.cos(angle), np.sin(angle), z) for z in (-1, 1) for angle in angles]))


@functools.cache
def sphere() -> Mesh:
    """64 points: a Fibonacci spiral over the upper half, and their opposites, which keep the centre of mass at 0."""
    z = (np.arange(32) + 0.5) / 32
    angles = np.arange(32) * np.pi * (3 - np.sqrt(5))
    upper = np.stack([np.sqrt(1 - z**2) * np.cos(angles), np.sqrt(1 - z**2) * np.sin(angles), z], axis=1)
    return convex(0.5 * np.concatenate([upper, -upper]))


def convex(points: Float[np.ndarray, "n 3"], *, inflated: Float[np.ndarray, "n 3"] | None = None) -> Mesh:
    # Rounding hides the last bits of sin and cos, which differ between machines.
    points = points.round(6) + 0.0
    hull = ConvexHull(points if inflated is None else inflated)
    a, b, c = points[hull.simplices].transpose(1, 0, 2)
    inward = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(axis=1) < 0
    return Mesh(points, np.where(inward[:, None], hull.simplices[:, ::-1], hull.simplices).astype(np.int32))
