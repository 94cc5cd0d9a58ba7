"""Scenes in front of the author's camera, and a table of stored views in the release's form."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rigidformer_jax.networks.completion.network import Completion, CompletionConfig
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.network import HostRngs
from tests.recordings import falling

PLACES = np.array([[-1.5, -1.5, 2.5], [40, 40, 2], [1.5, 1.5, 2]])
EYE = np.array([8.0, -7, 7])


def in_view(seed, *, frames=12, size=0.17, places=PLACES):
    """A cube, a sphere that is out of the picture, and a sphere. At this size each fills fewer than 64 pixels."""
    scene = falling(seed, shape=("cube", "sphere", "sphere"), frames=frames)
    positions = (scene.positions - scene.positions[0] + places).astype(np.float32)
    return dataclasses.replace(scene, positions=positions, size=np.full(3, size))


def untrained(**sizes):
    config = CompletionConfig(**{"output_points": 8, "latent_width": 16, "first_width": 24, "second_width": 40} | sizes)
    return Model(Completion(config, rngs=HostRngs(np.random.default_rng(0), 0)), (), 240.0, "untrained")


def pose_matrix(position):
    matrix = np.eye(4)
    matrix[:3, 3] = position
    return matrix.tolist()


def write_stored_views(folder, name, scene, points, *, order=(0, 1, 2), split="test"):
    """The view of frame 3, with the scene's bodies and their `points` listed in this order."""
    row = {
        "scene": scene.name,
        "frames": [3],
        "camera": {"R": pose_matrix(EYE), "distance": 12.0},
        "points": [[np.asarray(points[body]).tolist() for body in order]],
        "shape": [scene.shape[body] for body in order],
        "positions": scene.positions[:, list(order)].tolist(),
    }
    table, vector = pa.Table.from_pylist([row]), pa.list_(pa.float32(), 3)
    types = {"points": pa.list_(pa.list_(pa.list_(vector))), "positions": pa.list_(pa.list_(vector))}
    schema = pa.schema({field.name: types.get(field.name, field.type) for field in table.schema})
    path = folder / f"data/{name}_partial/{split}-00000-of-00001.parquet"
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist([row], schema), path)
    return path
