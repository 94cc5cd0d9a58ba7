"""The author's whole state dict: our tensors, and those that its code loads but never uses."""

from collections.abc import Mapping

import numpy as np

from porting.keys import to_ours, to_theirs
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.rigidformer.config import LAYERS, NetworkConfig
from rigidformer_jax.networks.rigidformer.network import RigidFormer

Shapes = dict[str, tuple[int, ...]]

# Each unused part of a decoder layer, and the used part whose shapes it has.
_TWINS = {
    "state_cross_attn": "obj_self_attn",
    "obs_cross_attn": "obj_self_attn",
    "state_ffn": "obs_ffn",
    "state_norm1": "obj_norm0",
    "state_norm2": "obj_norm0",
    "obs_norm1": "obj_norm0",
}


def state_shapes(config: NetworkConfig) -> Shapes:
    """All 485 keys."""
    live = _live_shapes(config)
    return live | _dead_shapes(live, config.token_width)


def dead_state(config: NetworkConfig) -> dict[str, np.ndarray]:
    """Zeros for the unused tensors."""
    shapes = _dead_shapes(_live_shapes(config), config.token_width)
    return {key: np.zeros(shape, np.int64 if key.endswith("tracked") else np.float32) for key, shape in shapes.items()}


def _live_shapes(config: NetworkConfig) -> Shapes:
    blank = {name: np.broadcast_to(0, tensor.shape) for name, tensor in RigidFormer(config).tensors().items()}
    return {key: tensor.shape for key, tensor in to_theirs(blank).items()}


def _dead_shapes(live: Shapes, width: int) -> Shapes:
    dead: Shapes = {"decoder.state_norm.weight": (width,), "decoder.attn_res_queries.0": (width,)}
    for layer in (f"decoder.layers.{index}." for index in range(LAYERS)):
        for unused, used in _TWINS.items():
            dead |= {key.replace(used, unused): shape for key, shape in live.items() if key.startswith(layer + used)}
    for name, shape in {
        "predictor._pen_obj_proj": (32, width),
        "predictor._pen_state_proj": (32, width),
        "predictor._pen_pos_proj": (16, 3),
        "predictor._pen_head": (1, 80),
        "anchor_query_proj": (width, 9),
    }.items():
        dead |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    dead["predictor._pen_head_norm.weight"] = (80,)
    return dead | {key.replace("running_mean", "num_batches_tracked"): () for key in live if "running_mean" in key}


def state_of(network: RigidFormer) -> dict[str, np.ndarray]:
    """What the author's strict loading asks for."""
    return to_theirs(network.tensors()) | dead_state(network.config)


def network_of(state: Mapping[str, np.ndarray], config: NetworkConfig) -> RigidFormer:
    """Our network. Every used key must be there, in its shape. Unused ones are not looked at, and no other may be."""
    shapes = _live_shapes(config)
    unknown = state.keys() - state_shapes(config).keys()
    for fault, keys in (("missing", shapes.keys() - state.keys()), ("unknown", unknown)):
        if keys:
            others = f", and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise InputError(f"tensor {min(keys)} is {fault}{others}.")
    for key, shape in shapes.items():
        if state[key].shape != shape:
            raise InputError(f"tensor {key} has shape {list(state[key].shape)}, but the config implies {list(shape)}.")
        if not np.isfinite(state[key]).all():
            raise InputError(f"tensor {key} is not finite.")
    return RigidFormer.of(config, to_ours(state, config))
