import json

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rigidformer_jax as rf
from rigidformer_jax.networks.weights import save
from tests import hub_server
from tests.models import converted, tensors_of, write_pth


@pytest.fixture
def path(tmp_path):
    save(converted(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewritten(path, change=lambda tensors, about: None, without=()):
    tensors = safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        about = {key: x for key, x in json.loads(file.metadata()["rigidformer_jax"]).items() if key not in without}
    change(tensors, about)
    safetensors.numpy.save_file(tensors, path.with_stem("changed"), {"rigidformer_jax": json.dumps(about)})
    return path.with_stem("changed")


def test_a_file_gives_back_the_weights_and_what_they_were_trained_for(path):
    model = rf.load(path, precision="bfloat16")
    np.testing.assert_equal(tensors_of(model), tensors_of(converted()))
    assert (model.strides, model.frame_rate, model.source) == ((1, 5, 10), 240, converted().source)
    assert model.precision == "bfloat16"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, about: about.update(format_version=3), "format version 3 is newer"),
        (lambda tensors, about: about.update(scale={"length": 0}), "must have positive factors"),
        (lambda tensors, about: about.clear(), "not weights of rigidformer-jax"),
        (lambda tensors, about: about["model"].update(kind="other"), "model.kind is 'other'"),
        (lambda tensors, about: about.update(view="half"), "its view is 'half'"),
        (lambda tensors, about: tensors.pop("frequencies"), "tensor frequencies is missing"),
        (lambda tensors, about: tensors.update(extra=np.zeros(1, np.float32)), "tensor extra is unknown"),
        (lambda tensors, about: tensors.update(frequencies=np.ones(9, np.float32)), r"frequencies has shape \[9\]"),
        (lambda tensors, about: tensors.update(frequencies=np.ones(3)), "tensor frequencies is F64"),
        (lambda tensors, about: tensors["frequencies"].fill(np.nan), "tensor frequencies is not finite"),
    ],
)
def test_a_foreign_or_newer_file_is_named(path, change, message):
    with pytest.raises(rf.InputError, match=f"changed.safetensors: .*{message}"):
        rf.load(rewritten(path, change, without=["crc32"]))


def test_a_file_without_a_checksum_or_a_view_opens(path):
    model = rf.load(rewritten(path, without=["crc32", "view"]))
    assert model.view == "full"
    np.testing.assert_equal(tensors_of(model), tensors_of(converted()))


def swap(tensors, _):
    first, second = (f"encoder.trunk_norm.{index}.gain" for index in (0, 1))
    tensors[first], tensors[second] = tensors[second], tensors[first]


@pytest.mark.parametrize(
    "change",
    [swap, lambda _, about: about.update(frame_rate=241.0), lambda _, about: about["model"].update(heads=1)],
    ids=["tensors swapped", "frame rate", "a setting"],
)
def test_the_checksum_covers_names_and_metadata(path, change):
    with pytest.raises(rf.InputError, match="changed.safetensors: it is damaged"):
        rf.load(rewritten(path, change))


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), part=st.sampled_from(["about", "header", "all"]))
def test_no_flipped_bit_gives_other_weights(path, place, bit, part):
    content = bytearray(path.read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    content[int(place * {"about": content.index(b"crc32") + 20, "header": header, "all": len(content)}[part])] ^= (
        1 << bit
    )
    path.with_stem("flipped").write_bytes(content)
    try:
        model = rf.load(path.with_stem("flipped"), precision="highest")
    except rf.InputError as error:
        assert "flipped.safetensors: " in str(error)
    else:
        assert jax.tree.structure(model) == jax.tree.structure(converted())
        np.testing.assert_equal(tensors_of(model), tensors_of(converted()))


def test_a_truncated_or_absent_file_is_named(path):
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(rf.InputError, match=r"model\.safetensors: not a complete"):
        rf.load(path)
    with pytest.raises(rf.InputError, match="movi_c: no such file .* compact, .*movi_a"):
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
