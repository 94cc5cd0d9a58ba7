"""Turns a network's weights into faster ones for inference. The function stays the same."""

import operator

import jax
from flax import nnx

from rigidformer_jax.backend import FOLDING_OPTIONS, KernelForm, Precision
from rigidformer_jax.networks.layers import Dense
from rigidformer_jax.networks.network import Network
from rigidformer_jax.networks.precision import narrow, stored


def fold(network: Network, precision: Precision, form: KernelForm = "plain") -> Network:
    """Merges BatchNorm and adjacent linear layers, and stores kernels in this form."""
    network = nnx.clone(network)
    network.merge_layers()
    for _, layer in nnx.iter_graph(network):
        if type(layer) is Dense:
            layer.kernel.set_value(stored(layer.kernel.get_value(), precision, form))
            if layer.bias is not None:
                layer.bias.set_value(narrow(layer.bias.get_value(), precision))
    return network


compiled_fold = jax.jit(fold, static_argnums=(1, 2), compiler_options=FOLDING_OPTIONS)


class Folds:
    """Keeps a network's folded forms for as long as it is not edited."""

    def __init__(self) -> None:
        self._weights: list[jax.Array] = []
        self._structure: object = jax.tree.structure([])
        self._forms: dict[tuple[Precision, KernelForm], Network] = {}

    def of(self, network: Network, precision: Precision, form: KernelForm) -> Network:
        weights, structure = jax.tree.flatten(network)
        # An edit replaces a JAX array, but can change a NumPy array in place and leave no sign.
        if not all(isinstance(weight, jax.Array) for weight in weights):
            return compiled_fold(network, precision, form)
        if structure != self._structure or not all(map(operator.is_, weights, self._weights)):
            self._weights, self._structure, self._forms = weights, structure, {}
        if (precision, form) not in self._forms:
            self._forms[precision, form] = compiled_fold(network, precision, form)
        return self._forms[precision, form]
