import shutil
import time

import pytest
from huggingface_hub import constants

from rigidformer_jax.data.dataset import available_splits, open_dataset
from rigidformer_jax.data.sources import hub, prepare
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.errors import InputError
from tests.hub_server import offline, serve_hub
from tests.recordings import assert_same, official_scene, snapshot, write_official_release

SHARD = "data/movi_a/test-00001-of-00002.parquet"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return write_official_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def server(release, tmp_path, monkeypatch):
    with serve_hub(monkeypatch, tmp_path) as server:
        server.publish_dataset(release)
        yield server


def test_downloads_one_dataset_without_videos_and_only_once(server, release, tmp_path):
    out = hub.download_dataset("movi_a", tmp_path / "out")
    dataset = open_dataset(out, split="test")
    assert dataset.is_benchmark
    assert dataset.fingerprint == open_dataset(release, "movi_a", split="test").fingerprint
    assert (out / SHARD).read_bytes() == (release / SHARD).read_bytes()
    assert (out / "assets/kubasic/cube/collision_geometry.obj").exists()
    assert "CC BY 4.0" in (out / "data/movi_a/LICENSE.txt").read_text()
    assert not [name for name in server.downloads if "videos" in name or "movi_b" in name]

    server.files.clear()
    before = snapshot(out)
    assert snapshot(hub.download_dataset("movi_a", out)) == before
    assert snapshot(hub.download_dataset("movi_a", tmp_path / "again", local_files_only=True)) == before


@pytest.mark.parametrize("limit", [1, 3])
def test_a_limit_keeps_the_lowest_seeds_and_skips_later_files(server, tmp_path, limit):
    dataset = open_dataset(hub.download_dataset("movi_a", tmp_path / "out", limit_per_split=limit), split="test")
    for recording, seed in zip(dataset.recordings, SEEDS["test"][:limit], strict=True):
        assert_same(recording, official_scene(seed))
    assert dataset.is_subset
    assert (SHARD in server.downloads) == (limit > 2)


def test_a_partial_download_by_hand_is_completed(server, release, tmp_path):
    out = shutil.copytree(release, tmp_path / "out")
    shutil.rmtree(out / "data/movi_b")
    (out / SHARD).unlink()
    for name in ("movi_b", "movi_a"):
        hub.download_dataset(name, out)
    assert [len(open_dataset(out, name, split="test").recordings) for name in ("movi_a", "movi_b")] == [4, 4]


def test_a_wrong_checksum_is_named_and_a_rerun_recovers(server, release, tmp_path):
    server.publish(hub.DATASET, SHARD, b"something else")
    with pytest.raises(InputError, match=f"{SHARD} .* corrupt"):
        hub.download_dataset("movi_a", tmp_path / "out")
    with pytest.raises(InputError, match=f"{SHARD} is corrupt"):
        hub.download_dataset("movi_a", tmp_path / "out", local_files_only=True)
    assert [path.name for path in tmp_path.iterdir()] == ["huggingface"]
    server.publish_dataset(release)
    assert len(open_dataset(hub.download_dataset("movi_a", tmp_path / "out"), split="test").recordings) == 4


def test_a_broken_transfer_leaves_nothing_and_a_rerun_recovers(server, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's pauses between attempts
    server.cut_off.add(SHARD)
    with pytest.raises(InputError, match=f"download of {SHARD} .* failed"):
        hub.download_dataset("movi_a", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    server.cut_off.clear()
    assert available_splits(hub.download_dataset("movi_a", tmp_path / "out"), "movi_a") == tuple(SEEDS)


def test_weights_are_verified_on_every_use(server, tmp_path, monkeypatch):
    server.publish(hub.MODEL, hub.WEIGHTS["movi_b"].filename, b"not the pinned file")
    with pytest.raises(InputError, match=r"rigidformer_movib\.pth .* corrupt"):
        hub.fetch_weights("movi_b")

    server.publish_weights("movi_a", b"weights", monkeypatch)
    with pytest.raises(InputError, match="not in the cache"):
        hub.fetch_weights("movi_a", local_files_only=True)
    hub.fetch_weights("movi_a").write_bytes(b"rotten")
    with pytest.raises(InputError, match="corrupt"):
        hub.fetch_weights("movi_a", local_files_only=True)
    assert hub.fetch_weights("movi_a").read_bytes() == b"weights"
    with offline(monkeypatch, tmp_path):
        assert hub.fetch_weights("movi_a").read_bytes() == b"weights"


@pytest.mark.parametrize("troubles", [[429], [429] * 4, [503] * 3, [None]])
def test_a_busy_or_slow_hub_is_waited_for(server, tmp_path, monkeypatch, troubles):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    server.troubles = {name: list(troubles) for name in ("manifest.json", SHARD)}
    assert available_splits(hub.download_dataset("movi_a", tmp_path / "out"), "movi_a") == tuple(SEEDS)
    assert not any(server.troubles.values())

    server.publish_weights("movi_a", b"weights", monkeypatch)
    hub.fetch_weights("movi_a").write_bytes(b"rotten")
    server.troubles["rigidformer_movia.pth"] = list(troubles)
    assert hub.fetch_weights("movi_a").read_bytes() == b"weights"


def test_a_hub_that_stays_busy_is_named(server, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.troubles[SHARD] = [429] * 99
    with pytest.raises(hub.UnavailableError, match=f"{SHARD} .* does not provide it .*429"):
        hub.download_dataset("movi_a", tmp_path / "out")


def test_the_download_that_the_author_advises_opens_and_is_whole(server, release, tmp_path):
    out = shutil.copytree(release, tmp_path / "out", ignore=shutil.ignore_patterns("meshes", "videos"))
    dataset = open_dataset(out, "movi_a", split="test")
    assert dataset.is_benchmark and dataset.fingerprint == open_dataset(release, "movi_a", split="test").fingerprint
    before = snapshot(out)
    assert snapshot(hub.download_dataset("movi_a", out)) == before and not server.heads

    with (out / "assets/kubasic/cube/collision_geometry.obj").open("a") as file:
        file.write("v 0 0 9\n")
    with pytest.raises(InputError, match="cube/collision_geometry.obj is corrupt"):
        open_dataset(out, "movi_a", split="test")


@pytest.mark.parametrize("first", ["download", "download by hand", "simulation"])
def test_downloaded_and_simulated_datasets_share_a_folder(server, release, tmp_path, monkeypatch, first):
    monkeypatch.setattr(prepare, "parallel_map", lambda _, seeds, **options: map(official_scene, seeds))
    out = tmp_path / "out"
    if first == "download by hand":
        shutil.copytree(release, out, ignore=shutil.ignore_patterns("movi_b"))
    elif first == "download":
        hub.download_dataset("movi_a", out)
    prepare.simulate_dataset("movi_sphere", out, meshes=None, limit_per_split=1)
    hub.download_dataset("movi_a", out)
    assert [len(open_dataset(out, name, split="test").recordings) for name in ("movi_a", "movi_sphere")] == [4, 1]
