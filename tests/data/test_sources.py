import subprocess
import sys
import time

import pytest

from rigidformer_jax.data.dataset import open_dataset
from rigidformer_jax.data.sources.prepare import find_or_fetch
from rigidformer_jax.errors import InputError
from tests.hub_server import offline, serve_hub
from tests.recordings import snapshot, write_dataset, write_official_release


@pytest.fixture(autouse=True)
def no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path / "cache"))
    with offline(monkeypatch, tmp_path):
        yield


def test_a_folder_that_holds_the_dataset_is_used_as_it_is(tmp_path):
    folder = write_dataset(tmp_path / "data", "movi_a")
    before = snapshot(folder)
    assert find_or_fetch("movi_a", source="hub", folder=folder, limit_per_split=1) == folder
    assert snapshot(folder) == before


def test_the_cache_keeps_limits_apart(tmp_path, monkeypatch):
    with serve_hub(monkeypatch, tmp_path) as server:
        server.publish_dataset(write_official_release(tmp_path / "release"))
        folders = [find_or_fetch("movi_a", source="hub", folder=None, limit_per_split=limit) for limit in (1, None)]
    assert [len(open_dataset(folder, split="train").recordings) for folder in folders] == [1, 4]


def test_offline_it_stops_within_seconds_and_says_what_to_run():
    start = time.monotonic()
    with pytest.raises(InputError) as error:
        find_or_fetch("movi_a", source="hub", folder=None, limit_per_split=None)
    assert time.monotonic() - start < 5
    for advice in (
        "rigidformer-jax prepare --dataset movi_a --source procedural --out data",
        "rigidformer-jax prepare --dataset movi_a --source simulate --meshes",
        "--config.data.dir=data",
    ):
        assert advice in str(error.value)


def test_two_processes_at_once_simulate_only_once():
    script = f"""from {find_or_fetch.__module__} import find_or_fetch
print(find_or_fetch("movi_sphere", source="procedural", folder=None, limit_per_split=1))"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    folders, messages = zip(*(process.communicate() for process in processes), strict=True)
    assert folders[0] == folders[1]
    assert "".join(messages).count("Simulating") == 1
    assert open_dataset(folders[0].strip(), split="test").recordings[0].name == "movi_4"
