"""Convex parts: their support functions, and the face, edge or point with which each touches a plane.

Every part is the hull of some corners, swept by a disc about its z axis and by a ball. So a sphere is one corner and a
ball, a capsule is two and a ball, and a cylinder is two and a disc (van den Bergen 2003, chapter 4.3).

Letters in shapes: H hulls, V corners, F faces, K corners of a face, P parts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.geometry.arrays import dot, length, rotated, unit

Vector = Float[Array, "3"]

_UPRIGHT = 0.5**0.5  # the cosine from which a cylinder shows a plane its cap, and not its side
# Both are fractions of a part's radius.
_ON_FACE = 2e-3
_SMOOTHING = 1e-3


class Hulls(NamedTuple):
    """The distinct shapes of a world, each within the unit ball. Spare entries repeat the last real one."""

    corners: Float[Array, "H V 3"]
    normals: Float[Array, "H F 3"]
    offsets: Float[Array, "H F"]  # of each face's plane along its normal
    faces: Int[Array, "H F K"]  # corners, anticlockwise from outside
    disc: Float[Array, " H"]  # radii
    ball: Float[Array, " H"]


class Parts(NamedTuple):
    """The convex parts of all bodies, in their bodies' frames and about their centres of mass."""

    body: Int[Array, " P"]  # -1 for a spare part
    hull: Int[Array, " P"]
    scale: Float[Array, " P"]
    centre: Float[Array, "P 3"]
    half_extents: Float[Array, "P 3"]  # of the box about `centre` that holds the part, less its ball


class Patch(NamedTuple):
    """The face, edge or point of a part that is turned towards a direction."""

    points: Float[Array, "K 3"]
    outward: Float[Array, "K 3"]  # of the edge that leaves each point, across the direction. Zero if there is none.
    normal: Vector
    dimension: Int[Array, ""]
    margin: Float[Array, ""]  # by which its place across the direction is uncertain


class Convex(NamedTuple):
    """One part, posed."""

    hulls: Hulls
    hull: Int[Array, ""]
    rotation: Float[Array, "3 3"]
    centre: Vector
    scale: Float[Array, ""]

    @property
    def corners(self) -> Float[Array, "V 3"]:
        return self.place(self.hulls.corners[self.hull])

    @property
    def normals(self) -> Float[Array, "F 3"]:
        return rotated(self.hulls.normals[self.hull], self.rotation)

    @property
    def axis(self) -> Vector:
        return self.rotation[:, 2]

    @property
    def disc(self) -> Float[Array, ""]:
        return self.scale * self.hulls.disc[self.hull]

    @property
    def ball(self) -> Float[Array, ""]:
        return self.scale * self.hulls.ball[self.hull]

    def place(self, points: Float[Array, "n 3"]) -> Float[Array, "n 3"]:
        return self.centre + self.scale * rotated(points, self.rotation)

    def radial(self, direction: Vector) -> Vector:
        """The unit vector in the disc's plane that is nearest to `direction`."""
        x, y = dot(self.rotation[:, 0], direction), dot(self.rotation[:, 1], direction)
        # Along the axis any will do, and its derivative has no bound.
        x, y = (jnp.where(x**2 + y**2 < 1e-4, jax.lax.stop_gradient(value), value) for value in (x, y))
        x = jnp.where(x**2 + y**2 < 1e-12, 1, x)
        return unit(x * self.rotation[:, 0] + y * self.rotation[:, 1])

    def support(self, corners: Float[Array, "V 3"], direction: Vector) -> Vector:
        """The farthest point along `direction`, without the ball. `corners` are the part's own."""
        return corners[jnp.argmax(dot(corners, direction))] + self.disc * self.radial(direction)

    def on_rim(self, point: Vector, direction: Vector) -> Vector:
        """For a cylinder, the point at the same height that lies farthest along `direction`."""
        level = self.centre + self.axis * dot(point - self.centre, self.axis)
        return jnp.where(self.disc > 0, level + self.disc * self.radial(direction), point)

    def _weights(self, direction: Vector) -> Float[Array, " V"]:
        return jax.nn.softmax(dot(self.corners - self.centre, direction) / (_SMOOTHING * self.scale))

    def smooth_support(self, direction: Vector) -> Vector:
        """Corners that are nearly as far share in it, so that it has a derivative."""
        return dot(self.corners.T, self._weights(direction)) + self.disc * self.radial(direction)

    def curvature_radii(self, direction: Vector, plane: Float[Array, "2 3"]) -> Float[Array, "2 2"]:
        """The derivative of `smooth_support` by the direction, within the plane across it."""
        weights, places = self._weights(direction), dot(plane[:, None], self.corners - self.centre)
        places -= dot(places, weights)[:, None]
        radial = self.radial(direction)
        along = dot(plane, jnp.cross(self.axis, radial))
        rim = self.disc / jnp.maximum(dot(radial, direction), 1e-3) * jnp.outer(along, along)
        return rim + dot((weights * places)[:, None], places) / (_SMOOTHING * self.scale)

    def heights(self, directions: Float[Array, "n 3"]) -> Float[Array, " n"]:
        """The support function: how far the part reaches along each direction, without the ball."""
        return dot(directions[:, None], self.corners).max(axis=1) + self.disc * length(jnp.cross(directions, self.axis))

    def patch(self, direction: Vector) -> Patch:
        flat, curved = self._face(direction), self._curved_patch(direction)
        return jax.tree.map(lambda a, b: jnp.where(self.disc + self.ball > 0, a, b), curved, flat)

    def _face(self, direction: Vector) -> Patch:
        """Of the faces at the farthest corner, the one that faces `direction` best."""
        own, corners, normals = rotated(direction, self.rotation.T), *(x[self.hull] for x in self.hulls[:2])
        below = self.hulls.offsets[self.hull] - dot(normals, corners[jnp.argmax(dot(corners, own))])
        face = jnp.argmax(dot(normals, own) - 2 * (below > _ON_FACE))
        points = self.place(corners[self.hulls.faces[self.hull, face]])
        return _polygon(points, rotated(normals[face], self.rotation), direction)

    def _curved_patch(self, direction: Vector) -> Patch:
        ends, radial, along = self.corners[:2], self.radial(direction), dot(self.axis, direction)
        (far, near), axis = jnp.where(along > 0, ends, ends[::-1]), jnp.where(along > 0, self.axis, -self.axis)
        count = self.hulls.faces.shape[-1]
        upright = (abs(along) > _UPRIGHT) | (self.hulls.corners[self.hull, 0, 2] == 0)

        # A cap is a polygon that has a corner at the farthest point of the rim.
        angles = np.arange(count, dtype=np.float32)[:, None] * np.float32(2 * np.pi / count)
        rim = near + self.disc * (np.cos(angles) * radial + np.sin(angles) * jnp.cross(axis, radial))

        # A line is a rectangle with no width, and a point one with no length either.
        line = jnp.where(np.isin(np.arange(count), (1, 2))[:, None] & ~upright, far, near)
        side = unit(jnp.cross(direction, jnp.where(upright, jnp.cross(axis, radial), axis)))
        ahead = jnp.cross(side, direction)
        outward = jnp.zeros((count, 3)).at[:4].set(jnp.stack([side, -ahead, -side, ahead]))
        points, normal = line + self.disc * radial + self.ball * direction, jnp.where(upright, direction, radial)
        thin = Patch(points, outward, normal, jnp.where(upright, 0, 1), 0.01 * self.disc)
        cap = _polygon(rim, axis, direction)
        return jax.tree.map(lambda a, b: jnp.where(upright & (self.disc > 0), a, b), cap, thin)


def _polygon(points: Float[Array, "K 3"], normal: Vector, direction: Vector) -> Patch:
    outward = jnp.cross(jnp.roll(points, -1, axis=0) - points, direction)
    # A repeated corner leaves an edge of no length, and rounding must not give that a direction.
    outward = jnp.where(dot(outward, outward)[:, None] > 1e-7, unit(outward), 0)
    return Patch(points, outward, normal, jnp.array(2), jnp.zeros(()))
