"""What a dataset's folder may hold for partial views: the author's views, the scenes' cameras, and render meshes."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Float

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.manifest import Manifest
from rigidformer_jax.data.tables import numbers_in, reading
from rigidformer_jax.data.views.casting import Clouds
from rigidformer_jax.engines import kubasic
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.camera import FEWEST_POINTS, MOST_POINTS
from rigidformer_jax.geometry.mesh import Mesh, parse_obj

CAMERA_LIST = "cameras.json"  # in a dataset's own folder, in the form of the author's `scene_cameras_*.json`
RENDER_MESH = "visual_geometry.obj"
_SAME_PLACE = 1e-3  # metres


class StoredView(NamedTuple):
    eye: Float[np.ndarray, "3"]
    clouds: Clouds  # in farthest-point order


def stored_views(dataset: Dataset) -> dict[tuple[str, int], StoredView]:
    """By scene and frame, from the author's `data/<name>_partial`."""
    views, recordings = {}, {recording.name: recording for recording in dataset.recordings}
    files = dataset.folder.glob(f"data/{dataset.name}_partial/{dataset.split}-*.parquet") if dataset.folder else ()
    for path in sorted(files):
        with reading(path, ["scene", "frames", "camera", "points", "shape", "positions"]) as table:
            for row, name in enumerate(table["scene"].to_pylist()):
                for view, frame in enumerate(table["frames"][row].as_py() if name in recordings else ()):
                    places = numbers_in(table["positions"][row][frame], np.float64).reshape(-1, 3)
                    bodies = _same_bodies(recordings[name], frame, table["shape"][row].as_py(), places)
                    clouds = (numbers_in(cell, np.float32).reshape(-1, 3) for cell in table["points"][row][view])
                    seen = {body: cloud for body, cloud in zip(bodies, clouds, strict=True) if len(cloud)}
                    if not all(FEWEST_POINTS <= len(x) <= MOST_POINTS and np.isfinite(x).all() for x in seen.values()):
                        raise ValueError(f"a body of {name} does not have {FEWEST_POINTS} to {MOST_POINTS} points")
                    views[name, frame] = StoredView(_position(table["camera"][row].as_py()), dict(sorted(seen.items())))
    return views


def _same_bodies(recording: Recording, frame: int, shapes: list[str], places: Float[np.ndarray, "n 3"]) -> list[int]:
    """The recording's number for each stored body. Simulated scenes list their bodies in another order."""
    apart = np.linalg.norm(places[:, None] - recording.positions[frame], axis=-1)
    bodies = apart.argmin(axis=1).tolist()
    if not (
        sorted(bodies) == list(range(recording.num_bodies))
        and apart.min(axis=1).max() < _SAME_PLACE
        and shapes == [recording.shape[body] for body in bodies]
    ):
        raise ValueError(f"its {recording.name} has other bodies or poses than the dataset's scene of that name")
    return bodies


def _position(camera: dict) -> Float[np.ndarray, "3"]:
    """Kubric's `R` is the matrix from the camera to the world."""
    position = np.array(camera["R"], np.float64).reshape(4, 4)[:3, 3]
    if not np.isfinite(position).all():
        raise ValueError("a camera's position is not finite")
    return position


def stored_cameras(dataset: Dataset) -> dict[str, Float[np.ndarray, "3"]]:
    """Where each scene's own camera stands, if the official `camera` column or the author's list says."""
    if dataset.folder is None:
        return {}
    cameras: dict[str, np.ndarray] = {}
    for relative in Manifest.read(dataset.folder).scene_files(dataset.name, dataset.split):
        if "camera" in pq.read_schema(dataset.folder / relative).names:
            with reading(dataset.folder / relative, ["scene", "camera"]) as table:
                rows = (row for row in table.to_pylist() if (row["camera"] or {}).get("R"))
                cameras |= {row["scene"]: _position(row["camera"]) for row in rows}
    if (path := dataset.folder / "data" / dataset.name / CAMERA_LIST).exists():
        try:
            listed = {name: _position(camera) for name, camera in json.loads(path.read_bytes())["scenes"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a list of the scenes' cameras ({error!r}).") from None
        cameras = listed | cameras
    return cameras


def render_meshes(dataset: Dataset) -> dict[str, Mesh]:
    """KuBasic's, for those of a benchmark's shapes that have one in the folder."""
    if dataset.folder is None or not dataset.is_benchmark:
        return {}
    meshes = {}
    for shape in dataset.meshes:
        if (path := dataset.folder / kubasic.FOLDER_IN_DATASET / shape / RENDER_MESH).exists():
            with naming(path):
                meshes[shape] = parse_obj(path.read_bytes())
    return meshes


def author_files(name: str, meshes: Path) -> dict[str, bytes]:
    """What the author's repository has for views in and beside its folder of meshes, by its path in a dataset."""
    paths = {f"{kubasic.FOLDER_IN_DATASET}/{x}/{RENDER_MESH}": meshes / x / RENDER_MESH for x in kubasic.ASSETS}
    cameras = f"scene_cameras_{name.title().replace('_', '')}.json"  # as in scene_cameras_MoviB.json
    paths[f"data/{name}/{CAMERA_LIST}"] = meshes.absolute().parent / cameras
    return {relative: path.read_bytes() for relative, path in paths.items() if path.is_file()}
