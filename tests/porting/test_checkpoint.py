import zipfile

import numpy as np
import pytest
import torch

import rigidformer_jax as rf
from porting.checkpoint import read_checkpoint
from porting.keys import state_shapes, to_theirs
from rigidformer_jax.errors import InputError
from tests import golden

BIAS = "predictor.fusion_out.bias"


def live(path, weights=None):
    return to_theirs(read_checkpoint(path, weights).model.network.tensors())


@pytest.mark.parametrize(("size", "field"), [("small", "shape_small"), ("full", "shape")])
def test_keys_and_shapes_are_the_authors(size, field):
    assert state_shapes(golden.CONFIGS[size]) == {key: tuple(x[field]) for key, x in golden.state_dict().items()}


def test_prefixes_are_removed_and_every_live_tensor_is_kept(content, save, small_state):
    content["model_state_dict"] = {
        "module." + key.replace("decoder.", "decoder._orig_mod."): x for key, x in content["model_state_dict"].items()
    }
    found = live(save(content))
    assert found.keys() == {key for key, entry in golden.state_dict().items() if entry["live"]}
    assert all(np.array_equal(found[key], small_state[key]) for key in found)


def test_a_training_file_needs_a_choice(content, save, small_state):
    content |= {
        "ema_state_dict": content["model_state_dict"] | {BIAS: torch.ones(3)},
        "optimizer_state_dict": {"state": {0: {"step": torch.tensor(3.0)}}, "param_groups": [{"betas": (0.9, 0.999)}]},
        "scheduler_state_dict": {"last_epoch": 3},
    }
    path = save(content)
    with pytest.raises(InputError, match=f"rigidformer-jax convert {path} OUT.safetensors --weights ema"):
        read_checkpoint(path)
    assert live(path, "ema")[BIAS].tolist() == [1, 1, 1]
    assert np.array_equal(live(path, "raw")[BIAS], small_state[BIAS])


@pytest.mark.parametrize(
    ("extra", "held", "absent"),
    [({"ema_decay": 0.9999}, "ema", "raw"), ({"optimizer_state_dict": {}}, "raw", "ema"), ({}, None, "ema")],
)
def test_a_kind_that_the_file_lacks_is_refused(content, save, extra, held, absent):
    path = save(content | extra)
    read_checkpoint(path, held)
    with pytest.raises(InputError, match=f"no choice of '{absent}'"):
        read_checkpoint(path, absent)


@pytest.mark.parametrize("module", [b"numpy._core", b"numpy.core"])
def test_numpy_scalars_of_either_version_load(content, save, module):
    content |= {"best_val_loss": np.float64(0.25), "epoch": np.int64(3), "others": [np.float32(1), np.True_]}
    content["config"]["model"]["state"]["token_dim"] = np.int32(48)
    path = save(content)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("copy.pth"), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"numpy._core", module))
    assert read_checkpoint(path.with_name("copy.pth")).model.network.config == golden.CONFIGS["small"]


def test_code_in_the_file_is_not_run(content, save, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(InputError, match=r"model\.pth: it holds \S*open, which is not loaded"):
        read_checkpoint(save(content | {"extra": Touch()}))
    assert not (tmp_path / "touched").exists()


def test_half_precision_is_widened_exactly(content, save):
    bias = content["model_state_dict"][BIAS] = content["model_state_dict"][BIAS].bfloat16()
    assert live(save(content))[BIAS].tolist() == bias.tolist()


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (BIAS, None, "is missing"),
        ("predictor.surprise", torch.ones(1), "is unknown"),
        (BIAS, torch.ones(1), r"has shape \[1\], but the config implies \[3\]"),
        (BIAS, torch.tensor([0, torch.nan, 0]), "is not finite"),
        (BIAS, torch.ones(3, dtype=torch.float64), "is torch.float64"),
        (BIAS, [1.0, 2.0, 3.0], "is not a dense tensor"),
        (f"module.{BIAS}", torch.ones(3), "is there twice"),
        ("predictor.self_attentions.1.rope3d.freqs", torch.ones(3), "differs"),
    ],
)
def test_a_bad_tensor_is_named(content, save, key, tensor, message):
    state = content["model_state_dict"] | {key: tensor}
    content["model_state_dict"] = {name: x for name, x in state.items() if x is not None}
    with pytest.raises(InputError, match=rf"model\.pth: .*{key.removeprefix('module.')} {message}"):
        read_checkpoint(save(content))


def test_foreign_and_damaged_files(content, save, tmp_path):
    whole = save(content).read_bytes()
    for name, data in {"cut.pth": whole[: len(whole) // 2], "empty.pth": b"", "text.pth": b"version 1\n"}.items():
        (tmp_path / name).write_bytes(data)
    save(content["model_state_dict"], "bare.pth")
    save(content | {"config": None}, "unconfigured.pth")
    save(content | {"rigidformer_jax": {"frame_rate": -1.0, "source": ""}}, "rate.pth")
    for name, message in {
        **dict.fromkeys(("cut.pth", "empty.pth", "text.pth"), "not a complete torch checkpoint"),
        "bare.pth": "no model_state_dict",
        "unconfigured.pth": "no config",
        "rate.pth": "frame rate",
        "absent.pth": "no such file",
    }.items():
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            read_checkpoint(tmp_path / name)


def test_a_flipped_bit_is_found(content, save, small_state):
    path = save(content)
    data = bytearray(path.read_bytes())
    data[data.index(small_state[BIAS].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"model\.pth: it is damaged"):
        read_checkpoint(path)


def test_a_file_saved_without_checksums_opens(content, save, small_state, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    assert np.array_equal(live(save(content))[BIAS], small_state[BIAS])


def test_unused_tensors_may_be_anything(content, save, small_state):
    spoilt = {
        "anchor_query_proj.weight": torch.full((48, 9), torch.nan),
        "predictor._pen_head.weight": torch.ones(2),
        "decoder.state_norm.weight": torch.ones(48, dtype=torch.float64),
        "shared_obj_encoder.bn1.num_batches_tracked": torch.tensor(7.5),
    }
    content["model_state_dict"] |= spoilt
    del content["model_state_dict"]["anchor_query_proj.bias"]
    model, _, state = read_checkpoint(save(content))
    assert all(np.array_equal(x, small_state[key]) for key, x in to_theirs(model.network.tensors()).items())
    # The author's code still gets every key, and the file's own values where they fit.
    assert {key: x.shape for key, x in state.items()} == state_shapes(golden.CONFIGS["small"])
    assert np.array_equal(state["predictor._pen_head.bias"], small_state["predictor._pen_head.bias"])


def test_frequencies_may_differ_by_the_rounding_of_an_average(content, save, small_state):
    keys = [key for key, entry in golden.state_dict().items() if key.endswith("freqs") and entry["live"]]
    for key, drift in zip(keys, np.linspace(-7.5e-5, 7.5e-5, 16), strict=True):
        content["model_state_dict"][key] *= 1 + drift
    np.testing.assert_allclose(live(save(content))[keys[0]], small_state[keys[0]], rtol=3e-7)
    content["model_state_dict"][keys[-1]] *= 1.002
    with pytest.raises(InputError, match=f"{keys[-1]} differs"):
        read_checkpoint(save(content))


@pytest.mark.parametrize(("held", "absent"), [("ema", "raw"), ("raw", "ema")])
def test_an_export_of_embodichain_loads_and_says_which_weights_it_holds(content, save, small_state, held, absent):
    source = {"format": "embodichain.sl", "author_revision": "160fe08", "num_updates": 5000, "weights": held}
    path = save({key: content[key] for key in ("model_state_dict", "config")} | {"source": source}, "model.pt")
    for weights in (None, held):
        model = rf.load(path, weights=weights)
        assert model.source.startswith(f"the {held} weights")
        assert np.array_equal(to_theirs(model.network.tensors())[BIAS], small_state[BIAS])
    with pytest.raises(InputError, match=f"only {held} weights, so there is no choice of '{absent}'"):
        rf.load(path, weights=absent)


@pytest.mark.parametrize("random_state", [None, np.zeros(624, np.uint32)])
def test_a_training_checkpoint_of_embodichain_is_sent_to_its_export(save, random_state):
    path = save({"signature": {"family": "rigidformer-author-v1"}, "learner": {}, "rng": random_state}, "last.pt")
    with pytest.raises(InputError, match="last.pt: .* EmbodiChain, give the file that its `export` writes"):
        read_checkpoint(path)
