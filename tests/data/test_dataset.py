import dataclasses
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.data import point_orders
from rigidformer_jax.data.dataset import available_splits, content_digest, open_dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.engines.recording import LOADS, VELOCITIES, Environment, Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import sha256
from rigidformer_jax.geometry.farthest import farthest_point_order
from rigidformer_jax.geometry.mesh import Mesh
from tests.recordings import MESHES, assert_same, falling, official_scene, write_dataset, write_official_release


@given(
    scenes=st.lists(st.tuples(st.lists(st.sampled_from(list(MESHES)), min_size=1), st.integers(1, 9)), min_size=1),
    rate=st.sampled_from([240, 29.97]),
)
def test_what_is_written_is_read_back_exactly(tmp_path_factory, scenes, rate):
    written = [falling(i, shape=shape, frames=frames, frame_rate=rate) for i, (shape, frames) in enumerate(scenes)]
    dataset = open_dataset(write_dataset(tmp_path_factory.mktemp("data"), scenes={"test": written}), split="test")
    for actual, expected in zip(dataset.recordings, written, strict=True):
        assert_same(actual, expected)
    assert {key: mesh.digest for key, mesh in dataset.meshes.items()} == {
        key: MESHES[key].digest for shape, _ in scenes for key in shape
    }


def test_the_official_files_open_whole_or_in_part(tmp_path):
    write_official_release(tmp_path, per_split=120, per_file=60)
    dataset = open_dataset(tmp_path, "movi_a", split="test")
    assert (dataset.scope, dataset.is_benchmark, dataset.is_subset) == ("the official scenes", True, False)
    for recording, seed in zip(dataset.recordings, SEEDS["test"], strict=True):
        assert_same(recording, official_scene(seed))
    with pytest.raises(InputError, match="Name one of movi_a, movi_b"):
        open_dataset(tmp_path, split="test")

    shutil.rmtree(tmp_path / "data/movi_b")
    for path in [*tmp_path.glob("data/movi_a/train-*"), *tmp_path.glob("data/movi_a/test-00001-*")]:
        path.unlink()
    assert available_splits(tmp_path, "movi_a") == ("validation", "test")
    assert available_splits(tmp_path, "movi_b") == available_splits(tmp_path / "absent", "movi_a") == ()
    dataset = open_dataset(tmp_path, split="test")
    assert dataset.is_subset and "60 of 120" in dataset.scope


def test_a_window_holds_the_authors_fields(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path), split="train")
    scene, batch = dataset.recordings[1], dataset.window("movi_2", start=9, frames=4, stride=10)
    assert batch["obj_positions"].shape == (1, 4, 2, 64, 3)
    assert (batch["frame_ids"].tolist(), batch["skip_step_size"].tolist()) == ([[9, 19, 29, 39]], [10])
    assert batch["frame_rate"].shape == () and batch["frame_rate"] == 240
    np.testing.assert_array_equal(batch["positions"][0], scene.positions[9::10])
    np.testing.assert_array_equal(batch["quaternions"][0], scene.quaternions[9::10])
    for body, shape in enumerate(scene.shape):
        vertices, order = MESHES[shape].vertices, dataset.point_orders[1][body]
        points = np.concatenate([batch["ref_obj_positions"][:, body], batch["obj_positions"][0, :, body]])
        for frame, actual in zip([0, 9, 19, 29, 39], points, strict=True):
            turned = Rotation.from_quat(scene.quaternions[frame, body], scalar_first=True).apply(vertices)
            np.testing.assert_allclose(
                actual[: len(order)], scene.positions[frame, body] + scene.size[body] * turned, atol=2e-6
            )
        assert not points[:, len(order) :].any()
        assert batch["valid_vtx_mask"][0, :, body].tolist() == [[i < len(order) for i in range(64)]] * 4
        assert batch["vtx_rank"][0, body].tolist() == [*np.argsort(order), *[64] * (64 - len(order))]
        assert batch["anchor_idx"][0, body].tolist() == order[:4].tolist()
        properties = np.float32([scene.mass[body], scene.friction[body], scene.restitution[body]])
        np.testing.assert_array_equal(batch["phys_params"][0, body], properties, strict=True)


@pytest.mark.parametrize("change", [{"start": -1}, {"start": 37}, {"frames": 0}, {"stride": 0}, {"stride": 1.5}])
def test_a_window_outside_the_scene_is_refused(tmp_path, change):
    dataset = open_dataset(write_dataset(tmp_path), split="test")
    with pytest.raises(InputError, match="window"):
        dataset.window("movi_3", **{"start": 0, "frames": 4, "stride": 1} | change)


@pytest.mark.parametrize("pairs_for_workers", [0, np.inf])
def test_point_orders_are_cached_and_survive_a_damaged_cache(tmp_path, monkeypatch, pairs_for_workers):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(point_orders, "_PAIRS_FOR_WORKERS", pairs_for_workers)
    folder = write_dataset(tmp_path / "data")
    expected = [
        [
            farthest_point_order(scene.unscaled_points(i, MESHES[key], [0])[0]).tolist()
            for i, key in enumerate(scene.shape)
        ]
        for scene in (falling(1), falling(2))
    ]

    def orders():
        return [[order.tolist() for order in scene] for scene in open_dataset(folder, split="train").point_orders]

    assert orders() == expected
    (cached,) = (tmp_path / "cache").rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:200])
    assert orders() == expected
    monkeypatch.delattr(point_orders, "_compute")
    assert orders() == expected


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    here, there = (open_dataset(write_dataset(tmp_path / name, name), split="test") for name in "ab")
    scene = falling(3)
    assert here.fingerprint == there.fingerprint == content_digest([scene], MESHES)
    keys = ("positions", "quaternions", "size", "mass", "friction", "restitution", "frame_rate")
    digests = {content_digest([dataclasses.replace(scene, **{key: getattr(scene, key) * 2})], MESHES) for key in keys}
    digests |= {here.fingerprint, content_digest([scene], MESHES | {"cube": MESHES["sphere"]})}
    assert len(digests) == len(keys) + 2


@pytest.mark.parametrize("relative", ["data/own/test-00000-of-00001.parquet", "data/meshes/meshes.parquet"])
def test_a_corrupt_foreign_or_missing_file_is_named(tmp_path, relative):
    path = write_dataset(tmp_path) / relative
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{relative} is corrupt"):
        open_dataset(tmp_path, split="test")
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["files"][relative]["sha256"] = sha256(path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=f"{relative} is not a table"):
        open_dataset(tmp_path, split="test")
    path.unlink()
    with pytest.raises(InputError, match=f"{relative} is missing"):
        open_dataset(tmp_path, split="test")


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ('{"format_version": 3}', ": format version 3"),
        ('{"configs": {', " .*damaged"),
        ("[]", " .*damaged"),
        ('{"name": "a web app"}', " .*not a dataset's manifest"),
        (json.dumps({"configs": {}, "files": {"../x": {"sha256": "0" * 64}}}), " .*outside the folder"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, manifest, cause):
    (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(InputError, match=f"manifest.json{cause}"):
        open_dataset(tmp_path, split="test")


def test_asking_for_what_is_not_there_lists_what_is(tmp_path):
    with pytest.raises(InputError, match="holds no dataset"):
        open_dataset(tmp_path, split="test")
    write_dataset(tmp_path)
    with pytest.raises(InputError, match="only own"):
        open_dataset(tmp_path, "movi_a", split="test")
    with pytest.raises(InputError, match="only train, test"):
        open_dataset(tmp_path, split="validation")
    with pytest.raises(InputError, match="movi_3"):
        open_dataset(tmp_path, split="test").window("movi_1", start=0, frames=2, stride=1)


def version(folder):
    return json.loads((folder / "manifest.json").read_text())["format_version"]


@pytest.mark.parametrize(
    ("source", "stated"),
    [("imported", {}), ("procedural", {"floor_friction": 0.0, "velocities": falling(3).positions})],
)
def test_what_version_1_can_hold_keeps_its_version_and_fingerprint(tmp_path, source, stated):
    own = dataclasses.replace(falling(3), gravity=(0, 0, -9.81), **stated)
    dataset = open_dataset(write_dataset(tmp_path, scenes={"test": [own]}, origin=Origin(source)), split="test")
    assert (dataset.recordings[0].environment, dataset.recordings[0].details) == (own.environment, {})
    assert (version(tmp_path), dataset.fingerprint) == (1, content_digest([falling(3)], MESHES))


def test_all_else_is_read_back_with_a_new_version_and_its_own_fingerprint(tmp_path):
    changes = [(key, falling(5).positions * k) for key in (*VELOCITIES, *LOADS) for k in (1, 2)]
    changes += [(key, k) for key in ("floor_height", "floor_friction", "floor_restitution") for k in (0.1, 0.2)]
    changes += [("gravity", (0, 0, -1.6)), ("gravity", (0, 1.0, -10)), ("kinematic", np.array([True, False]))]
    changes += [("inertia", np.array([np.eye(3), np.nan * np.eye(3)])), ("centres_of_mass", np.eye(2, 3))]
    fingerprints = {content_digest([falling(3), falling(4)], MESHES)}
    for index, (key, value) in enumerate(changes):
        scenes = [dataclasses.replace(falling(3), **{key: value}), falling(4)]
        folder = write_dataset(write_dataset(tmp_path / str(index), scenes={"test": scenes}), "later")
        dataset = open_dataset(folder, "own", split="test")
        np.testing.assert_array_equal(getattr(dataset.recordings[0], key), value, strict=True)
        assert (dataset.recordings[1].environment, dataset.recordings[1].details) == (Environment(), {})
        assert (version(folder), dataset.fingerprint) == (2, content_digest(scenes, MESHES, detailed=True))
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 1 + len(changes)


def test_the_fingerprint_that_runs_have_recorded_stays():
    ones = dict.fromkeys(("size", "mass", "friction", "restitution"), np.ones(1))
    poses = {"positions": np.ones((3, 1, 3)), "quaternions": np.full((3, 1, 4), 0.5)}
    scene = Recording(name="a", shape=("a",), frame_rate=240, gravity=(0, 0, -9.81), **poses, **ones)
    digest = content_digest([scene], {"a": Mesh(np.eye(4, 3))})
    assert digest == "96fa371c2ac725048a443f6f3e6eec5ee8a50a16c30a9f6dcf1a8ea973b80673"
