import dataclasses
import itertools

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines import primitives
from rigidformer_jax.evaluation.penetration import ClosedSurface, CollisionShape, scene_penetration
from rigidformer_jax.evaluation.protocol import PoseSequence
from rigidformer_jax.geometry.mesh import Mesh, read_mesh
from tests.recordings import falling

SEEDS = st.integers(0, 10**6)
CUBE = primitives.cube()


def hull(points):
    return Mesh(np.array(points, float), ConvexHull(points).simplices)


def box(lower, upper):
    return hull(list(itertools.product(*zip(lower, upper, strict=True))))


def joined(*parts):
    offsets = np.cumsum([0, *(len(part.vertices) for part in parts)])
    faces = [part.faces + offset for part, offset in zip(parts, offsets, strict=False)]
    return Mesh(np.concatenate([part.vertices for part in parts]), np.concatenate(faces))


def ell():
    """The L of `PARTS`, as one closed surface."""
    outline = [(1, 1), (1, 3), (0, 3), (0, 0), (3, 0), (3, 1)]
    cap = [(0, i, i + 1) for i in range(1, 5)]
    sides = [face for i in range(6) for j in [(i + 1) % 6] for face in ((i, j, j + 6), (i, j + 6, i + 6))]
    vertices = [(x, y, z) for z in (0, 1) for x, y in outline]
    return Mesh(np.array(vertices, float), np.array([*cap, *np.add(cap, 6), *sides]))


PARTS = joined(box((0, 0, 0), (3, 1, 1)), box((0, 0, 0), (1, 3, 1)))


def depth(meshes, positions, degrees=None, size=None):
    count = len(meshes)
    recording = falling(0, shape=[str(index) for index in range(count)])
    recording = dataclasses.replace(recording, size=np.ones(count) if size is None else np.array(size, float))
    rotations = Rotation.from_rotvec(np.zeros((count, 3)) if degrees is None else degrees, degrees=True)
    poses = PoseSequence(np.array([positions], float), rotations.as_quat(scalar_first=True)[None])
    shapes = {str(index): CollisionShape(mesh) for index, mesh in enumerate(meshes) if len(mesh.faces)}
    return scene_penetration(recording, shapes, poses)[0]


def by_minkowski(first, second):
    """The depth of two convex sets is the origin's depth in the set of their differences."""
    return max(0, -ConvexHull((first[:, None] - second).reshape(-1, 3)).equations[:, 3].max())


@pytest.mark.parametrize(("x", "expected"), [(1.2, 0), (1, 0), (0.9, 0.1), (0.25, 0.75), (0, 1)])
def test_cubes_face_to_face(x, expected):
    assert depth([CUBE, CUBE], [(0, 0, 0), (x, 0, 0)]) == pytest.approx(expected, abs=1e-12)


def test_edges_that_cross_with_no_vertex_inside():
    along_x, along_y = box((-5, -0.5, -0.5), (5, 0.5, 0.5)), box((-0.5, -5, -0.5), (0.5, 5, 0.5))
    measured = depth([along_x, along_y], [(0, 0, 0), (0, 0, 2**0.5 - 0.05)], [(45, 0, 0), (0, 45, 0)])
    assert measured == pytest.approx(0.05)


@pytest.mark.parametrize("shape", [PARTS, ell()], ids=["overlapping parts", "one surface"])
@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ((1.3, 1.3, 0.5), 0),  # in the corner of the L: inside its hull, and touching nothing
        ((2, 1.15, 0.5), 0.05),
        ((1.1, 2, 0.5), 0.1),
    ],
)
def test_a_cube_and_a_concave_body(shape, position, expected):
    assert depth([shape, CUBE], [(0, 0, 0), position], size=[1, 0.4]) == pytest.approx(expected, abs=1e-12)


def test_a_cube_in_both_arms():
    positions, size = [(0, 0, 0), (1.1, 1.15, 0.5)], [1, 0.4]
    assert depth([PARTS, CUBE], positions, size=size) == pytest.approx(0.1)
    assert depth([ell(), CUBE], positions, size=size) == pytest.approx(np.hypot(0.1, 0.05))


def test_a_body_wholly_inside_another():
    assert depth([PARTS, CUBE], [(0, 0, 0), (0.5, 0.5, 0.5)], size=[1, 0.2]) == pytest.approx(0.6)
    # No triangle is touched, so this is the deepest vertex, which is at (4, 1.1, 0.9).
    assert depth([CUBE, ell()], [(4.1, 1.2, 0.8), (0, 0, 0)], size=[0.2, 2]) == pytest.approx(0.9)


def test_linked_rings_do_not_touch_until_they_are_pulled():
    torus = trimesh.creation.torus(1, 0.2, major_sections=32, minor_sections=8)
    rings, rotations = [Mesh(torus.vertices, torus.faces)] * 2, [(0, 0, 0), (90, 0, 0)]
    assert depth(rings, [(0, 0, 0), (1, 0, 0)], rotations) == 0
    # The tubes overlap by 0.1, and the nearest face of an octagonal tube is 22.5 degrees off that direction.
    assert depth(rings, [(0, 0, 0), (1.7, 0, 0)], rotations) == pytest.approx(0.1 * np.cos(np.pi / 8), rel=0.01)


def test_a_box_without_a_lid_is_hollow():
    cup = Mesh(CUBE.vertices, CUBE.faces[(CUBE.vertices[CUBE.faces, 2] < 0.5).any(axis=1)])
    assert CollisionShape(cup).is_open
    assert depth([cup, CUBE], [(0, 0, 0), (0, 0, 0)], size=[1, 0.5]) == 0
    assert depth([cup, CUBE], [(0, 0, 0), (0, 0, -0.3)], size=[1, 0.5]) == pytest.approx(0.05)


def test_loose_triangles_are_joined_into_a_solid():
    loose = Mesh(CUBE.vertices[CUBE.faces].reshape(-1, 3), np.arange(CUBE.faces.size).reshape(-1, 3))
    assert depth([loose, loose], [(0, 0, 0), (0.25, 0, 0)]) == pytest.approx(0.75)


@pytest.mark.parametrize("face", [(0, 0, 0), (0, 1, 2)])
def test_faces_without_area_touch_nothing(face):
    assert depth([Mesh(CUBE.vertices, np.array([face])), CUBE], [(0, 0, 0), (0, 0, 0)], size=[0.5, 1]) == 0


def test_bodies_without_faces_are_left_out():
    cloud = Mesh(CUBE.vertices, CUBE.faces[:0])
    assert depth([cloud, CUBE, CUBE], [(0, 0, 0), (0, 0, 0), (0.9, 0, 0)]) == pytest.approx(0.1)
    assert np.isnan(depth([cloud, CUBE], [(0, 0, 0), (0, 0, 0)]))
    assert depth([CUBE], [(0, 0, 0)]) == 0


@given(SEEDS)
def test_the_deepest_pair_of_parts_is_found(seed):
    random = np.random.default_rng(seed)
    bodies = [[hull(random.normal(random.normal(size=3), 0.4, (9, 3))) for _ in range(3)] for _ in range(3)]
    positions, degrees = random.normal(size=(3, 3)), random.normal(0, 90, (3, 3))
    size, rotations = random.uniform(0.5, 2, 3), Rotation.from_rotvec(degrees, degrees=True)
    posed = [[positions[i] + size[i] * rotations[i].apply(part.vertices) for part in bodies[i]] for i in range(3)]
    expected = max(by_minkowski(a, b) for pair in itertools.combinations(posed, 2) for a, b in itertools.product(*pair))
    assert depth([joined(*parts) for parts in bodies], positions, degrees, size) == pytest.approx(expected, abs=1e-9)


@given(SEEDS, st.sampled_from([(1, 1, 1), (2, 0.05, 0.01)]))
def test_convex_bodies_with_many_edges(seed, radii):
    random = np.random.default_rng(seed)
    first = Rotation.random(rng=seed).apply(radii * Rotation.random(200, rng=random).apply([1, 0, 0]))
    second, offset = random.normal(0, 0.4, (12, 3)), random.normal(0, 0.6, 3)
    measured = depth([hull(first), hull(second)], [(0, 0, 0), offset])
    assert measured == pytest.approx(by_minkowski(first, second + offset), abs=1e-7)


@given(SEEDS)
def test_depth_inside_a_concave_surface(seed):
    x, y, z = point = np.random.default_rng(seed).uniform((-0.1, -0.1, 0.3), (1.5, 1.5, 0.7))
    notch = np.hypot(max(1 - x, 0), max(1 - y, 0))
    measured = ClosedSurface(ell().vertices[ell().faces]).deepest(point[None])
    assert measured == pytest.approx(max(0, min(x, y, z, 1 - z, notch)), abs=1e-12)


@pytest.mark.parametrize(("shape", "parts"), [("cube", 1), ("torus", 12), ("sponge", 76), ("torus_knot", 31)])
def test_benchmark_meshes_fall_into_their_convex_parts(reference_data, shape, parts):
    mesh = CollisionShape(read_mesh(reference_data / "kubasic" / shape / "collision_geometry.obj"))
    assert (len(mesh.hulls), len(mesh.triangles)) == (parts, 0)
