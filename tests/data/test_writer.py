from pathlib import Path

import pytest

from rigidformer_jax.data import writer
from rigidformer_jax.data.dataset import available_splits, open_dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.engines import primitives
from rigidformer_jax.errors import InputError
from tests.recordings import MESHES, falling, snapshot, write_dataset, write_official_release

WITH_CYLINDER = {
    "meshes": MESHES | {"cylinder": primitives.cylinder()},
    "scenes": {"test": [falling(5, shape=["cylinder", "cube"])]},
}


def test_a_second_dataset_joins_the_folder_and_keeps_its_own_label(tmp_path):
    before = snapshot(write_official_release(tmp_path))
    write_dataset(tmp_path, "more", **WITH_CYLINDER)
    after = snapshot(tmp_path)
    assert [path for path in before if before[path] != after[path]] == ["manifest.json"]
    assert open_dataset(tmp_path, "movi_a", split="test").is_benchmark
    added = open_dataset(tmp_path, "more", split="test")
    assert (added.scope, list(added.meshes)) == ("imported, not the benchmark", ["cube", "cylinder"])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"name": "more", "meshes": MESHES | {"cube": MESHES["sphere"]}}, "other meshes under the names cube"),
        ({"origin": Origin("procedural")}, "already holds own"),
        ({"origin": Origin("imported", inputs_sha256="other")}, "made from other files"),
        ({"name": "../up"}, "cannot name"),
        ({"name": "meshes"}, "cannot name"),
    ],
)
def test_a_conflict_is_refused_and_changes_nothing(tmp_path, second, cause):
    before = snapshot(write_dataset(tmp_path))
    with pytest.raises(InputError, match=cause):
        write_dataset(tmp_path, **second)
    assert snapshot(tmp_path) == before


def test_a_users_file_is_never_overwritten(tmp_path):
    (tmp_path / "data/meshes").mkdir(parents=True)
    (tmp_path / "data/meshes/meshes.parquet").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="already exists"):
        write_dataset(tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("moves", [0, 1, 2, 3])
def test_an_interruption_between_any_two_files_harms_nothing_and_can_be_rerun(tmp_path, monkeypatch, moves):
    fingerprint = open_dataset(write_dataset(tmp_path), split="test").fingerprint
    replace, done = Path.replace, []

    def interrupted(source, target):
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(replace(source, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        write_dataset(tmp_path, "more", **WITH_CYLINDER)
    assert available_splits(tmp_path, "more") == ()
    assert open_dataset(tmp_path, split="test").fingerprint == fingerprint
    assert len(open_dataset(write_dataset(tmp_path, "more", **WITH_CYLINDER), "more", split="test").recordings) == 1


@pytest.mark.parametrize("lost", ["data/own/test-00000-of-00001.parquet", "data/meshes/meshes.parquet"])
def test_writing_again_restores_a_deleted_file(tmp_path, lost):
    fingerprint = open_dataset(write_dataset(tmp_path), split="test").fingerprint
    (tmp_path / lost).unlink()
    assert open_dataset(write_dataset(tmp_path), split="test").fingerprint == fingerprint


def test_scenes_keep_their_order_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SCENES_PER_FILE", 2)
    write_dataset(tmp_path, scenes={"train": [falling(seed) for seed in range(5)]})
    assert len(list(tmp_path.glob("data/own/train-0000?-of-00003.parquet"))) == 3
    assert [scene.name for scene in open_dataset(tmp_path, split="train").recordings] == [f"movi_{i}" for i in range(5)]
