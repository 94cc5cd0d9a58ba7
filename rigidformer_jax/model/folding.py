"""Turns a network's weights into faster ones for inference. The function stays the same."""

import jax
from flax import nnx

from rigidformer_jax.model.layers import Dense
from rigidformer_jax.model.network import Network
from rigidformer_jax.model.precision import Form, Precision, narrow, stored


def fold(network: Network, precision: Precision, form: Form = "plain") -> Network:
    """Merges BatchNorm and adjacent linear layers, and stores kernels in this form."""
    network = nnx.clone(network)
    network.merge_layers()
    for _, layer in nnx.iter_graph(network):
        if type(layer) is Dense:
            layer.kernel.set_value(stored(layer.kernel.get_value(), precision, form))
            if layer.bias is not None:
                layer.bias.set_value(narrow(layer.bias.get_value(), precision))
    return network


# Folding runs once, so a search for the fastest GPU kernels would cost a minute and gain nothing.
compiled_fold = jax.jit(
    fold, static_argnums=(1, 2), compiler_options={"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
)
