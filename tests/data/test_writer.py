import errno
import json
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


@pytest.mark.parametrize("relative", ["manifest.json", "data/own/LICENSE.txt", "data/own/test-00000-of-00001.parquet"])
@pytest.mark.parametrize("kind", ["file", "folder", "link to a disk that is away"])
def test_nothing_in_a_files_place_is_replaced(tmp_path, relative, kind):
    path = tmp_path / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    {"file": path.touch, "folder": path.mkdir}.get(kind, lambda: path.symlink_to(tmp_path / "away"))()
    before = snapshot(tmp_path)
    with pytest.raises((InputError, OSError), match=relative) as error:
        write_dataset(tmp_path)
    assert snapshot(tmp_path) == before and path.is_symlink() == kind.startswith("link")
    assert not any(advice in str(error.value).lower() for advice in ("remove", "delete"))


def test_a_users_additions_to_the_manifest_stay(tmp_path):
    path = write_dataset(tmp_path) / "manifest.json"
    manifest = json.loads(path.read_text()) | {"notes": "mine"}
    manifest["configs"]["own"]["camera"] = "left"
    path.write_text(json.dumps(manifest))
    (tmp_path / "data/own/test-00000-of-00001.parquet").unlink()
    assert json.loads((write_dataset(tmp_path) / "manifest.json").read_text()) == manifest


def test_a_dataset_is_written_where_there_is_no_flock(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    assert available_splits(write_dataset(tmp_path), "own") == ("train", "test")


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
