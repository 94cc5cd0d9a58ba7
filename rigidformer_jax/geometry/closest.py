"""The closest points of two convex hulls, from their corners alone, by a fixed number of smooth steps.

The distance between two hulls is the largest gap between them along any direction, and is negative where they overlap.
Smoothing each side's extreme corner by log-sum-exp lets Newton's method find that direction. Pairs lie along the last
axis of every array here, where they vectorise best.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import amax, matmul_f32

# Lengths in this module are in units of the pair's size.
_TEMPERATURES = np.concatenate([np.geomspace(0.1, 3e-4, 9), [3e-4]]).astype(np.float32)
_PATCH_TEMPERATURE = 4e-3
_STEP_FRACTIONS = np.array([1.0, 0.3, 0.06], np.float32)

Vector = Float[Array, "3 pairs"]
Sides = Float[Array, "3 2 corners pairs"]  # the first hull mirrored through the origin, and the second


class Closest(NamedTuple):
    normal: Float[Array, "pairs 3"]  # from the second hull towards the first
    distance: Float[Array, " pairs"]
    point: Float[Array, "pairs 3"]  # on the first hull
    # Where the hulls nearly touch: a point for a corner, a line for an edge and an area for a face.
    patch_offset: Float[Array, "pairs 3"]  # of its middle from `point`
    patch_spread: Float[Array, "pairs 3 3"]


class _Moments(NamedTuple):
    """Of each side's corners in the tangent plane, weighted by how near each is to the other side."""

    mean: Float[Array, "2 side pairs"]
    covariance: Float[Array, "3 side pairs"]  # uu, uv, vv


def _along(direction: Vector, sides: Sides) -> Float[Array, "2 corners pairs"]:
    return direction[0] * sides[0] + direction[1] * sides[1] + direction[2] * sides[2]


def _unit(vector: Array) -> Array:
    return vector * jax.lax.rsqrt(jnp.sum(vector**2, axis=0) + 1e-30)


def _tangents(normal: Vector) -> tuple[Vector, Vector]:
    x, y, z = normal
    first = _unit(jnp.where(jnp.abs(z) < 0.9, jnp.stack([-y, x, 0 * z]), jnp.stack([0 * x, -z, y])))
    return first, jnp.cross(normal, first, axis=0)


def _moments(height: Array, u: Array, v: Array, temperature: Array | float) -> _Moments:
    weights = jax.nn.softmax(height / temperature, axis=1)
    mean_u, mean_v = (jnp.sum(weights * x, axis=1, keepdims=True) for x in (u, v))
    u, v = u - mean_u, v - mean_v
    products = [jnp.sum(weights * x, axis=1) for x in (u * u, u * v, v * v)]
    return _Moments(jnp.stack([mean_u[:, 0], mean_v[:, 0]]), jnp.stack(products))


def _product(matrix: Float[Array, "3 pairs"], vector: Float[Array, "2 pairs"]) -> Float[Array, "2 pairs"]:
    uu, uv, vv = matrix
    return jnp.stack([uu * vector[0] + uv * vector[1], uv * vector[0] + vv * vector[1]])


def _solve(matrix: Float[Array, "3 pairs"], ridge: Array | float, vector: Float[Array, "2 pairs"]) -> Array:
    uu, uv, vv = matrix
    determinant = jnp.maximum(uu * vv - uv**2, 0) + ridge * (uu + vv + ridge)
    return _product(jnp.stack([vv + ridge, -uv, uu + ridge]), vector) / determinant


def _newton_step(sides: Sides, normal: Vector, temperature: Array) -> Vector:
    first, second = _tangents(normal)
    height, u, v = (_along(direction, sides) for direction in (normal, first, second))
    mean, covariance = _moments(height, u, v, temperature)
    gap = -amax(height, 1).sum(axis=0)
    step = _solve(covariance.sum(axis=1) / temperature, jnp.maximum(gap, 0) + 0.05, -mean.sum(axis=1))
    length = jnp.sqrt(jnp.sum(step**2, axis=0) + 1e-30)
    step = step * jnp.minimum(1, jnp.minimum(0.7, 40 * temperature) / length)
    move = step[0] * first + step[1] * second

    candidates = jax.lax.stop_gradient(_unit(normal[:, None] + _STEP_FRACTIONS[:, None] * move[:, None]))
    heights = jax.vmap(_along, (1, None))(candidates / temperature, jax.lax.stop_gradient(sides))
    best = jnp.argmin(jax.nn.logsumexp(heights, axis=2).sum(axis=1), axis=0)
    return _unit(normal + jnp.asarray(_STEP_FRACTIONS)[best] * move)


def _meeting(moments: _Moments) -> tuple[Float[Array, "2 pairs"], list[Float[Array, "2 pairs"]]]:
    """The mean and the covariance's columns of the product of both sides' spreads: the narrower side decides."""
    own, other = moments.covariance[:, 0], moments.covariance[:, 1]

    def pulled(vector: Array) -> Array:
        return _product(own, _solve(own + other, 1e-6, vector))

    return pulled(moments.mean.sum(axis=1)) - moments.mean[:, 0], [pulled(other[:2]), pulled(other[1:])]


def closest_points(first: Float[Array, "pairs corners 3"], second: Float[Array, "pairs corners 3"]) -> Closest:
    """The error of the distance is usually under a thousandth of the hulls' size."""
    centres = first.mean(axis=1), second.mean(axis=1)
    radii = (
        jnp.sum((x - c[:, None]) ** 2, axis=-1).mean(axis=1) for x, c in zip((first, second), centres, strict=True)
    )
    size = jnp.sqrt(jnp.stack(list(radii)) + 1e-12).sum(axis=0) / 1.4
    sides = jnp.stack([centres[0][:, None] - first, second - centres[0][:, None]]) / size[:, None, None]
    sides = jax.lax.optimization_barrier(sides.transpose(3, 0, 2, 1))
    start = _unit((centres[0] - centres[1]).T + jnp.array([0, 0, 1e-9])[:, None])
    normal, _ = jax.lax.scan(
        lambda normal, temperature: (_newton_step(sides, normal, temperature), None), start, jnp.asarray(_TEMPERATURES)
    )

    tangents = _tangents(normal)
    height, u, v = (_along(direction, sides) for direction in (normal, *tangents))
    extreme = amax(height, 1)
    point, _ = _meeting(_moments(height, u, v, _TEMPERATURES[-1]))
    middle, columns = _meeting(_moments(height, u, v, _PATCH_TEMPERATURE))

    def in_world(vector: Float[Array, "2 pairs"]) -> Float[Array, "pairs 3"]:
        return (size * (vector[0] * tangents[0] + vector[1] * tangents[1])).T

    spread = matmul_f32(
        jnp.stack([in_world(column) for column in columns], axis=-1), (size * jnp.stack(tangents)).transpose(2, 0, 1)
    )
    on_first = centres[0] + in_world(point) - (size * extreme[0] * normal).T
    return Closest(normal.T, -size * extreme.sum(axis=0), on_first, in_world(middle - point), spread)
