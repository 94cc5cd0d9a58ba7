import concurrent.futures
import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rigidformer_jax as rf
from porting.checkpoint import as_checkpoint, read_checkpoint
from porting.convert import convert, load_converted
from rigidformer_jax.cli.main import main
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import sha256
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.rigidformer.config import NetworkConfig
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.weights import save
from tests import golden
from tests.models import converted, tensors_of


@settings(max_examples=4)
@given(
    numbers=st.tuples(*[st.integers(1, 4)] * 6),
    strides=st.lists(st.integers(1, 20), min_size=1, max_size=3, unique=True),
    frame_rate=st.sampled_from([29.97, 60.0, 240.0]),
    view=st.sampled_from(["seen", "completed", "full"]),
)
def test_a_round_trip_returns_the_same_file(tmp_path_factory, numbers, strides, frame_rate, view):
    spare, heads, frequencies, *others = numbers
    config = NetworkConfig(heads * 2 * (3 * frequencies + spare), heads, frequencies, *others)
    rng = np.random.default_rng(numbers)
    tensors = {
        name: rng.standard_normal(x.shape, np.float32) for name, x in RigidFormer.blank(config).tensors().items()
    }
    first, there, back = (
        tmp_path_factory.mktemp("trip") / name for name in ("a.safetensors", "b.pth", "c.safetensors")
    )
    save(Model(RigidFormer.of(config, tensors), tuple(strides), frame_rate, "a test", view=view), first)
    convert(first, there)
    convert(there, back)
    assert back.read_bytes() == first.read_bytes()


def test_the_way_back_has_every_key_and_the_live_values(content, save, tmp_path):
    convert(save(content), tmp_path / "ours.safetensors")
    convert(tmp_path / "ours.safetensors", tmp_path / "back.pth")
    back = torch.load(tmp_path / "back.pth", weights_only=True)
    assert back["config"] == content["config"]
    assert back["model_state_dict"].keys() == golden.state_dict().keys()
    for key, entry in golden.state_dict().items():
        found, given = back["model_state_dict"][key], content["model_state_dict"][key]
        assert (found.shape, found.dtype) == (given.shape, given.dtype)
        assert torch.equal(found, given) or not entry["live"]


def test_another_kind_of_network_has_no_torch_form():
    with pytest.raises(InputError, match="compact network, and only the released one"):
        as_checkpoint(rf.load("compact"))


def test_failures_leave_the_folder_as_it_was(content, save, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(content)
    save(content | {"model_state_dict": {}}, "bad.pth")
    (tmp_path / "taken.safetensors").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, message in {
        "model.pth taken.safetensors": "never overwritten",
        "model.pth out.pth": "another kind than the source",
        "compact out.npz": "must end in .pth or .safetensors",
        "compact out.pth": "compact: this is a compact network, and only the released one",
        "./compact out.pth": "no such file or run folder",
        "bad.pth out.safetensors": "and 339 more",
        "taken.safetensors out.pth": "not a complete .safetensors file",
        "taken.safetensors out.pth --weights ema": "no choice",
    }.items():
        assert main(["convert", *arguments.split()]) == 1
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_module_is_the_command(tmp_path):
    command = [sys.executable, "-m", "porting.convert", "a.txt", "b.txt"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot convert a.txt to b.txt")


def test_a_file_is_converted_once_by_its_content(content, save, tmp_path, monkeypatch):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path / "cache"))
    reads, read = [], read_checkpoint
    monkeypatch.setattr("porting.convert.read_checkpoint", lambda *args: reads.append(args) or read(*args))
    path = save(content)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        (source,) = {model.source for model in pool.map(load_converted, [path] * 4)}
    assert load_converted(shutil.copy(path, tmp_path / "copy.pth")).source == source
    assert len(reads) == len(list(tmp_path.rglob("*.safetensors"))) == 1

    averaged = content["model_state_dict"] | {"avp.log_sigma": torch.tensor(7.0)}
    save(content | {"ema_state_dict": averaged})
    sigma = {kind: rf.load(path, weights=kind).network.tensors()["encoder.log_sigma"] for kind in ("ema", "raw")}
    assert sigma == {"ema": 7.0, "raw": content["model_state_dict"]["avp.log_sigma"].item()}
    with pytest.raises(InputError, match="holds both"):
        rf.load(path)


def test_a_file_that_changes_meanwhile_is_not_cached(content, save, tmp_path, monkeypatch):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path / "cache"))
    read = read_checkpoint
    monkeypatch.setattr(
        "porting.convert.read_checkpoint", lambda _, weights: read(save(content | {"epoch": 1}), weights)
    )
    with pytest.raises(InputError, match="changed while"):
        load_converted(save(content))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]])
def test_a_damaged_conversion_is_made_anew(content, save, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path / "cache"))
    path = save(content)
    load_converted(path)
    (cached,) = tmp_path.rglob("*.safetensors")
    whole = cached.read_bytes()
    cached.write_bytes(damage(whole))
    load_converted(path)
    assert cached.read_bytes() == whole


@pytest.mark.parametrize(
    ("settings", "view"),
    [
        ({"enable": True, "max_points": 1024, "completion": "completion.pth"}, "completed"),
        ({"enable": True, "max_points": 1024, "completion": None}, "seen"),
        ({"enable": False, "completion": "completion.pth"}, "full"),
        (None, "full"),
    ],
)
def test_the_view_is_kept_in_both_directions(content, save, tmp_path, settings, view):
    content["config"]["data"]["partial_view"] = settings
    convert(save(content), tmp_path / "ours.safetensors")
    convert(tmp_path / "ours.safetensors", tmp_path / "back.pth")
    assert [rf.load(tmp_path / name).view for name in ("ours.safetensors", "back.pth")] == [view, view]


def test_a_conversion_that_was_cached_without_its_view_is_not_used(content, save, tmp_path, monkeypatch):
    monkeypatch.setenv("RIGIDFORMER_CACHE", str(tmp_path))
    content["config"]["data"]["partial_view"] = {"enable": True}
    path = save(content)
    rf.save(converted(), tmp_path / "converted" / f"{sha256(path)}-only-v1.safetensors")
    assert rf.load(path).view == "seen"


def test_a_name_is_a_source(tmp_path):
    assert main(["convert", "compact", str(tmp_path / "out.safetensors")]) == 0
    np.testing.assert_equal(tensors_of(rf.load(tmp_path / "out.safetensors")), tensors_of(rf.load("compact")))


@pytest.mark.parametrize(("flags", "kind", "name"), [([], "ema", "a.pth"), (["--weights=raw"], "raw", "a.safetensors")])
def test_a_run_folder_is_a_source(tmp_path, monkeypatch, flags, kind, name):
    def read_model(path, weights, network):
        return dataclasses.replace(converted(), source=f"{weights} of {path.name}")

    monkeypatch.setattr("rigidformer_jax.training.run_folder.read_model", read_model)
    (tmp_path / "run").mkdir()
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / name), *flags]) == 0
    model = rf.load(tmp_path / name)
    assert model.source == f"{kind} of run"
    np.testing.assert_equal(tensors_of(model), tensors_of(converted()))
