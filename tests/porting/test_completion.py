import json

import numpy as np
import pytest
import torch

import rigidformer_jax as rf
from porting.convert import convert
from rigidformer_jax.cli.main import main
from rigidformer_jax.networks.completion import network
from rigidformer_jax.networks.completion.complete import predict_surfaces
from tests.views import EYE, untrained

SHAPES = {
    **{"mlp1.0": (64, 3, 1), "mlp1.2": (128, 64, 1), "mlp2.0": (256, 256, 1), "mlp2.2": (512, 256, 1)},
    **{"dec.0": (512, 515), "dec.2": (1024, 512), "dec.4": (1536, 1024)},
}
SEEN = np.random.default_rng(0).normal([1, 2, 2], 0.3, (300, 3))


@pytest.fixture
def released():
    """A file as the author's training script writes it."""
    torch.manual_seed(0)
    state = {f"{key}.weight": torch.randn(shape) / shape[1] ** 0.5 for key, shape in SHAPES.items()}
    state |= {f"{key}.bias": 0.1 * torch.randn(shape[0]) for key, shape in SHAPES.items()}
    return {"state_dict": state, "net": {"n_out": 512, "latent": 512}, "input_points": 256, "epoch": 39, "args": {}}


def by_the_definition(state):
    def two(name, x, last=2):
        for index in range(0, last + 1, 2):
            weight, bias = (state[f"{name}.{index}.{part}"].double().numpy() for part in ("weight", "bias"))
            x = (np.maximum(x, 0) if index else x) @ weight.reshape(weight.shape[:2]).T + bias
        return x

    centre = SEEN.mean(axis=0)
    x = (EYE - centre) * [1, 1, 0] / np.linalg.norm((EYE - centre)[:2])
    axes, distance = np.column_stack([x, np.cross([0, 0, 1], x), [0, 0, 1]]), np.linalg.norm(EYE - centre)
    local = two("mlp1", (SEEN[:256] - centre) @ axes)
    code = two("mlp2", np.hstack([local, np.tile(local.max(axis=0), (256, 1))])).max(axis=0)
    viewpoint = [centre[2], (EYE - centre)[2] / distance, distance / 10]
    return centre + two("dec", np.concatenate([code, viewpoint]), last=4).reshape(-1, 3) @ axes.T


def test_the_authors_file_loads_and_converts_back(released, save, tmp_path):
    model = rf.load(save(released, "completion.pth"))
    assert sum(x.size for x in model.params.values()) == 2_569_856
    surface = predict_surfaces(model.network, [SEEN], EYE[None])[0]
    np.testing.assert_allclose(surface, by_the_definition(released["state_dict"]), atol=1e-5)
    convert(tmp_path / "completion.pth", tmp_path / "ours.safetensors")
    convert(tmp_path / "ours.safetensors", tmp_path / "back.pth")
    back = torch.load(tmp_path / "back.pth")
    torch.testing.assert_close(back["state_dict"], released["state_dict"], rtol=0, atol=0)
    assert (back["net"], back["input_points"]) == (released["net"], 256)


def test_narrow_weights_fill_the_authors_widths_and_come_back_as_they_were(save, tmp_path):
    rf.save(untrained(), tmp_path / "narrow.safetensors")
    convert(tmp_path / "narrow.safetensors", tmp_path / "wide.pth")
    content = torch.load(tmp_path / "wide.pth")
    assert content["state_dict"]["dec.2.weight"].shape == SHAPES["dec.2"]
    surface = predict_surfaces(untrained().network, [SEEN], EYE[None])[0]
    np.testing.assert_allclose(surface, by_the_definition(content["state_dict"]), atol=1e-5)
    convert(tmp_path / "wide.pth", tmp_path / "back.safetensors")
    assert (tmp_path / "back.safetensors").read_bytes() == (tmp_path / "narrow.safetensors").read_bytes()
    content["state_dict"]["dec.2.bias"][-1] = 1
    assert rf.load(save(content)).network.config.second_width == 1024

    rf.save(untrained(first_width=513), tmp_path / "wider.safetensors")
    with pytest.raises(rf.InputError, match="first_width is above 512"):
        convert(tmp_path / "wider.safetensors", tmp_path / "wider.pth")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["state_dict"].pop("dec.4.bias"), "dec.4.bias is missing"),
        (lambda content: content["net"].update(latent=256), "has shape"),
        (lambda content: content["net"].update(depth=3), "only n_out and latent"),
        (lambda content: content.update(input_points="all"), "positive whole number"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(released, save, change, message):
    change(released)
    with pytest.raises(rf.InputError, match=message):
        rf.load(save(released))


@pytest.mark.parity
@pytest.mark.parametrize("fault", [False, True])
def test_parity_passes_and_finds_a_planted_fault(checkout, released, save, tmp_path, monkeypatch, fault):
    if fault:
        monkeypatch.setattr(network.ViewFrames, "to_world", lambda self, points: points @ self.axes + self.origin)
    flags = ["--reference", checkout, "--weights", save(released), "--out", tmp_path / "report.json"]
    assert main(["parity", *map(str, flags)]) == fault
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert [row["name"] for row in rows if row["verdict"] != "ok"] == ["surface"] * fault
