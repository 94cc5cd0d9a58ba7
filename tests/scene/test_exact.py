"""What a scene holds for a solver: exact shapes, hollows, masses, and the file that keeps them."""

import dataclasses

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import ConvexHull

import rigidformer_jax as rf
from rigidformer_jax.geometry import decomposition
from rigidformer_jax.geometry.polytope import polytope_of
from rigidformer_jax.scene.batch import as_batch
from tests.scenes import MATERIAL

LENGTHS = st.floats(0.2, 2)
ANGLE = trimesh.creation.extrude_triangulation(
    np.array([[0, 0], [2, 0], [2, 0.5], [0.5, 0.5], [0.5, 2], [0, 2]]),
    np.array([[0, 1, 2], [0, 2, 3], [0, 3, 4], [0, 4, 5]]),
    1,
)


def scene_of(shapes, **given):
    return rf.Scene.from_meshes(
        shapes, **{"positions": np.outer(1 + np.arange(len(shapes)), [0, 0, 5])} | MATERIAL | given
    )


def assert_mass_of(solid, mesh, rtol):
    assert solid.volume == pytest.approx(mesh.volume, rel=rtol)
    np.testing.assert_allclose(solid.centre, mesh.center_mass, atol=1e-9)
    inertia = mesh.moment_inertia / mesh.volume
    np.testing.assert_allclose(np.trace(solid.spread) * np.eye(3) - solid.spread, inertia, rtol=rtol, atol=1e-9)


@settings(max_examples=5)
@given(radius=LENGTHS, height=LENGTHS)
def test_primitives_have_the_mass_of_fine_meshes(radius, height):
    for own, mesh in (
        (rf.Box((radius, height, 1)), trimesh.creation.box((radius, height, 1))),
        (rf.Sphere(radius), trimesh.creation.icosphere(4, radius)),
        (rf.Cylinder(radius, height), trimesh.creation.cylinder(radius, height, sections=128)),
        (rf.Capsule(radius, height), trimesh.creation.capsule(height, radius, count=(96, 96))),
    ):
        assert_mass_of(own.solid, mesh.apply_translation(-mesh.center_mass), 5e-3)
        np.testing.assert_allclose(own.scaled(3).bounds, 3 * mesh.extents, rtol=5e-3)


@given(seed=st.integers(0, 2**16), count=st.integers(4, 60))
def test_a_polytope_s_faces_wind_outwards_and_cover_its_hull(seed, count):
    points = np.random.default_rng(seed).integers(-3, 4, (count, 3)) / 3
    points = np.concatenate([points, np.eye(3), -np.ones((1, 3))])
    corners, normals, _, faces = polytope_of(points, 16)
    areas = np.cross(corners[faces], corners[np.roll(faces, -1, axis=1)]).sum(axis=1) / 2
    assert (areas * normals).sum() == pytest.approx(ConvexHull(points).area)
    assert len(np.unique(normals.round(6) + 0, axis=0)) == len(normals)


def holds(solid, point):
    return any((ConvexHull(part).equations @ [*point, 1] < 0).all() for part in solid.parts)


def test_a_concave_mesh_keeps_its_hollow_and_its_mass_and_is_split_once(monkeypatch):
    scene = scene_of([ANGLE])
    solid = scene.exact.bodies[0].solid
    assert holds(scene.bodies[0].solid, [1, 1, 0.5])
    assert [holds(solid, [*point, 0.5]) for point in ((0.7, 0.7), (1.8, 0.3), (0.3, 1.8))] == [False, True, True]
    assert_mass_of(solid, ANGLE, 1e-9)

    monkeypatch.setattr("coacd.run_coacd", None)
    np.testing.assert_allclose(
        scene_of([ANGLE.copy().apply_scale(0.01)]).exact.bodies[0].solid.parts, solid.parts / 100
    )


def test_only_a_hollow_or_open_mesh_counts_as_concave():
    box = trimesh.creation.box()
    for mesh, concave in ((box.subdivide(), False), (box.submesh([range(10)])[0], True), (ANGLE, True)):
        assert decomposition._is_concave(scene_of([mesh]).bodies[0].form.mesh) == concave


def test_up_stands_a_mesh_upright_and_leaves_a_primitive():
    spike = [[0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 3, 0]]
    first, second = scene_of([spike, rf.Cylinder(0.5, 2)], up="y").bodies
    np.testing.assert_allclose(first.shape, [[0, 0, 0], [1, 0, 0], [0, -1, 0], [0, 0, 3]], atol=1e-9)
    np.testing.assert_allclose(np.ptp(second.shape, axis=0), [1, 1, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.Sphere(-1), "Sphere's radius is -1"),
        (lambda: rf.Box((1, 2)), "three positive numbers"),
        (lambda: rf.Capsule(1, "tall"), "Capsule's height"),
        (lambda: scene_of([ANGLE], up="x"), "up is 'x'"),
        (lambda: scene_of([ANGLE], kinematic=[2]), "True or False"),
        (lambda: scene_of([ANGLE], centres_of_mass=[[0, 0, 5]]), "body 0: its centre of mass .* outside"),
        (lambda: scene_of([ANGLE], inertia=[np.diag([1, 1, 3])]), "body 0: no body has its inertia"),
        (lambda: scene_of([ANGLE], inertia=[[1, 1, 1]]), r"\[1, 3, 3\] is needed"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(rf.InputError, match=message):
        make()


def test_a_file_keeps_all_of_its_scenes(tmp_path):
    details = {
        "kinematic": [True, False, False],
        "inertia": [np.eye(3), np.full((3, 3), np.nan), np.eye(3)],
        "size": [1, 2, 0.5],
    }
    scenes = [
        scene_of(
            [ANGLE, rf.Capsule(0.2, 1), rf.Box((1, 2, 3))],
            velocities=np.eye(3),
            gravity=(1, 0, -2),
            floor=None,
            **details,
        ),
        scene_of([rf.Sphere(1)], floor=rf.Floor(1, 0.7, 0.1), frame_rate=50, stride=2, centres_of_mass=[[0.1, 0, 0]]),
    ]
    forces = np.random.default_rng(0).normal(size=(5, 4, 3))
    rf.save_scene(scenes, tmp_path / "scenes.npz", controls=rf.Control(forces))
    fields = dict(np.load(tmp_path / "scenes.npz"))
    batch = as_batch(fields)
    np.testing.assert_array_equal(batch.controls.forces, forces)
    for given_scene, read in zip(scenes, batch.scenes, strict=True):
        assert (
            dataclasses.astuple(dataclasses.replace(read, bodies=()))[1:]
            == dataclasses.astuple(dataclasses.replace(given_scene, bodies=()))[1:]
        )
        np.testing.assert_allclose(read.positions, given_scene.positions)
        np.testing.assert_allclose(read.exact.velocities, given_scene.exact.velocities)
        for ours, theirs in zip(read.exact.bodies, given_scene.exact.bodies, strict=True):
            assert (ours.kinematic, type(ours.form)) == (theirs.kinematic, type(theirs.form))
            for values in zip(ours.solid, theirs.solid, strict=True):
                np.testing.assert_allclose(*values, atol=1e-9)

    over_time = {key: np.repeat(fields[key], 2, axis=1) for key in ("obj_positions", "valid_vtx_mask", "velocities")}
    with pytest.raises(rf.InputError, match="both velocities and angular_velocities"):
        as_batch(over_time | {key: fields[key] for key in ("phys_params", "skip_step_size")})
    with pytest.raises(rf.InputError, match="never overwritten"):
        rf.save_scene(scenes, tmp_path / "scenes.npz")
    for change, message in (
        ({"primitive": np.char.upper(fields["primitive"])}, "body 1: its primitive is 'CAPSULE'"),
        ({"primitive_bounds": fields["primitive_bounds"] / 2}, "body 1: its points lie outside"),
        ({"mesh_faces": fields["mesh_faces"] + 99}, "body 0: a face uses a vertex"),
        ({"floor_friction": -1}, "the floor: its friction is -1"),
    ):
        with pytest.raises(rf.InputError, match=message):
            as_batch(fields | change)
