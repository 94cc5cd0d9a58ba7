"""Turns a network's weights into faster ones for inference. The function stays the same."""

import functools

import jax
from flax import nnx

from rigidformer_jax.model.layers import Dense
from rigidformer_jax.model.network import Network
from rigidformer_jax.model.precision import Precision, stored


@functools.partial(jax.jit, static_argnames="precision")
def fold(network: Network, precision: Precision) -> Network:
    """Merges BatchNorm and adjacent linear layers, and stores kernels in the form that `precision` multiplies."""
    network = nnx.clone(network)
    network.merge_layers()
    for _, layer in nnx.iter_graph(network):
        if type(layer) is Dense:
            layer.kernel.set_value(stored(layer.kernel.get_value(), precision))
    return network
