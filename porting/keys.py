"""The author's state dict: which of our tensors each of its keys holds, and the keys that its code never uses."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.rigidformer.config import LAYERS, LEVELS, SCALES, NetworkConfig
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.weights import check_tensors

Form = Literal["same", "linear", "conv", "batched"]
Columns = tuple[int, int, int]  # from and to which of how many equal parts of our last axis
Shapes = dict[str, tuple[int, ...]]

# An average with decay 0.9999 can pile up 10,000 roundings of float32, each up to 6e-8 of the value.
_AVERAGING_ERROR = 6e-4


class Key(NamedTuple):
    """One of the author's tensors, and the part of one of ours that holds it."""

    theirs: str
    ours: str
    form: Form = "same"
    stack: int | None = None  # its index along our first axis
    columns: Columns = (0, 1, 1)

    def part(self, ours: np.ndarray) -> np.ndarray:
        """A view of that part, in the author's shape."""
        part = ours if self.stack is None else ours[self.stack]
        first, last, parts = self.columns
        if parts > 1:
            part = part[..., first * part.shape[-1] // parts : last * part.shape[-1] // parts]
        if self.form in ("linear", "conv"):
            part = part.T
        return part[..., None] if self.form == "conv" else part[None] if self.form == "batched" else part


def _dense(theirs: str, ours: str, form: Form = "linear", **where: Any) -> Iterator[Key]:
    yield Key(f"{theirs}.weight", f"{ours}.kernel", form, **where)
    yield Key(f"{theirs}.bias", f"{ours}.bias", **where)


def _pair(value: str, gate: str, ours: str) -> Iterator[Key]:
    yield from _dense(value, ours, columns=(0, 1, 2))
    yield from _dense(gate, ours, columns=(1, 2, 2))


def _norm(theirs: str, ours: str, stack: int | None = None) -> Iterator[Key]:
    yield Key(f"{theirs}.weight", f"{ours}.gain", stack=stack)


def _batch_norm(theirs: str, ours: str) -> Iterator[Key]:
    names = {"weight": "gain", "bias": "bias", "running_mean": "mean", "running_var": "variance"}
    for their_name, name in names.items():
        yield Key(f"{theirs}.{their_name}", f"{ours}.{name}")


def _film(theirs: str, ours: str) -> Iterator[Key]:
    yield from _dense(f"{theirs}.film_net.0", f"{ours}.hidden")
    yield from _dense(f"{theirs}.film_net.2", f"{ours}.out")


_SELF = {
    "q_proj": ("query_gate_key_value", (0, 2, 4)),
    "k_proj": ("query_gate_key_value", (2, 3, 4)),
    "v_proj": ("query_gate_key_value", (3, 4, 4)),
}
_CROSS = {"q_proj": ("query_gate", (0, 1, 1)), "k_proj": ("key_value", (0, 1, 2)), "v_proj": ("key_value", (1, 2, 2))}


def _attention(
    theirs: str, ours: str, projections: Mapping[str, tuple[str, Columns]], stack: int | None = None
) -> Iterator[Key]:
    for their_name, (name, columns) in projections.items():
        yield from _dense(f"{theirs}.{their_name}", f"{ours}.{name}", stack=stack, columns=columns)
    yield from _dense(f"{theirs}.out_proj", f"{ours}.out", stack=stack)
    yield from _norm(f"{theirs}.q_norm", f"{ours}.query_norm", stack)
    yield from _norm(f"{theirs}.k_norm", f"{ours}.key_norm", stack)
    yield Key(f"{theirs}.rope3d.freqs", "frequencies")


def _encoder() -> Iterator[Key]:
    theirs = "shared_obj_encoder"
    for i in range(4):
        yield Key(f"{theirs}.conv{i + 1}.weight", f"encoder.trunk_dense.{i}.kernel", "conv")
        yield from _batch_norm(f"{theirs}.bn{i + 1}", f"encoder.trunk_norm.{i}")
    yield Key(f"{theirs}.conv5.weight", "encoder.wide.dense.kernel", "conv")
    yield from _batch_norm(f"{theirs}.bn5", "encoder.wide.norm")
    for i in range(LEVELS):
        yield from _dense(f"{theirs}.hierarchical_layers.{i}.0", f"encoder.wide.level_dense.{i}", "conv")
        yield from _batch_norm(f"{theirs}.hierarchical_layers.{i}.1", f"encoder.wide.level_norm.{i}")
    yield from _dense(f"{theirs}.hierarchical_proj.0", "encoder.pooled_hidden")
    yield from _dense(f"{theirs}.hierarchical_proj.3", "encoder.latent")
    yield from _dense("obj_feature_proj", "encoder.token")
    yield from _film("encoder_film", "encoder.film")
    yield Key("avp.log_sigma", "encoder.log_sigma")
    yield from _dense("avp.proj.0", "encoder.anchor_hidden")
    yield from _dense("avp.proj.2", "encoder.anchor_out")


def _decoder() -> Iterator[Key]:
    yield Key("decoder.register_tokens", "decoder.registers", "batched")
    for i in range(LAYERS):
        layer = f"decoder.layers.{i}"
        yield from _norm(f"{layer}.obj_norm0", f"{layer}.attention_norm")
        yield from _attention(f"{layer}.obj_self_attn", f"{layer}.attention", _SELF)
        yield from _film(f"{layer}.layer_film", f"{layer}.film")
        yield from _norm(f"{layer}.obs_norm2", f"{layer}.feedforward_norm")
        yield from _pair(f"{layer}.obs_ffn.fc1", f"{layer}.obs_ffn.fc1_gate", f"{layer}.value_gate")
        yield from _dense(f"{layer}.obs_ffn.fc2", f"{layer}.out")
    for i in range(1, LAYERS):
        yield Key(f"decoder.attn_res_queries.{i}", "decoder.mix_queries", stack=i - 1)
    yield from _norm("decoder.attn_res_key_norm", "decoder.mix_norm")
    yield from _norm("decoder.obs_norm", "decoder.out_norm")


_SCALE_NORMS = {
    "kv_in_norms": "memory_norm",
    "query_in_norms": "to_bodies_in",
    "post_attn_norms": "to_bodies_out",
    "self_attn_in_norms": "within_body_in",
    "self_attn_post_norms": "within_body_out",
    "cross_obj_in_norms": "to_anchors_in",
    "cross_obj_post_norms": "to_anchors_out",
}


def _predictor() -> Iterator[Key]:
    yield from _dense("predictor.query_proj", "predictor.query")
    for i in range(SCALES):
        yield from _dense(f"predictor.scale_projections.{i}", "predictor.scales.memory", stack=i)
        yield from _attention(f"predictor.cross_attentions.{i}", "predictor.scales.to_bodies", _CROSS, i)
        yield from _attention(f"predictor.self_attentions.{i}", "predictor.scales.within_body", _SELF, i)
        yield from _attention(f"predictor.cross_obj_self_attentions.{i}", "predictor.scales.to_anchors", _SELF, i)
        for theirs, ours in _SCALE_NORMS.items():
            yield from _norm(f"predictor.{theirs}.{i}", f"predictor.scales.{ours}", i)
    yield from _dense("predictor.ref_pose_proj", "predictor.reference")
    yield from _norm("predictor.fusion_norm1", "predictor.fusion_norm")
    yield from _pair("predictor.fusion_w1", "predictor.fusion_g1", "predictor.fusion")
    yield from _norm("predictor.fusion_norm2", "predictor.hidden_norm")
    yield from _pair("predictor.fusion_w2", "predictor.fusion_g2", "predictor.hidden")
    yield from _dense("predictor.fusion_out", "predictor.out")


KEYS = (*_encoder(), *_decoder(), *_predictor())


def to_theirs(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Our tensors, or some of them, under the author's names and in the author's shapes."""
    arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    return {key.theirs: key.part(arrays[key.ours]) for key in KEYS if key.ours in arrays}


def to_ours(state: Mapping[str, np.ndarray], config: NetworkConfig) -> dict[str, np.ndarray]:
    """The author's used tensors as ours. All must be there, in their shapes."""
    tensors = {name: np.zeros(tensor.shape, np.float32) for name, tensor in RigidFormer.blank(config).tensors().items()}
    for key in KEYS:
        key.part(tensors[key.ours])[...] = state[key.theirs]
    # Only the rotary frequencies are stored many times in the author's file and once in ours.
    copies = {key.theirs: state[key.theirs] for key in KEYS if key.ours == "frequencies"}
    tensors["frequencies"] = np.median(list(copies.values()), axis=0)
    for name, copy in copies.items():
        if not np.allclose(copy, tensors["frequencies"], rtol=_AVERAGING_ERROR, atol=0):
            raise InputError(f"{name} differs from the other blocks', but all must share their frequencies.")
    return tensors


# Each unused part of a decoder layer, and the used part whose shapes it has.
_SAME_SHAPES = {
    "state_cross_attn": "obj_self_attn",
    "obs_cross_attn": "obj_self_attn",
    "state_ffn": "obs_ffn",
    "state_norm1": "obj_norm0",
    "state_norm2": "obj_norm0",
    "obs_norm1": "obj_norm0",
}


def state_shapes(config: NetworkConfig) -> Shapes:
    """All 485 keys."""
    used = _used_shapes(config)
    return used | _unused_shapes(used, config.token_width)


def unused_state(config: NetworkConfig) -> dict[str, np.ndarray]:
    """Zeros for the unused tensors."""
    shapes = _unused_shapes(_used_shapes(config), config.token_width)
    return {key: np.zeros(shape, np.int64 if key.endswith("tracked") else np.float32) for key, shape in shapes.items()}


def _used_shapes(config: NetworkConfig) -> Shapes:
    blank = {name: np.broadcast_to(0, tensor.shape) for name, tensor in RigidFormer.blank(config).tensors().items()}
    return {key: tensor.shape for key, tensor in to_theirs(blank).items()}


def _unused_shapes(used: Shapes, width: int) -> Shapes:
    unused: Shapes = {"decoder.state_norm.weight": (width,), "decoder.attn_res_queries.0": (width,)}
    for layer, (copy, original) in itertools.product(range(LAYERS), _SAME_SHAPES.items()):
        prefix = f"decoder.layers.{layer}.{original}"
        unused |= {key.replace(original, copy): shape for key, shape in used.items() if key.startswith(prefix)}
    for name, shape in {
        "predictor._pen_obj_proj": (32, width),
        "predictor._pen_state_proj": (32, width),
        "predictor._pen_pos_proj": (16, 3),
        "predictor._pen_head": (1, 80),
        "anchor_query_proj": (width, 9),
    }.items():
        unused |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    unused["predictor._pen_head_norm.weight"] = (80,)
    return unused | {key.replace("running_mean", "num_batches_tracked"): () for key in used if "running_mean" in key}


def state_of(network: RigidFormer) -> dict[str, np.ndarray]:
    """What the author's strict loading asks for."""
    return to_theirs(network.tensors()) | unused_state(network.config)


def network_of(state: Mapping[str, np.ndarray], config: NetworkConfig) -> RigidFormer:
    """Our network. Every used key must be there, in its shape. Unused ones are not looked at, and no other may be."""
    used = _used_shapes(config)
    unused = _unused_shapes(used, config.token_width)
    check_tensors({key: tensor for key, tensor in state.items() if key not in unused}, used)
    return RigidFormer.of(config, to_ours(state, config))
