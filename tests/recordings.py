"""Small recordings and datasets that need no engine."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines import primitives
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.files import sha256
from rigidformer_jax.geometry.mesh import Mesh, format_obj

MESHES = {"cube": primitives.cube(), "sphere": primitives.sphere()}
COLUMNS = ("positions", "quaternions", "shape", "size", "mass", "friction", "restitution", "frame_rate")


def falling(seed, *, shape=("cube", "sphere"), frames=40, frame_rate=240):
    """Tumbling bodies in free fall, high above the floor."""
    random, bodies = np.random.default_rng(seed), len(shape)
    time = np.arange(frames)[:, None, None] / frame_rate
    positions = random.uniform(25, 30, (bodies, 3)) + time * random.normal(size=(bodies, 3)) + time**2 * [0, 0, -5]
    quaternions = random.normal(size=(bodies, 4)) + time * random.normal(size=(bodies, 4))
    return Recording(
        name=f"movi_{seed}",
        positions=positions.astype(np.float32),
        quaternions=(quaternions / np.linalg.norm(quaternions, axis=-1, keepdims=True)).astype(np.float32),
        shape=tuple(shape),
        frame_rate=frame_rate,
        **{key: random.uniform(0.3, 0.9, bodies) for key in ("size", "mass", "friction", "restitution")},
    )


def assert_same(actual, expected):
    for key in COLUMNS:
        np.testing.assert_array_equal(getattr(actual, key), getattr(expected, key), err_msg=key)


def write_dataset(folder, name="own", *, scenes=None, meshes=MESHES, origin=None):
    with writing(folder, name, origin or Origin("imported")) as writer:
        if writer is not None:
            writer.add_meshes(meshes)
            for split, recordings in (scenes or {"train": [falling(1), falling(2)], "test": [falling(3)]}).items():
                writer.add_recordings(split, recordings)
    return folder


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def _track(width):
    return pa.list_(pa.list_(pa.list_(pa.float32(), width)))


OFFICIAL_TYPES = {
    **dict.fromkeys(("scene", "split"), pa.string()),
    **dict.fromkeys(("seed", "num_objects", "num_frames", "frame_rate", "step_rate"), pa.int32()),
    "gravity": pa.list_(pa.float64(), 3),
    **dict.fromkeys(("floor_friction", "floor_restitution"), pa.float64()),
    **dict.fromkeys(("shape", "material"), pa.list_(pa.string())),
    **dict.fromkeys(("size", "mass", "friction", "restitution"), pa.list_(pa.float64())),
    "recovered": pa.list_(pa.bool_()),
    **dict.fromkeys(("positions", "velocities", "angular_velocities"), _track(3)),
    "quaternions": _track(4),
}
_RENDERING_TYPES = {"video": pa.string(), "image_positions": _track(2), "camera": pa.struct({"sensor": pa.float64()})}


def official_scene(seed):
    return falling(seed, shape=("cube", "sphere", "cube")[: 1 + seed % 3], frames=6)


def write_official_release(folder, *, per_split=4, per_file=2):
    """A small copy of the release, written without the project's writer: its types, extra columns and manifest."""
    tables, configs = {}, {}
    for name in ("movi_a", "movi_b"):
        configs[name] = {"split_file": "split.json", "size_file": "sizes.json", "splits": {}}
        for split, seeds in SEEDS.items():
            configs[name]["splits"][split] = {"scenes": per_split}
            starts = range(0, per_split, per_file)
            for index, start in enumerate(starts):
                rows = [_official_row(seed, split) for seed in seeds[start : min(start + per_file, per_split)]]
                table = pa.Table.from_pylist(rows, pa.schema(OFFICIAL_TYPES | _RENDERING_TYPES))
                tables[f"data/{name}/{split}-{index:05d}-of-{len(starts):05d}.parquet"] = table
    # As in the release, the floor's row repeats vertices that its file lists once.
    slab = primitives.slab()
    meshes = MESHES | {"dome": Mesh(slab.vertices[slab.faces.ravel()], np.arange(slab.faces.size).reshape(-1, 3))}
    tables["data/meshes/meshes.parquet"] = pa.Table.from_pylist(
        [{"shape": key, "vertices": m.vertices.tolist(), "faces": m.faces.tolist()} for key, m in meshes.items()],
        pa.schema(
            {
                "shape": pa.string(),
                "vertices": pa.list_(pa.list_(pa.float64(), 3)),
                "faces": pa.list_(pa.list_(pa.int32(), 3)),
            }
        ),
    )
    others = {f"assets/kubasic/{key}/collision_geometry.obj": format_obj(mesh) for key, mesh in MESHES.items()}
    others["videos/movi_a/movi_1.mp4"] = b"a video"
    for relative in [*tables, *others]:
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        if relative in tables:
            pq.write_table(tables[relative], folder / relative, compression="zstd", row_group_size=16)
        else:
            (folder / relative).write_bytes(others[relative])
    files = {relative: {"sha256": sha256(folder / relative)} for relative in [*tables, *others]}
    (folder / "manifest.json").write_text(json.dumps({"configs": configs | {"meshes": {"rows": 3}}, "files": files}))
    return folder


def _official_row(seed, split):
    scene = official_scene(seed)
    row = {key: np.asarray(getattr(scene, key)).tolist() for key in COLUMNS}
    row |= {"scene": scene.name, "seed": seed, "split": split, "recovered": [False] * scene.num_bodies}
    return row | {"video": "a.mp4", "image_positions": scene.positions[..., :2].tolist(), "camera": {"sensor": 32.0}}
