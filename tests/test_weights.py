import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import rigidformer_jax as rf
from rigidformer_jax.weights import save_weights
from tests import hub_server
from tests.models import converted, tensors_of, write_pth


@pytest.fixture
def path(tmp_path):
    save_weights(converted(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_file_gives_back_the_weights_and_what_they_were_trained_for(path):
    model = rf.load(path, precision="bfloat16")
    np.testing.assert_equal(tensors_of(model), tensors_of(converted()))
    assert (model.strides, model.frame_rate, model.source) == ((1, 5, 10), 240, converted().source)
    assert model.precision == "bfloat16"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, about: about.update(format_version=2), "format version 2 is newer"),
        (lambda tensors, about: about.clear(), "not weights of rigidformer-jax"),
        (lambda tensors, about: about["model"].update(kind="other"), "model.kind is 'other'"),
        (lambda tensors, about: tensors.pop("frequencies"), "tensor frequencies is missing"),
        (lambda tensors, about: tensors.update(extra=np.zeros(1)), "tensor extra is unknown"),
        (lambda tensors, about: tensors.update(frequencies=np.ones(9, np.float32)), r"frequencies is F32 \[9\]"),
        (lambda tensors, about: tensors["frequencies"].fill(np.nan), "tensor frequencies is not finite"),
    ],
)
def test_a_foreign_or_newer_file_is_named(path, change, message):
    tensors = safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        about = json.loads(file.metadata()["rigidformer_jax"])
    change(tensors, about)
    safetensors.numpy.save_file(tensors, path.with_stem("changed"), {"rigidformer_jax": json.dumps(about)})
    with pytest.raises(rf.InputError, match=f"changed.safetensors: .*{message}"):
        rf.load(path.with_stem("changed"))


def test_a_truncated_or_absent_file_is_named(path):
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(rf.InputError, match=r"model\.safetensors: not a complete"):
        rf.load(path)
    with pytest.raises(rf.InputError, match="movi_c: no such file .* compact, movi_a"):
        rf.load("movi_c")


def test_official_weights_are_downloaded_and_converted_once(tmp_path, monkeypatch):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path / "cache"))
    write_pth("small", tmp_path / "official.pth")
    with hub_server.serve_hub(monkeypatch, tmp_path) as server:
        server.publish_weights("movi_a", (tmp_path / "official.pth").read_bytes(), monkeypatch)
        rf.load("movi_a")
    monkeypatch.setattr("torch.load", None)
    with hub_server.offline(monkeypatch, tmp_path):
        np.testing.assert_equal(tensors_of(rf.load("movi_a")), tensors_of(converted()))
