import pytest

from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import available_splits
from tests.hub_server import serve_hub
from tests.recordings import write_official_release


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve_hub(monkeypatch, tmp_path) as server:
        yield server


@pytest.mark.parametrize("assets", ["data", "weights", "all"])
def test_downloads_the_assets_asked_for_into_data(server, tmp_path, monkeypatch, capsys, assets):
    server.publish_dataset(write_official_release(tmp_path / "release"))
    server.publish_weights("movi_a", b"weights", monkeypatch)
    assert main(["prepare", "--dataset", "movi_a", "--assets", assets]) == 0
    assert bool(available_splits("data", "movi_a")) == (assets != "weights")
    assert ("a subset). Scenes: 4 train, 4 validation, 4 test" in capsys.readouterr().out) == (assets != "weights")
    assert ("rigidformer_movia.pth" in server.downloads) == (assets != "data")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--source simulate", "needs --meshes"),
        ("--meshes somewhere", "only for --source simulate"),
        ("--source procedural --limit-per-split 0", "at least 1"),
        ("--local-files-only", "--source procedural"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_folder(server, tmp_path, capsys, flags, cause):
    assert main(["prepare", "--dataset", "movi_a", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "data").exists()
