import pytest

from porting.keys import to_ours
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.weights import save
from tests.golden import CONFIGS, recipe_state


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Every test here rolls these out for four steps on the demo's six bodies, so that one program serves all."""
    network = RigidFormer.of(CONFIGS["small"], to_ours(recipe_state("small"), CONFIGS["small"]))
    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    save(Model(network, (1, 5, 10), 240.0, "synthetic"), path)
    return str(path)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def opened(monkeypatch):
    """The pages that a browser was asked for. No real one starts."""
    pages = []
    monkeypatch.setattr("webbrowser.open", pages.append)
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    return pages
