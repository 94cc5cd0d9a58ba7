"""Pairs of convex parts at a known distance, which is measured in float64 on their Minkowski difference."""

import functools

import jax
import numpy as np
import trimesh
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.geometry.primitives import BOX_CORNERS, Swept
from rigidformer_jax.networks.hybrid.colliders import Part, tables
from rigidformer_jax.physics import narrow_phase
from rigidformer_jax.physics.convex import Convex

KINDS = ("sphere", "box", "cylinder", "capsule", "hull")
RIM = 96  # corners of a cylinder's rim, which is then out by 5e-4 of its radius


def shape(kind, random):
    sides = random.uniform(0.2, 1.5, 3)
    if kind == "hull":
        return Swept(random.normal(size=(random.integers(4, 40), 3)) * sides / 3)
    radius, height = sides[0] / 2, sides[1]
    made = {"sphere": rf.Sphere(radius), "box": rf.Box(sides), "cylinder": rf.Cylinder(radius, height)}
    return made.get(kind, rf.Capsule(radius, height)).swept


def core(swept):
    angles = np.arange(RIM) * 2 * np.pi / RIM
    rim = swept.disc * np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    return (swept.corners[:, None] + (rim if swept.disc else 1e-6 * BOX_CORNERS)).reshape(-1, 3)


def placed(shapes, rotations, direction, distance):
    """The second shape's offset at which the signed distance is `distance`, and the normal there."""
    first, second = (core(own) @ rotation.T for own, rotation in zip(shapes, rotations, strict=True))
    hull = ConvexHull((first[:, None] - second).reshape(-1, 3), qhull_options="QJ")
    far = direction * np.ptp(hull.points, axis=0).max()
    nearest = trimesh.triangles.closest_point(hull.points[hull.simplices], np.tile(far, (len(hull.simplices), 1)))
    point = nearest[np.linalg.norm(nearest - far, axis=1).argmin()]
    normal, apart = (far - point) / np.linalg.norm(far - point), distance + shapes[0].ball + shapes[1].ball
    offset = point + apart * normal
    # Inside, a shorter way out may lie elsewhere.
    return offset, distance if apart > 0 else distance - apart + (hull.equations @ [*offset, 1]).max()


def pair(kinds, seed, distance, aligned=False):
    random = np.random.default_rng(seed)
    shapes = [shape(kind, random) for kind in kinds]
    turns = Rotation.create_group("O")[random.integers(24, size=2)] if aligned else Rotation.random(2, random)
    direction = random.normal(size=3)
    offset, distance = placed(shapes, turns.as_matrix(), direction / np.linalg.norm(direction), distance)
    return shapes, turns.as_matrix(), offset, distance


@jax.jit
def _between(hulls, numbers, rotations, centres, scales):
    parts = [Convex(hulls, numbers[side], rotations[side], centres[side], scales[side]) for side in range(2)]
    return narrow_phase.between(*parts, narrow_phase.nearest(*parts, *np.zeros((2, 3), np.float32)))


@functools.cache
def _large():
    """A third shape, which gives every table the same size."""
    return Part.of(Swept(np.random.default_rng(0).normal(size=(99, 3))))


def manifold(shapes, rotations, offset):
    parts, hulls = tables([*map(Part.of, shapes), _large()], np.arange(3), np.zeros((3, 3)), 3)
    centres = (rotations @ parts.centre[:2, :, None])[..., 0] + np.outer([0, 1], offset)
    return jax.device_get(_between(hulls, parts.hull, rotations, centres, parts.scale))
