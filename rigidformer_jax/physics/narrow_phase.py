"""Where two convex parts, or a part and the floor, touch or come nearest: a normal, and up to four points.

Lengths here are in units of the smaller body's size, so that every tolerance is a pure number.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import UP, dot, length, tangents, unit
from rigidformer_jax.physics.convex import Convex, Patch, Vector

POINTS = 4
_TOUCH = 1e-3  # within this, points coincide and faces are flush
_ROUNDING = 1e-4
_PROBE = 0.05  # how far outside a touching pair the search stands
_MOST_ITERATIONS = 48
_EDGES, _TRIANGLES = (np.array(list(itertools.combinations(range(4), count)), np.int32) for count in (2, 3))


class Manifold(NamedTuple):
    """The contact points of one pair of parts."""

    normal: Float[Array, "*pairs 3"]  # from the first part to the second
    points: Float[Array, "*pairs 4 3"]  # on the second part
    gaps: Float[Array, "*pairs 4"]  # along the normal, and negative in an overlap
    real: Bool[Array, "*pairs 4"]


class Nearest(NamedTuple):
    """How two parts lie to each other. It has no derivative."""

    normal: Vector
    distance: Float[Array, ""]  # along the normal, without the balls
    witnesses: Float[Array, "2 3"]  # the nearest point of each, likewise
    face: Int[Array, ""]  # whose normal it is, among both parts'; -1 for none
    is_passing: Bool[Array, ""]  # along two flush faces, which are then not the nearest features


def lowest(part: Convex) -> Vector:
    down = jnp.asarray(-UP)
    return part.support(part.corners, down) + part.ball * down


def on_floor(part: Convex) -> Manifold:
    """The floor is z = 0, and counts as the first part."""
    points = jnp.concatenate([part.patch(jnp.asarray(-UP)).points, lowest(part)[None]])
    return _widest(jnp.asarray(UP), points, points[:, 2], jnp.ones(len(points), bool))


def nearest(first: Convex, second: Convex, travel: Vector, vertical: Vector) -> Nearest:
    """Finds the direction along which the parts are farthest apart.

    Args:
        travel: how far the second part is about to move, relative to the first.
        vertical: the direction of gravity, or zero.
    """
    a, b, travel, vertical = jax.lax.stop_gradient((first, second, travel, vertical))
    # The separating-axis test over face normals (Ericson 2005, chapter 5.2.1).
    normals = a.normals, b.normals
    planes = [x.scale * x.hulls.offsets[x.hull] + dot(own, x.centre) for x, own in zip((a, b), normals, strict=True)]
    axes = jnp.concatenate([normals[0], -normals[1]])
    apart = -jnp.concatenate([planes[0] + b.heights(-normals[0]), planes[1] + a.heights(-normals[1])])
    best = jnp.argmax(apart)
    normal, distance, witnesses = _search(a, b, axes[best], apart[best])
    # On a rim, the search finds the normal only to the square root of float32's precision.
    own, other = a.on_rim(witnesses[0], normal), b.on_rim(witnesses[1], -normal)
    tilt = _tilt(a, b, normal, distance, other - own)
    normal = jnp.where((a.disc + b.disc > 0) & (length(tilt) < 5e-3), unit(normal + tilt), normal)

    # A body that slides from one support onto a level one must not stub against the seam between them.
    gaps = apart - a.ball - b.ball
    is_flush = (abs(gaps) < 2 * _TOUCH) & (gaps + dot(axes, travel) > -2 * _TOUCH) & (abs(dot(axes, vertical)) > 0.5)
    face = jnp.where(is_flush.any(), jnp.argmax(jnp.where(is_flush, gaps, -1)), best)
    is_nearest = apart[face] > distance - _ROUNDING
    on_face = is_nearest | is_flush.any()
    normal, distance = jnp.where(on_face, axes[face], normal), jnp.where(on_face, apart[face], distance)
    return Nearest(normal, distance, witnesses, jnp.where(on_face, face, -1), on_face & ~is_nearest)


def between(first: Convex, second: Convex, found: Nearest) -> Manifold:
    """The deepest point's gap is the signed distance, unless the parts are passing each other."""
    face = jnp.concatenate([first.normals, -second.normals])[found.face]
    normal = jnp.where(found.face >= 0, face, _turning(first, second, found.normal, found.distance))
    points, gaps, real = _overlap(first.patch(normal), second.patch(-normal), normal)
    own, other = (attached(part, point) for part, point in zip((first, second), found.witnesses, strict=True))
    gap = dot(other - own, normal) - first.ball - second.ball
    # Planes that lean far from the normal turn the patches' margins into gaps that are too small.
    least = found.distance - first.ball - second.ball - _ROUNDING
    points, gaps = jnp.vstack([points, other - second.ball * normal]), jnp.append(jnp.maximum(gaps, least), gap)
    is_missed = ~found.is_passing & ~(real & (gaps[:-1] < gap + _TOUCH)).any()
    return _widest(normal, points, gaps, jnp.append(real, is_missed))


@jax.custom_jvp
def attached(part: Convex, point: Vector) -> Vector:
    """The same point, with the derivative of one that moves with the part."""
    return point


@attached.defjvp
def _attached_jvp(primals: tuple[Convex, Vector], changes: tuple[Convex, Vector]) -> tuple[Vector, Vector]:
    (part, point), change = primals, changes[0]
    return attached(part, point), change.centre + dot(change.rotation, dot(part.rotation.T, point - part.centre))


class _Search(NamedTuple):
    simplex: Float[Array, "3 2 3"]  # pairs of support points
    weights: Float[Array, "3"]  # of the simplex's point that is nearest to the probe
    probe: Vector
    direction: Vector  # from that point to the probe
    reach: Float[Array, ""]  # and how far
    normal: Vector  # the best so far
    distance: Float[Array, ""]
    iterations: Int[Array, ""]


def _search(a: Convex, b: Convex, normal: Vector, distance: Array) -> tuple[Vector, Array, Float[Array, "2 3"]]:
    """Improves on a direction, until the parts are farthest apart along it. Gives the nearest points too.

    This is GJK (Gilbert, Johnson and Keerthi 1988) on the Minkowski difference a - b, without the balls. Where that
    holds or nearly holds the origin, it measures from a probe just outside, along the best direction so far. Each
    result moves the probe, as in the proximal point method, which ends at a locally shortest way out.
    """
    corners = a.corners, b.corners

    def supports(direction: Vector) -> Float[Array, "2 3"]:
        return jnp.stack([a.support(corners[0], direction), b.support(corners[1], -direction)])

    def probe_for(normal: Vector, distance: Array) -> Vector:
        return normal * jnp.maximum(_PROBE - distance, 0)

    def iterate(old: _Search) -> _Search:
        new = supports(old.direction)
        apart = dot(new[1] - new[0], old.direction)
        normal, distance = (
            jnp.where(apart > old.distance - 1e-6, old.direction, old.normal),
            jnp.maximum(apart, old.distance),
        )
        simplex = jnp.concatenate([new[None], old.simplex])
        chosen, weights, offset = _nearest_of_four(simplex[:, 0] - simplex[:, 1] - old.probe)
        reach = length(offset)
        has_arrived = (old.reach - (apart + dot(old.probe, old.direction)) < 1e-6) | (reach >= old.reach)
        probe = jnp.where(has_arrived, probe_for(normal, distance), old.probe)
        is_done = has_arrived & (length(probe - old.probe) < _ROUNDING)
        iterations = jnp.where(is_done, _MOST_ITERATIONS, old.iterations + 1)
        reach = jnp.where(has_arrived, jnp.inf, reach)
        return _Search(simplex[chosen], weights, probe, -unit(offset), reach, normal, distance, iterations)

    # Two edges that cross may overlap deeply along every face's normal, but part along the line of the centres.
    probe = jnp.where(distance > -_TOUCH, probe_for(normal, distance), _PROBE * unit(b.centre - a.centre))
    simplex = jnp.repeat(supports(normal)[None], 3, axis=0)
    start = _Search(
        simplex, jnp.eye(3)[0], probe, normal, jnp.full_like(distance, jnp.inf), normal, distance, jnp.array(0)
    )
    end = jax.lax.while_loop(lambda search: search.iterations < _MOST_ITERATIONS, iterate, start)
    return end.normal, end.distance, (end.weights[:, None, None] * end.simplex).sum(axis=0)


def _nearest_of_four(points: Float[Array, "4 3"]) -> tuple[Int[Array, "3"], Float[Array, "3"], Vector]:
    """The point of a tetrahedron's surface that is nearest to the origin, after the corners and weights that give it.

    Cross products keep it at right angles to its edge or face, even if that is a thousand times as long.
    """
    start, end = points[_EDGES.T]
    edge = end - start
    squared = dot(edge, edge) + 1e-20
    along = jnp.clip(-dot(start, edge) / squared, 0, 1)[:, None]
    across = jnp.cross(edge, jnp.cross(start, edge)) / squared[:, None]
    on_edges = jnp.where(along <= 0, start, jnp.where(along >= 1, end, across))

    corners = points[_TRIANGLES]
    sides = corners[:, [2, 0, 1]] - corners[:, [1, 2, 0]]
    normals = jnp.cross(sides[:, 0], sides[:, 1])
    squared = dot(normals, normals)[:, None] + 1e-30
    on_faces = normals * dot(corners[:, 0], normals)[:, None] / squared
    areas = dot(jnp.cross(corners[:, [1, 2, 0]] - on_faces[:, None], sides), normals[:, None]) / squared
    is_proper = squared[:, 0] > 1e-10 * dot(sides[:, 0], sides[:, 0]) * dot(sides[:, 1], sides[:, 1]) + 1e-24
    is_inside = (areas >= 0).all(axis=1) & is_proper

    nearest = jnp.concatenate([on_faces, on_edges])
    best = jnp.argmin(jnp.where(jnp.append(is_inside, np.ones(6, bool)), dot(nearest, nearest), jnp.inf))
    weights = jnp.concatenate([areas, jnp.concatenate([1 - along, along, 0 * along], axis=1)])[best]
    return jnp.asarray(np.concatenate([_TRIANGLES, _EDGES[:, [0, 1, 1]]]))[best], weights / weights.sum(), nearest[best]


@jax.custom_jvp
def _turning(first: Convex, second: Convex, normal: Vector, distance: Array) -> Vector:
    """The normal that the search found, with its derivative by the implicit function theorem.

    At the optimum, the two support points lie on one line along the normal. Smoothing their choice makes that an
    equation which can be differentiated (Montaut et al. 2023).
    """
    return normal


@_turning.defjvp
def _turning_jvp(primals: tuple, changes: tuple) -> tuple[Vector, Vector]:
    first, second, normal, distance = primals

    def mismatch(first: Convex, second: Convex) -> Vector:
        return second.smooth_support(-normal) - first.smooth_support(normal)

    return _turning(*primals), _tilt(
        first, second, normal, distance, jax.jvp(mismatch, (first, second), changes[:2])[1]
    )


def _tilt(first: Convex, second: Convex, normal: Vector, distance: Array, mismatch: Vector) -> Vector:
    """Newton's step for the normal, where the second part's support point lies `mismatch` from the first's."""
    plane = tangents(normal)
    radii = first.curvature_radii(normal, plane) + second.curvature_radii(-normal, plane)
    (a, b), (c, d) = radii + jnp.maximum(distance, _PROBE) * np.eye(2, dtype=np.float32)
    return dot(plane.T, dot(jnp.array([[d, -b], [-c, a]]) / (a * d - b * c), dot(plane, mismatch)))


def _overlap(first: Patch, second: Patch, normal: Vector) -> tuple[Float[Array, "n 3"], Array, Bool[Array, " n"]]:
    """The corners of the region in which two patches face each other, on the second, and their gaps."""
    # Each corner of the region begins an edge of one patch, if both are walked the same way round.
    (own, own_real), (other, other_real) = _entries(first.points, second), _entries(second.points[::-1], first)
    # The thinner patch knows best where it is.
    own_real &= first.dimension <= second.dimension
    other_real &= (second.dimension < first.dimension) | (first.dimension + second.dimension == 4)
    points = jnp.concatenate([own, other])
    near, far = (
        dot(patch.points[0] - points, patch.normal) / (sign * jnp.maximum(sign * dot(normal, patch.normal), 0.02))
        for patch, sign in ((first, 1), (second, -1))
    )
    return points + far[:, None] * normal, far - near, jnp.concatenate([own_real, other_real])


def _entries(polygon: Float[Array, "K 3"], other: Patch) -> tuple[Float[Array, "K 3"], Bool[Array, " K"]]:
    """Where each edge of a polygon enters a patch's prism, and if it does (Cyrus and Beck 1978)."""
    start = dot(polygon[:, None] - other.points, other.outward) - (_TOUCH + other.margin)
    end = jnp.roll(start, -1, axis=0)
    crossing = start / jnp.where(start * end < 0, start - end, 1)
    enter = jnp.take_along_axis(
        jnp.where(start > 0, crossing, 0), jnp.argmax(jnp.where(start > 0, crossing, 0), 1)[:, None], 1
    )
    real = (enter <= jnp.where(end > 0, crossing, 1)).all(axis=1) & ~((start > 0) & (end > 0)).any(axis=1)
    return polygon + jnp.minimum(enter, 1) * (jnp.roll(polygon, -1, axis=0) - polygon), real


def _widest(normal: Vector, points: Float[Array, "n 3"], gaps: Float[Array, " n"], real: Bool[Array, " n"]) -> Manifold:
    """Keeps the deepest point, the farthest from it, and the farthest on each side of their line (Gregorius 2015)."""

    def best(scores: Float[Array, "... n"]) -> Int[Array, "..."]:
        return jnp.argmax(jnp.where(real, scores, -jnp.inf), axis=-1)

    fixed = jax.lax.stop_gradient(points)
    # Of points that are level but for rounding, the first is taken.
    deepest = best(-gaps - 1e-6 * np.arange(len(gaps)))
    offsets = fixed - fixed[deepest]
    spans = dot(offsets, offsets)
    farthest = best(spans * (1 - 1e-4 * np.arange(len(gaps))))
    sides = dot(offsets, unit(jnp.cross(normal, offsets[farthest]))) * np.array([[1], [-1]], np.float32)
    chosen = jnp.concatenate([deepest[None], farthest[None], best(sides - 1e-5 * np.arange(len(gaps)))])
    extents = jnp.concatenate([jnp.ones(1), jnp.sqrt(spans[farthest])[None], sides[np.arange(2), chosen[2:]]])
    return Manifold(normal, points[chosen], gaps[chosen], real[chosen] & (extents > 5 * _TOUCH))
