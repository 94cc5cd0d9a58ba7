"""Triangle meshes, and the files they come in."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float64, Int32

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.shells import pieces, shells

MESH_SUFFIXES = (".obj", ".stl", ".ply", ".glb")
MAX_MESH_BYTES = 256 * 2**20
_STL_HEADER, _STL_TRIANGLE = 84, 50  # bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Mesh:
    """Vertices in the body's own frame, and zero-based triangles. A point cloud has no triangles."""

    vertices: Float64[np.ndarray, "n 3"]
    faces: Int32[np.ndarray, "f 3"] = dataclasses.field(default_factory=lambda: np.empty((0, 3), np.int32))

    @property
    def digest(self) -> str:
        """A SHA-256 that is equal for equal meshes, whatever file they came from."""
        content = self.vertices.astype("<f8").tobytes() + self.faces.astype("<i4").tobytes()
        return hashlib.sha256(f"{len(self.vertices)}:".encode() + content).hexdigest()


def read_mesh(path: PathLike) -> Mesh:
    """Reads an OBJ, STL, PLY or GLB file, and welds its vertices. Nothing is centred, scaled or rotated."""
    path = Path(path)
    suffix = path.suffix.lower()
    with naming(path):
        if not path.is_file():
            raise InputError("there is no such file.")
        if suffix not in MESH_SUFFIXES:
            raise InputError(f"a mesh file's name must end in one of {', '.join(MESH_SUFFIXES)}.")
        if path.stat().st_size > MAX_MESH_BYTES:
            raise InputError(f"the limit for a mesh file is {MAX_MESH_BYTES // 2**20} MiB. Simplify the mesh.")
        return tidied(parse_obj(path.read_bytes()) if suffix == ".obj" else _read_with_trimesh(path))


def tidied(mesh: Mesh) -> Mesh:
    """The mesh with each corner of each shell once, in the order of the first copies, and with no other vertex.

    Formats differ in just that. STL repeats a corner for every triangle and cannot say which shell it belongs to,
    GLB and PLY split vertices along seams, and OBJ may list some that no face uses. A point cloud stays as it is.
    """
    if not len(mesh.faces):
        return mesh
    shell, welded = shells(mesh.vertices, mesh.faces)
    proper = shell >= 0
    if not proper.any():
        raise InputError("none of its faces has three different corners.")
    _, corner = np.unique(
        welded[proper].astype(np.int64) * (shell.max() + 1) + shell[proper, None], return_inverse=True
    )
    first = np.full(corner.max() + 1, len(mesh.vertices))
    np.minimum.at(first, corner.ravel(), mesh.faces[proper].ravel())
    order = np.argsort(first, kind="stable")
    return Mesh(mesh.vertices[first[order]], np.argsort(order)[corner].reshape(-1, 3).astype(np.int32))


def parse_obj(content: bytes) -> Mesh:
    """The `v` lines in file order, and the `f` lines as triangles.

    The model's input is exactly that list of vertices. trimesh would split those with several normals or materials,
    and change their order.
    """
    vertices: list[tuple[float, float, float]] = []
    faces: list[tuple[int, int, int]] = []
    words: list[str] = []
    for number, line in enumerate(_lines(content), start=1):
        words += line.partition("#")[0].split()
        if words[-1:] == ["\\"]:
            words.pop()
            continue
        try:
            if words[:1] == ["v"]:
                x, y, z, *_ = map(float, words[1:])
                vertices.append((x, y, z))
            elif words[:1] == ["f"]:
                # A negative index counts back from the latest vertex.
                written = (int(word.partition("/")[0]) for word in words[1:])
                first, second, third, *rest = (i - 1 if i >= 0 else len(vertices) + i for i in written)
                faces += [(first, a, b) for a, b in zip([second, third, *rest], [third, *rest], strict=False)]
        except ValueError:
            needs = "a vertex needs three numbers" if words[0] == "v" else "a face needs three or more vertex numbers"
            raise InputError(f"line {number} is {line[:80]!r}, but {needs}.") from None
        words = []
    return checked_mesh(np.array(vertices), np.array(faces))


def format_obj(mesh: Mesh, *, grouped: bool = False) -> bytes:
    """An OBJ file from which `parse_obj` gets `mesh` back exactly, or with each connected piece as an `o` group."""
    lines = [f"v {x!r} {y!r} {z!r}\n" for x, y, z in mesh.vertices.tolist()]
    for number, faces in enumerate(pieces(mesh.faces) if grouped else [mesh.faces]):
        lines += [f"o part_{number}\n"] if grouped else []
        lines += [f"f {a} {b} {c}\n" for a, b, c in (faces + 1).tolist()]
    return "".join(lines).encode()


def _lines(content: bytes) -> list[str]:
    return content.decode(json.detect_encoding(content), errors="replace").splitlines()


def _plain(content: bytes, suffix: str) -> bytes:
    """The file as trimesh needs it: text in UTF-8 without empty lines, and a binary STL without padding."""
    if suffix == ".stl":
        end = _STL_HEADER + _STL_TRIANGLE * int.from_bytes(content[_STL_HEADER - 4 : _STL_HEADER], "little")
        if end <= len(content) and not content[end:].strip(b"\0 \r\n\x1a"):
            return content[:end]
    elif suffix == ".glb":
        return content
    elif b"format binary" in content[:64]:
        header, mark, rest = content.partition(b"end_header")
        return header.decode(errors="replace").encode() + mark + rest
    lines = [line for line in _lines(content) if line.strip()]
    if suffix == ".stl" and not any("endsolid" in line.lower() for line in lines[-2:]):
        raise ValueError("it has neither the length that a binary header gives, nor `endsolid` at its end")
    return "\n".join([*lines, ""]).encode()


def _read_with_trimesh(path: Path) -> Mesh:
    import trimesh  # Slow to import, and simulation workers never need it.

    content, suffix = path.read_bytes(), path.suffix.lower()
    vertices, faces = [np.empty((0, 3))], [np.empty((0, 3), dtype=np.int64)]
    try:
        file = io.BytesIO(_plain(content, suffix))
        # Without `fix_texture=False`, a PLY's vertices are split along its texture seams.
        scene = trimesh.load_scene(file, suffix[1:], process=False, skip_materials=True, fix_texture=False)
        for part in scene.dump():
            if isinstance(part, trimesh.Trimesh):
                faces.append(part.faces.reshape(-1, 3) + sum(map(len, vertices)))
            if isinstance(part, trimesh.Trimesh | trimesh.PointCloud):
                vertices.append(part.vertices.reshape(-1, 3))
            # A PLY in text that is cut short loads without complaint.
            for element, rows in (("vertex", vertices[-1]), ("face", faces[-1])):
                if len(rows) < part.metadata.get("_ply_raw", {}).get(element, {}).get("length", 0):
                    raise ValueError(f"its {element} list is shorter than its header says")
    except Exception as error:  # trimesh has no exception of its own for a damaged file.
        raise InputError(f"it is damaged, or not a {path.suffix} file ({error}).") from None
    return checked_mesh(np.concatenate(vertices), np.concatenate(faces))


def checked_mesh(vertices: np.ndarray, faces: np.ndarray) -> Mesh:
    if not len(vertices):
        raise InputError("no vertices were found in it. It is empty, cut short, or not a mesh.")
    finite = np.isfinite(vertices).all(axis=1)
    if not finite.all():
        raise InputError(f"vertex {finite.argmin()} (counting from 0) is NaN or infinite.")
    if faces.size and not 0 <= faces.min() <= faces.max() < len(vertices):
        raise InputError(f"a face uses a vertex that is not among its {len(vertices)}.")
    return Mesh(vertices.astype(np.float64), faces.astype(np.int32).reshape(-1, 3))


def joined(meshes: Sequence[Mesh]) -> Mesh:
    """One mesh that has these as its pieces."""
    starts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes)])
    faces = np.concatenate([mesh.faces + start for mesh, start in zip(meshes, starts, strict=False)])
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), faces.astype(np.int32))
