"""The author's config: which of its settings we implement, and one that describes our network."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flax.traverse_util import unflatten_dict

from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.model import View
from rigidformer_jax.networks.rigidformer.config import LAYERS, LEVELS, REGISTERS, NetworkConfig

# The value that we implement, and the one that the author's code takes when the key is absent.
_REQUIRED: dict[str, tuple[Any, Any]] = {
    "data.multi_object": (True, False),
    "data.anchor_k": (4, None),
    "data.anchor_fps_start": ("centroid_farthest", "index0"),
    "data.fps_order": (True, False),
    "model.no_global_state": (True, False),
    "model.if_penetration": (False, False),
    "model.if_phys_param": (True, False),
    "model.if_time_step": (True, False),
    "model.film_conditioning": (True, False),
    "model.ref_pose_object_centered": (True, False),
    "model.rope_interleaved_pairing": (True, False),
    "model.rope_center_positions": (True, False),
    "model.avp.enable": (True, False),
    "model.encoder.use_batch_norm": (True, True),
    "model.encoder.use_stn": (False, False),
    "model.encoder.feature_transform": (False, False),
    "model.encoder.pooling_type": ("hierarchical", "max"),
    "model.encoder.num_hierarchical_levels": (LEVELS, 2),
    "model.encoder.masked_pooling": (True, False),
    "model.encoder.hierarchical_subsets": (True, False),
    "model.encoder.subset_small_objects": ("fraction", "all_below_8"),
    "model.decoder.num_layers": (LAYERS, 12),
    "model.decoder.rope_set_aggregation": (True, False),
    "model.decoder.use_self_attention": (False, False),
    "model.decoder.objects_self_attention": (True, False),
    "model.decoder.film_conditioning": (True, False),
    "model.decoder.gated_attention.enable": (True, False),
    "model.decoder.gated_attention.type": ("elementwise", "elementwise"),
    "model.decoder.block_attn_res.enable": (True, False),
    "model.decoder.block_attn_res.final_aggregate": (True, False),
    "model.predictor.rmsnorm_eps": ("training_dtype", "default"),
    "model.predictor.output_dim": (3, None),
    "model.predictor.use_ref_pose": (True, True),
    "model.predictor.norm_type": ("rms_norm", "layer_norm"),
    "model.predictor.qk_norm": (True, False),
    "model.predictor.cross_object_attention": (True, False),
    "model.predictor.cross_object_kv": (True, False),
    "model.transform.method": ("kabsch", "kabsch"),
    "model.intersection_handling.enable": (True, False),
    "model.intersection_handling.ground.enable": (True, True),
    "model.intersection_handling.ground.z": (0.0, 0.0),
    "model.intersection_handling.ground.buffer": (-0.01, 0.005),
    "model.intersection_handling.object.enable": (False, False),
}
# Required too, but never written: the released configs leave them out, and the author's check compares key by key.
_DEFAULTED = {
    "data.center_scene_by_t0": False,
    "model.encoder.height_input": False,
    "model.decoder.pe_type": "arope",
    "model.decoder.use_learnable_pe": False,
    "model.predictor.use_rope": True,
    "model.predictor.layer_indices": [0, 1, 2, LAYERS],
}
_SIZES = "data.object_scale_file"
_BLOCK = "model.decoder.block_attn_res.block_size"
_STRIDES = "data.random_step_size"
_VIEW = "data.partial_view"
# Where the author's configs expect the completion network.
_COMPLETION = "checkpoints/completion/completion.pth"


def _free(config: NetworkConfig) -> dict[str, dict[str, Any]]:
    """The widths, and the released values of the `model` settings that leave inference as it is."""
    token, point, usual = config.token_width, config.point_width, 5 * config.token_width // 2
    return {
        "": {"if KV-caching": False, "if_directional_distance": False, "kabsch_reference": "fixed", "knn_packed": True},
        "state.": {"token_dim": token},
        "avp.": {"output_dim": config.anchor_width, "init_sigma": 0.1},
        "encoder.": {
            **{"backbone_dim": point, "input_dim": 12, "hidden_dims": [point, point], "output_dim": token},
            **{"fusion_hidden_dim": point, "feature_transform_dim": 64, "freeze_bn_stats": False},
            **{"packed": True, "packed_pooling": "segment"},
        },
        "decoder.": {
            "feedforward_dim": None if config.feedforward_width == usual else config.feedforward_width,
            **{"rope_dim": 6 * config.rope_frequencies, "dim_per_coord_3d": 2 * config.rope_frequencies},
            **{"num_heads": config.heads, "hidden_dim": token, "dim_per_coord_multi": 8, "dropout": 0.1},
            **{"state_update_enabled": False, "return_all_layers": True, "num_register_tokens": REGISTERS},
            **{"activation": "swiglu", "norm_type": "rms_norm", "qk_norm": True, "gated_attention.if_debug": False},
            **{"cross_attention.enable": True, "cross_attention.num_heads": 6, "block_attn_res.block_size": LAYERS},
        },
        "predictor.": {
            **{"input_dim": 15 + config.anchor_width, "hidden_dims": [token, token // 3]},
            **{"dropout": 0.1, "fp32_output": True},
        },
        "transform.": {"if_roma": True},
        "integrator.": {"type": "improved_verlet", "use_damping": False, "damping_factor": -100},
        "intersection_handling.": {"after_kabsch_loss": "rigid", "object.buffer": 0.005},
        "exp1.": {"output_type": "raw_acceleration"},
    }


def author_config(network_config: NetworkConfig, strides: Sequence[int], view: View = "full") -> dict[str, Any]:
    """The `model` section, and the `data` settings that belong to the weights, as the author's code reads them."""
    flat = {key: value for key, (value, _) in _REQUIRED.items()}
    for section, values in _free(network_config).items():
        flat |= {f"model.{section}{key}": value for key, value in values.items()}
    # Of the sizes file, the author's check asks only whether there is one.
    flat |= {_SIZES: "object_scales.json", f"{_STRIDES}.enable": True, f"{_STRIDES}.step_sizes": list(strides)}
    if view != "full":
        flat |= {f"{_VIEW}.enable": True, f"{_VIEW}.completion": _COMPLETION if view == "completed" else None}
    return unflatten_dict(flat, sep=".")


def read_config(config: Mapping[str, Any]) -> tuple[NetworkConfig, tuple[int, ...]]:
    """The widths and the trained strides. Any setting that asks for another function than ours is an error."""
    flat = dict(_leaves(config))
    flat.setdefault("model.if_penetration", flat.get("model.if_directional_distance", False))
    for key, (value, default) in (_REQUIRED | {key: (value, value) for key, value in _DEFAULTED.items()}).items():
        _expect(flat, key, value, default)
    if not flat.get(_SIZES):
        raise InputError(f"{_SIZES} is not set, but only weights trained on bodies of their true size are supported.")
    if _count(flat, _BLOCK, LAYERS) < LAYERS:
        raise InputError(f"{_BLOCK} is {flat[_BLOCK]}, but only {LAYERS} or more is implemented.")
    network = _widths(flat)
    known = {*dict(_leaves(author_config(network, ()))), *_DEFAULTED, "model.predictor.num_heads"}
    if unknown := sorted(key for key in flat if key.startswith("model.") and key not in known):
        logging.getLogger(__name__).warning(
            "warning: ignoring %s, which no released config has. `rigidformer-jax parity` shows whether it matters.",
            ", ".join(unknown),
        )
    return network, _strides(flat)


def read_view(config: Mapping[str, Any]) -> View:
    """What the bodies' points were in training."""
    flat = dict(_leaves(config))
    if not flat.get(f"{_VIEW}.enable"):
        return "full"
    return "completed" if flat.get(f"{_VIEW}.completion") else "seen"


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value.tolist() if hasattr(value, "tolist") else value


def _expect(flat: Mapping[str, Any], key: str, value: Any, default: Any) -> None:
    # A null stands for the default, except that the author's switches read it as false.
    found = flat.get(key, default)
    if found is None and key in flat:
        found = False if isinstance(value, bool) else default
    if found != value:
        said = repr(flat[key]) if key in flat else f"absent, which the author's code takes as {default!r}"
        raise InputError(f"{key} is {said}, but only {value!r} is implemented.")


def _count(flat: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = flat.get(key, default)
    if type(value) is not int or value < 1:
        raise InputError(f"{key} is {repr(value) if key in flat else 'absent'}, but must be a positive whole number.")
    return value


def _widths(flat: Mapping[str, Any]) -> NetworkConfig:
    token, heads = _count(flat, "model.state.token_dim", 768), _count(flat, "model.decoder.num_heads")
    frequencies = _count(flat, "model.decoder.dim_per_coord_3d") // 2
    _expect(flat, "model.decoder.dim_per_coord_3d", 2 * frequencies, None)
    _expect(flat, "model.decoder.rope_dim", 6 * frequencies, None)
    _expect(flat, "model.predictor.num_heads", heads, heads)
    hidden = flat.get("model.predictor.hidden_dims")
    if not isinstance(hidden, list | tuple) or list(hidden[:1]) != [token]:
        raise InputError(f"model.predictor.hidden_dims is {hidden!r}, but it must start with the token width, {token}.")
    key = "model.decoder.feedforward_dim"
    feedforward = 5 * token // 2 if flat.get(key, 0) is None else _count(flat, key, 3072)
    point, anchor = _count(flat, "model.encoder.backbone_dim"), _count(flat, "model.avp.output_dim", 256)
    return NetworkConfig(token, heads, frequencies, point, anchor, feedforward)


def _strides(flat: Mapping[str, Any]) -> tuple[int, ...]:
    if not flat.get(f"{_STRIDES}.enable"):
        return (_count(flat, "data.skip_step_size", 1),)
    key = f"{_STRIDES}.step_sizes"
    strides = flat.get(key)
    if not isinstance(strides, list | tuple) or not strides:
        raise InputError(f"{key} is {strides!r}, but it must list the strides that the weights were trained for.")
    return tuple(_count(dict(_leaves({key: stride})), key) for stride in strides)
