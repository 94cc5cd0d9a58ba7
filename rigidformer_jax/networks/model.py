"""A network with what it was trained for, and its folded forms: faster weights for the same function."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

from rigidformer_jax.backend import FOLDING_OPTIONS, KernelForm, Precision, kernel_form, resolve
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.compact.network import Compact
from rigidformer_jax.networks.layers import Dense
from rigidformer_jax.networks.network import Network
from rigidformer_jax.networks.precision import narrow, stored
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.scene import Scene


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


NETWORKS: Mapping[str, type[Network]] = {network.kind: network for network in (RigidFormer, Compact)}

View = Literal["full", "seen", "completed"]
VIEWS: Mapping[View, str] = {
    "full": "whole shapes",
    "seen": "the points that one depth camera sees",
    "completed": "the points that one depth camera sees, with a predicted hidden side",
}

_STATIC = {"static": True}


def settings_of(network: Network) -> dict[str, Any]:
    """The network's kind and config, as a config's `model` section has them."""
    return {"kind": network.kind, **dataclasses.asdict(network.config)}


def read_settings(settings: Mapping[str, Any]) -> tuple[type[Network], Any]:
    """The class and the config that `settings_of` describes."""
    fields = dict(settings)
    kind = fields.pop("kind", None)
    if kind not in NETWORKS:
        raise InputError(f"model.kind is {kind!r}, but it must be one of {', '.join(NETWORKS)}.")
    types = {field.name: field.type for field in dataclasses.fields(NETWORKS[kind].config_type)}
    for name, value in fields.items():
        if name not in types:
            raise InputError(f"a {kind} network has no setting {name}.")
        if types[name] is int and not (isinstance(value, int) and value > 0):
            raise InputError(f"model.{name} is {value!r}, but it must be a positive whole number.")
    return NETWORKS[kind], NETWORKS[kind].config_type(**fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A network and what it was trained for. It is a pytree whose leaves are the weights.

    Attributes:
        strides: the numbers of frames that a step may take.
        frame_rate: in Hz.
        source: where the weights came from, in words.
        precision: of the matrix multiplications.
        view: what the bodies' points were in training.
    """

    network: Network = dataclasses.field(repr=False)
    strides: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    frame_rate: float = dataclasses.field(metadata=_STATIC)
    source: str = dataclasses.field(metadata=_STATIC)
    precision: Precision = dataclasses.field(default="high", metadata=_STATIC)
    view: View = dataclasses.field(default="full", metadata=_STATIC)

    @functools.cached_property
    def _folds(self) -> Folds:
        return Folds()

    def folded(self, *, bodies: int) -> Network:
        """The network, as it is now, in its fastest form for steps of this many bodies."""
        precision = resolve(self.precision)
        return self._folds.of(self.network, precision, kernel_form(precision, bodies=bodies))

    def trainable(self) -> "Model":
        """True for each parameter, and False for statistics and constants: a `mask` for optax's weight decay."""

        def mark(variable: nnx.Variable) -> nnx.Variable:
            return jax.tree.map(lambda _: isinstance(variable, nnx.Param), variable)

        return jax.tree.map(mark, self, is_leaf=lambda node: isinstance(node, nnx.Variable))

    def check(self, scene: Scene) -> None:
        self.check_view()
        self.check_timing(scene.stride, scene.frame_rate)
        self.network.limits.check_gravity(np.array(scene.gravity))
        self.network.limits.check_floor(scene.floor)
        self.network.check(scene)

    def check_view(self, view: View = "full") -> None:
        """A scene's points are taken for whole shapes, since nothing in them says otherwise."""
        if view != self.view:
            raise InputError(
                f"the weights were trained on {VIEWS[self.view]}, not on {VIEWS[view]}. Choose other weights, or "
                f"overrule this in Python with dataclasses.replace(model, view={view!r})."
            )

    def check_timing(self, stride: int, frame_rate: float) -> None:
        """The time step lives in the weights, so any other would give wrong motion."""
        strides = ", ".join(map(str, self.strides))
        if frame_rate != self.frame_rate:
            raise InputError(
                f"its frame rate is {frame_rate:g} Hz, but the weights were trained for {self.frame_rate:g} Hz. "
                f"Give frames that are a stride of {strides} apart at that rate."
            )
        if stride not in self.strides:
            raise InputError(f"its stride is {stride}, but the weights were trained for {strides}.")
