import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from porting.settings import author_config, read_config
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.rigidformer.config import NetworkConfig
from tests import golden

ABSENT = object()


def released_with(key, value):
    config = section = author_config(NetworkConfig(), (1, 5, 10))
    *parents, leaf = key.split(".")
    for parent in parents:
        section = section[parent]
    if value is ABSENT:
        del section[leaf]
    else:
        section[leaf] = value
    return config


@pytest.mark.parametrize(("size", "name"), [("full", "author_config"), ("small", "author_config_small")])
def test_the_authors_config_is_read_and_rebuilt(reference_data, size, name):
    theirs = json.loads((reference_data / "golden" / f"{name}.json").read_text())
    assert read_config(theirs) == (golden.CONFIGS[size], (1, 5, 10))
    assert author_config(golden.CONFIGS[size], (1, 5, 10))["model"] == theirs["model"]


@given(st.tuples(*[st.integers(1, 300)] * 6), st.lists(st.integers(1, 99), min_size=1, max_size=4))
def test_any_widths_and_strides_come_back(numbers, strides):
    spare, heads, frequencies, *others = numbers
    config = NetworkConfig(heads * 2 * (3 * frequencies + spare), heads, frequencies, *others)
    assert read_config(author_config(config, strides)) == (config, tuple(strides))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.ref_pose_object_centered", ABSENT),
        ("model.rope_interleaved_pairing", False),
        ("model.rope_center_positions", None),
        ("model.if_penetration", True),
        ("model.encoder.masked_pooling", ABSENT),
        ("model.encoder.hierarchical_subsets", False),
        ("model.encoder.subset_small_objects", ABSENT),
        ("model.encoder.height_input", True),
        ("model.encoder.backbone_dim", "wide"),
        ("model.decoder.block_attn_res.final_aggregate", ABSENT),
        ("model.decoder.block_attn_res.block_size", 2),
        ("model.decoder.pe_type", "obb"),
        ("model.decoder.num_layers", 6),
        ("model.decoder.rope_dim", 48),
        ("model.predictor.rmsnorm_eps", ABSENT),
        ("model.predictor.qk_norm", False),
        ("model.predictor.cross_object_kv", ABSENT),
        ("model.predictor.layer_indices", [0, 2, 3, 4]),
        ("model.predictor.num_heads", 8),
        ("model.predictor.hidden_dims", [512, 256]),
        ("model.predictor.use_rope", None),
        ("model.intersection_handling.enable", ABSENT),
        ("model.intersection_handling.ground.enable", False),
        ("model.intersection_handling.ground.z", 1.0),
        ("model.intersection_handling.ground.buffer", ABSENT),
        ("model.intersection_handling.object.enable", True),
        ("data.center_scene_by_t0", True),
        ("data.anchor_k", 8),
        ("data.anchor_fps_start", ABSENT),
        ("data.fps_order", ABSENT),
        ("data.object_scale_file", None),
        ("data.random_step_size.step_sizes", [1, 2.5]),
    ],
)
def test_another_function_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=re.escape(key)):
        read_config(released_with(key, value))


def test_penetration_follows_its_older_name_only_when_absent():
    config = released_with("model.if_directional_distance", True)
    read_config(config)
    del config["model"]["if_penetration"]
    with pytest.raises(InputError, match="if_penetration"):
        read_config(config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.knn_packed", False),
        ("model.kabsch_reference", ABSENT),
        ("model.integrator", ABSENT),
        ("model.decoder.dropout", 0.3),
        ("model.decoder.block_attn_res.block_size", 8),
        ("model.predictor.layer_indices", None),
        ("model.intersection_handling.ground.z", ABSENT),
    ],
)
def test_harmless_differences_are_accepted(key, value, caplog):
    assert read_config(released_with(key, value)) == (NetworkConfig(), (1, 5, 10))
    assert not caplog.text


def test_an_unknown_setting_is_named(caplog):
    read_config(released_with("model.decoder.novelty", 1))
    assert "model.decoder.novelty" in caplog.text


def test_one_fixed_stride():
    config = released_with("data.random_step_size.enable", False)
    assert read_config(config)[1] == (1,)
    config["data"]["skip_step_size"] = 5
    assert read_config(config)[1] == (5,)
