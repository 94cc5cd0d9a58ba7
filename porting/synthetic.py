"""Reproducible stand-in weights under the author's names, scaled so that every tensor shows in the output."""

import zlib
from collections.abc import Mapping

import numpy as np

from porting.checkpoint import TorchCheckpoint
from porting.keys import network_of, state_shapes
from porting.settings import author_config
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.rigidformer.config import NetworkConfig
from rigidformer_jax.scene.environment import FRAME_RATE

SIZES = {"released": NetworkConfig(), "small": NetworkConfig(48, 2, 3, 40, 20, 120)}
_STRIDES = (1, 5, 10)


def synthetic_checkpoint(config: NetworkConfig, seed: int = 0) -> TorchCheckpoint:
    state = synthetic_state(state_shapes(config), seed)
    model = Model(network_of(state, config), _STRIDES, float(FRAME_RATE), f"synthetic weights, seed {seed}")
    return TorchCheckpoint(model, author_config(config, _STRIDES), state)


def synthetic_state(shapes: Mapping[str, tuple[int, ...]], seed: int = 0) -> dict[str, np.ndarray]:
    """One tensor for each key. Each depends only on the seed, its key and its shape."""
    return {key: _tensor(key, tuple(shape), seed) for key, shape in shapes.items()}


def _tensor(key: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if key.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    u = np.random.RandomState(zlib.crc32(f"{seed}:{key}".encode())).uniform(-1, 1, shape)
    return np.asarray(_scaled(key, np.asarray(u)), np.float32)


def _scaled(key: str, u: np.ndarray) -> np.ndarray:
    unit_gain = np.sqrt(3 / u.shape[1]) if u.ndim > 1 else None
    if key.endswith("rope3d.freqs"):
        return 1.002 * 10 ** np.linspace(0, 1, len(u))
    if "attn_res_queries" in key:
        return np.sqrt(3 / len(u)) * u
    if key.endswith("film_net.0.weight"):
        return u * [0.2, 0.02]
    if "hierarchical_layers" in key and key.endswith(".0.bias"):
        return 0.04 * u
    for ending, (offset, scale) in _VECTORS.items():
        if key.endswith(ending):
            return offset + scale * u
    if unit_gain is None:
        return 1 + 0.3 * u
    if key.endswith("film_net.2.weight"):
        return 0.4 * unit_gain * u
    if key == "predictor.fusion_out.weight":
        return 5e-4 * unit_gain * u
    return 0.12 * unit_gain * u if u.ndim == 3 else unit_gain * u


_VECTORS = {
    "running_mean": (0, 0.03),
    "running_var": (0.01, 0.005),
    "avp.log_sigma": (-1.2, 0.1),
    "decoder.register_tokens": (0, 1.5),
    "predictor.fusion_out.bias": (0, 1e-4),
    ".bias": (0, 0.2),
    "q_norm.weight": (1.3, 0.3),
    "k_norm.weight": (1.3, 0.3),
}
