"""The completion network in the form of the author's `completion.pth`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.completion.network import Completion, CompletionConfig
from rigidformer_jax.networks.weights import check_tensors

# The encoder's layers are convolutions of width 1 there.
_LAYERS = {
    **{"encoder.0": "mlp1.0", "encoder.1": "mlp1.2", "encoder.2": "mlp2.0", "encoder.3": "mlp2.2"},
    **{"decoder.0": "dec.0", "decoder.1": "dec.2", "decoder.2": "dec.4"},
}
_KEYS = {
    f"{ours}.{own}": f"{theirs}.{their}"
    for ours, theirs in _LAYERS.items()
    for own, their in (("kernel", "weight"), ("bias", "bias"))
}
# The author's class has no argument for these.
_FIXED = {name: getattr(CompletionConfig, name) for name in ("first_width", "second_width")}


def is_completion(content: object) -> bool:
    return isinstance(content, Mapping) and "state_dict" in content and "net" in content


def completion_entries(config: CompletionConfig) -> dict[str, Any]:
    """What the file holds beside `state_dict`. The author's code passes over `widths`."""
    widths = {name: getattr(config, name) for name in _FIXED}
    net = {"n_out": config.output_points, "latent": config.latent_width}
    return {"net": net, "input_points": config.input_points, "widths": widths}


def completion_state(network: Completion) -> dict[str, np.ndarray]:
    """A narrower decoder gets further units with weights of zero, which leaves its function as it is."""
    if wider := [name for name, width in _FIXED.items() if getattr(network.config, name) > width]:
        raise InputError(f"its {wider[0]} is above {_FIXED[wider[0]]}, which is all that the author's class holds.")
    state, full = {}, Completion.blank(dataclasses.replace(network.config, **_FIXED)).tensors()
    for name, tensor in network.tensors().items():
        padded = np.pad(tensor, [(0, want - have) for want, have in zip(full[name].shape, tensor.shape, strict=True)]).T
        state[_KEYS[name]] = padded[..., None] if name.startswith("encoder") and padded.ndim == 2 else padded
    return state


def completion_of(entries: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> Completion:
    """The inverse of the two above."""
    net = entries["net"]
    if not isinstance(net, Mapping) or net.keys() - {"n_out", "latent"}:
        raise InputError(f"its net is {net!r}, but it may give only n_out and latent.")
    config = CompletionConfig(entries.get("input_points", 256), net.get("n_out", 512), net.get("latent", 512))
    check_tensors(state, {key: x.shape for key, x in completion_state(Completion.blank(config)).items()})
    tensors = {name: state[key].reshape(state[key].shape[:2]).T for name, key in _KEYS.items()}
    match entries.get("widths"):
        case {"first_width": int(first), "second_width": int(second)} if first <= 512 and second <= 1024:
            narrow = dataclasses.replace(config, first_width=first, second_width=second)
            cut = {name: tensors[name][*map(slice, x.shape)] for name, x in Completion.blank(narrow).tensors().items()}
            # The author's code may have trained the further units since.
            if all(np.count_nonzero(cut[name]) == np.count_nonzero(tensors[name]) for name in cut):
                return Completion.of(narrow, cut)
    return Completion.of(config, tensors)
