import numpy as np
import pytest
import trimesh

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import MAX_MESH_BYTES, format_obj, parse_obj, read_mesh
from tests.recordings import MESHES

OBJ = """v 0 0 0
mtllib absent.mtl
o first
v 1 0 0 0.5 0.5 0.5
v\t1  1 0  # a comment
v 0 1 0
v 9 9 9
vt 0 0
vn 0 0 1
vn 0 1 0
usemtl red
f 1/1/1 2/1/1 3/1/2 4/1/2
o second
v 0 0 0
v 0 0 \\
  1e0
usemtl blue
f -1//1 -2//2 2//1
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_an_obj_keeps_its_vertex_lines_in_order(tmp_path, encoding, newline):
    (tmp_path / "a.OBJ").write_text(OBJ, encoding=encoding, newline=newline)
    mesh = parse_obj((tmp_path / "a.OBJ").read_bytes())
    assert mesh.vertices.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [9, 9, 9], [0, 0, 0], [0, 0, 1]]
    assert mesh.faces.tolist() == [[0, 1, 2], [0, 2, 3], [6, 5, 1]]
    assert (mesh.vertices.dtype, mesh.faces.dtype) == (np.float64, np.int32)
    assert read_mesh(tmp_path / "a.OBJ").vertices.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1]]


def test_an_obj_round_trip_is_exact():
    assert parse_obj(format_obj(MESHES["sphere"])).digest == MESHES["sphere"].digest != MESHES["cube"].digest


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.stl", {}),
        ("a.STL", {"file_type": "stl_ascii"}),
        ("a.ply", {}),
        ("a.ply", {"encoding": "ascii"}),
        ("a.glb", {}),
    ],
)
def test_other_formats_give_each_corner_once(tmp_path, name, options):
    box = trimesh.creation.box([1, 2, 4])
    box.export(tmp_path / name, **options)
    mesh = read_mesh(tmp_path / name)
    assert len(mesh.vertices) == 8
    np.testing.assert_array_equal(mesh.vertices[mesh.faces], box.triangles)


@pytest.mark.parametrize("options", [{"file_type": "stl_ascii"}, {"file_type": "ply", "encoding": "ascii"}])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\r"), ("utf-8", "\n\n")]
)
def test_text_is_read_however_it_was_saved(tmp_path, options, encoding, newline):
    path = tmp_path / f"a.{options['file_type'][:3]}"
    trimesh.creation.box([1, 2, 4]).export(path, **options)
    expected = read_mesh(path).digest
    text = path.read_text().replace("comment", "comment Würfel").replace("solid", "solid Würfel", 1)
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_mesh(path).digest == expected


@pytest.mark.parametrize(
    ("name", "change"),
    [("a.stl", lambda data: data + b"\0\0"), ("a.ply", lambda data: data.replace(b"comment", b"comment W\xfcrfel"))],
)
def test_padding_and_comments_do_not_change_a_binary_file(tmp_path, name, change):
    trimesh.creation.box([1, 2, 4]).export(tmp_path / name)
    expected = read_mesh(tmp_path / name).digest
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    assert read_mesh(tmp_path / name).digest == expected


def test_a_text_stl_that_is_cut_in_its_second_solid_is_refused(tmp_path):
    text = trimesh.creation.box().export(file_type="stl_ascii")
    (tmp_path / "a.stl").write_text(text + text[:600])
    with pytest.raises(InputError, match="endsolid"):
        read_mesh(tmp_path / "a.stl")


def test_a_glb_has_its_node_transforms_applied(tmp_path):
    scene = trimesh.Scene()
    for shift in (0, 10):
        scene.add_geometry(trimesh.creation.box(), transform=trimesh.transformations.translation_matrix([shift, 0, 0]))
    scene.export(tmp_path / "two.glb")
    mesh = read_mesh(tmp_path / "two.glb")
    assert sorted(set(mesh.vertices[mesh.faces][..., 0].ravel())) == [-0.5, 0.5, 9.5, 10.5]


def test_a_point_cloud_has_no_faces(tmp_path):
    points = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    trimesh.PointCloud(points).export(tmp_path / "cloud.ply")
    mesh = read_mesh(tmp_path / "cloud.ply")
    np.testing.assert_array_equal(mesh.vertices, points)
    assert mesh.faces.shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.obj", b"", "no vertices"),
        ("a.obj", b"v 0 0 0\nv 1,5 0 0", "line 2"),
        ("a.obj", b"v 0 0 0\nv 1 0", "line 2"),
        ("a.obj", b"v 0 0 0\nv nan 0 0", "vertex 1"),
        ("a.obj", b"v 0 0 0\nf 1 1", "line 2"),
        ("a.obj", b"v 0 0 0\nf 1 1 2", "a face uses"),
        ("a.obj", b"v 0 0 0\nf 0 1 1", "a face uses"),
        ("a.obj", b"v 0 0 0\nf 1 1 1", "three different corners"),
        ("a.txt", b"v 0 0 0", "must end in"),
        *[(f"a.{kind}", b"hello" * 30, "") for kind in ("stl", "ply", "glb")],
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_mesh(tmp_path / name)


@pytest.mark.parametrize(
    "options",
    [{"file_type": kind} for kind in ("stl", "stl_ascii", "ply", "glb")] + [{"file_type": "ply", "encoding": "ascii"}],
)
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_truncated_file_is_refused(tmp_path, options, share):
    path = tmp_path / f"cut.{options['file_type'][:3]}"
    trimesh.creation.icosphere(2).export(path, **options)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        read_mesh(path)


def test_a_missing_or_oversized_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_mesh(tmp_path / "huge.obj")
    with open(tmp_path / "huge.obj", "wb") as file:
        file.truncate(MAX_MESH_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        read_mesh(tmp_path / "huge.obj")
