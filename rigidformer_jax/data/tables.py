"""Scenes and meshes as Parquet tables, with the official release's columns and types, and more where needed."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float32

from rigidformer_jax.engines.recording import BODY_DETAILS, DETAILS, LOADS, PROPERTIES, TRACKS, Environment, Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.scene.environment import FLOOR, GRAVITY, GRAVITY_TOLERANCE

_GENERATOR = pa.struct(
    [(key, pa.string()) for key in ("objects_set", "camera", "background")]
    + [(key, pa.int32()) for key in ("min_num_objects", "max_num_objects")]
)
# The columns that hold a recording's attribute of the same name.
_PLAIN_COLUMNS = {
    **dict.fromkeys(("seed", "num_frames", "step_rate"), pa.int32()),
    "gravity": pa.list_(pa.float64(), 3),
    **dict.fromkeys(("floor_friction", "floor_restitution"), pa.float64()),
    "generator": _GENERATOR,
    **dict.fromkeys(("shape", "material"), pa.list_(pa.string())),
    **dict.fromkeys(PROPERTIES, pa.list_(pa.float64())),
}
_ALL_TRACKS = TRACKS | dict.fromkeys(LOADS, 3)


def is_detailed(recording: Recording) -> bool:
    """Whether a reader would misread it that takes only poses and properties, and assumes the benchmark's world."""
    is_far = np.linalg.norm(np.subtract(recording.gravity, GRAVITY)) > GRAVITY_TOLERANCE
    return bool(recording.details or recording.floor != FLOOR or is_far)


def write_table(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, compression="zstd", row_group_size=16)


def scene_table(recordings: Sequence[Recording], split: str) -> pa.Table:
    rates = pa.array([recording.frame_rate for recording in recordings], pa.float64())
    whole_rates = all(float(recording.frame_rate).is_integer() for recording in recordings)
    columns = {
        "scene": pa.array([recording.name for recording in recordings], pa.string()),
        "split": pa.array([split] * len(recordings), pa.string()),
        # The official type cannot hold a rate such as 29.97.
        "frame_rate": rates.cast(pa.int32()) if whole_rates else rates,
        "num_objects": pa.array([recording.num_bodies for recording in recordings], pa.int32()),
        "recovered": pa.array([[False] * recording.num_bodies for recording in recordings], pa.list_(pa.bool_())),
    }
    for name, kind in _PLAIN_COLUMNS.items():
        columns[name] = pa.array([getattr(recording, name) for recording in recordings], kind)
    stated = {name for recording in recordings for name in recording.details}
    for name, width in _ALL_TRACKS.items():
        if name in TRACKS or name in stated:
            columns[name] = pa.chunked_array([_track_cell(getattr(recording, name), width) for recording in recordings])
    for name in filter(stated.__contains__, BODY_DETAILS):
        cells = (getattr(recording, name) for recording in recordings)
        columns[name] = pa.array([None if cell is None else cell.tolist() for cell in cells])
    if any(recording.floor_height for recording in recordings):
        columns["floor_height"] = pa.array([recording.floor_height for recording in recordings], pa.float64())
    return pa.table(columns)


def read_scenes(path: Path, *, detailed: bool = False) -> list[Recording]:
    """Reads the bodies, their poses and their environment. Only with `detailed` does it read velocities and such."""
    columns = ["scene", "frame_rate", "shape", *PROPERTIES, "positions", "quaternions"]
    with reading(path, columns, optional=[*Environment._fields, *(DETAILS if detailed else ())]) as table:
        return [_recording({name: table[name][row] for name in table.column_names}) for row in range(len(table))]


def mesh_table(meshes: Mapping[str, Mesh]) -> pa.Table:
    rows = [
        (shape, len(mesh.vertices), len(mesh.faces), list(mesh.vertices), list(mesh.faces), list(_normals(mesh)))
        for shape, mesh in sorted(meshes.items())
    ]
    schema = pa.schema(
        {
            "shape": pa.string(),
            "num_vertices": pa.int32(),
            "num_faces": pa.int32(),
            "vertices": pa.list_(pa.list_(pa.float64(), 3)),
            "faces": pa.list_(pa.list_(pa.int32(), 3)),
            "vertex_normals": pa.list_(pa.list_(pa.float32(), 3)),
        }
    )
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def read_meshes(path: Path) -> dict[str, Mesh]:
    with reading(path, ["shape", "vertices", "faces"]) as table:
        return {
            shape.as_py(): Mesh(
                numbers_in(vertices, np.float64).reshape(-1, 3), numbers_in(faces, np.int32).reshape(-1, 3)
            )
            for shape, vertices, faces in zip(table["shape"], table["vertices"], table["faces"], strict=True)
        }


@contextlib.contextmanager
def reading(path: Path, columns: list[str], optional: Sequence[str] = ()) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(path) as file:
            if missing := [name for name in columns if name not in file.schema_arrow.names]:
                raise ValueError(f"it lacks the columns {', '.join(missing)}")
            yield file.read([*columns, *(name for name in optional if name in file.schema_arrow.names)])
    except (pa.ArrowException, ValueError, TypeError, AttributeError, LookupError) as error:
        raise InputError(f"{path} is not a table of this dataset format: {error}") from None


def _recording(row: Mapping[str, pa.Scalar]) -> Recording:
    name, shape, frames = row["scene"].as_py(), tuple(row["shape"].as_py()), len(row["positions"])
    arrays: dict[str, Any] = {key: numbers_in(row[key], np.float64).reshape(len(shape)) for key in PROPERTIES}
    stated = {key for key, cell in row.items() if cell.is_valid}
    for key in stated.intersection(_ALL_TRACKS):
        arrays[key] = numbers_in(row[key], np.float32).reshape(frames, len(shape), _ALL_TRACKS[key])
    for key in stated.intersection(Environment._fields):
        arrays[key] = tuple(np.reshape(row[key].as_py(), 3).tolist()) if key == "gravity" else row[key].as_py()
    for key, values in arrays.items():
        if not np.size(values) or not np.isfinite(values).all():
            raise ValueError(f"`{key}` of scene {name} is empty or not finite")
    for key in stated.intersection(BODY_DETAILS):  # NaN stands for a body of uniform density.
        arrays[key] = np.reshape(row[key].as_py(), (len(shape), *BODY_DETAILS[key]))
    return Recording(name=name, shape=shape, frame_rate=float(row["frame_rate"].as_py()), **arrays)


def numbers_in(cell: pa.Scalar, dtype: type) -> np.ndarray:
    """The numbers in a cell of nested lists, flat. Going through Python lists would be a hundred times slower."""
    values = cell.values
    while pa.types.is_nested(values.type):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).astype(dtype)


def _track_cell(track: Float32[np.ndarray, "frames bodies width"] | None, width: int) -> pa.Array:
    if track is None:
        return pa.nulls(1, pa.list_(pa.list_(pa.list_(pa.float32(), width))))
    frames, bodies, _ = track.shape
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(track.ravel(), pa.float32()), width)
    by_frame = pa.ListArray.from_arrays(np.arange(frames + 1, dtype=np.int32) * bodies, vectors)
    return pa.ListArray.from_arrays([0, frames], by_frame)


def _normals(mesh: Mesh) -> Float32[np.ndarray, "n 3"]:
    """Unit vertex normals, weighted by area. They are zero for a vertex that no face uses."""
    a, b, c = mesh.vertices[mesh.faces].transpose(1, 0, 2)
    sums = np.zeros_like(mesh.vertices)
    np.add.at(sums, mesh.faces, np.cross(b - a, c - a)[:, None])
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return (sums / np.where(lengths > 0, lengths, 1)).astype(np.float32)
