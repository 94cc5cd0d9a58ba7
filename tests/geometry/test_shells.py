"""One solid, and one set of points, however a mesh is stored."""

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.kubasic import read_kubasic
from rigidformer_jax.engines.varied import varied_meshes
from rigidformer_jax.geometry.mesh import Mesh, format_obj, joined, parse_obj, read_mesh, tidied
from rigidformer_jax.geometry.shells import pieces
from rigidformer_jax.geometry.solid import part_labels, solid_of_mesh

BOX = trimesh.creation.box()


def boxes(cells):
    return joined([Mesh(np.array(BOX.vertices) + cell, np.array(BOX.faces)) for cell in cells])


# Cubes that share whole faces, an edge and a corner.
TOUCHING = boxes([(0, 0, 0), (1, 0, 0), (1, 1, 0), (2, 2, 0), (3, 3, 1)])


def soup(mesh):
    return Mesh(mesh.vertices[mesh.faces].reshape(-1, 3), np.arange(mesh.faces.size).reshape(-1, 3))


def welded(mesh):
    vertices, copy_of = np.unique(mesh.vertices, axis=0, return_inverse=True)
    return Mesh(vertices, copy_of.ravel()[mesh.faces])


def with_stray(mesh):
    return Mesh(np.concatenate([[[0, 0, -9]], mesh.vertices]), mesh.faces + 1)


def with_sliver(mesh):
    return Mesh(mesh.vertices, np.concatenate([mesh.faces[:1, [0, 0, 1]], mesh.faces]))


def assert_same_body(mesh, expected):
    solid, wanted = solid_of_mesh(mesh), solid_of_mesh(expected)
    assert (len(mesh.vertices), len(solid.parts)) == (len(expected.vertices), len(wanted.parts))
    for name in ("volume", "centre", "spread"):
        np.testing.assert_allclose(getattr(solid, name), getattr(wanted, name), atol=1e-5)


@pytest.mark.parametrize("suffix", ["obj", "stl", "ply", "glb"])
@pytest.mark.parametrize("store", [soup, welded, with_stray, with_sliver])
def test_every_format_gives_the_same_body(tmp_path, suffix, store):
    stored, path = store(TOUCHING), tmp_path / f"a.{suffix}"
    if suffix == "obj":
        path.write_bytes(format_obj(stored))
    else:
        trimesh.Trimesh(stored.vertices, stored.faces, process=False).export(path)
    assert_same_body(read_mesh(path), TOUCHING)
    assert solid_of_mesh(read_mesh(path)).volume == pytest.approx(5)


@given(st.sets(st.tuples(*[st.integers(0, 2)] * 3), min_size=1), st.integers(0, 999), st.booleans(), st.booleans())
def test_touching_parts_are_found_in_any_order_and_inside_out(cells, seed, shuffle, flip):
    mesh, random = boxes(sorted(cells)), np.random.default_rng(seed)
    mesh = Mesh(Rotation.random(rng=random).apply(mesh.vertices).astype(np.float32).astype(float), mesh.faces)
    faces = random.permutation(mesh.faces) if shuffle else mesh.faces
    assert_same_body(tidied(soup(Mesh(mesh.vertices, faces[:, ::-1] if flip else faces))), mesh)


def test_faces_that_are_listed_from_both_sides_are_one_part():
    box = boxes([(0, 0, 0)])
    both = np.stack([box.faces, box.faces[:, ::-1]], axis=1).reshape(-1, 3)
    assert_same_body(tidied(soup(Mesh(box.vertices, both))), box)


def test_a_stored_mesh_keeps_its_vertices_but_its_stray_one_joins_no_part():
    box = with_stray(boxes([(0, 0, 0)]))
    assert part_labels(box).tolist() == [-1] + [0] * 8
    assert solid_of_mesh(box).volume == pytest.approx(1)
    assert not part_labels(varied_meshes()["rock_0"]).any()


def test_kubasic_keeps_its_vertices_and_parts_and_gives_them_as_loose_triangles_too(reference_data):
    for shape, obj in read_kubasic(reference_data / "kubasic").items():
        mesh = parse_obj(obj)
        assert tidied(mesh).digest == mesh.digest, shape
        for number, faces in enumerate(pieces(mesh.faces)):
            assert (part_labels(mesh)[faces] == number).all(), shape
        assert_same_body(tidied(soup(mesh)), mesh)
