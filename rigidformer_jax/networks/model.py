"""A network with what it was trained for, and its folded forms: faster weights for the same function."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx, struct
from jaxtyping import Array

from rigidformer_jax.backend import (
    UNTUNED,
    CompilerOptions,
    KernelForm,
    Precision,
    are_placed,
    kernel_form,
    quick_options,
    resolve,
    with_callers_settings,
)
from rigidformer_jax.errors import InputError, check_model_size, import_named
from rigidformer_jax.networks.compact.network import Compact
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.hybrid.network import Hybrid
from rigidformer_jax.networks.layers import Dense
from rigidformer_jax.networks.network import Mode, Network, Tensors
from rigidformer_jax.networks.precision import narrow, stored
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.scene import Scene


class Flat(struct.PyTreeNode):
    """A network as a list of arrays, which is much cheaper to pass through JAX's transformations."""

    leaves: list[Array]
    structure: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, network: Network) -> "Flat":
        return cls(*jax.tree.flatten(network))

    def unflatten(self) -> Network:
        return jax.tree.unflatten(self.structure, self.leaves)


def fold(flat: Flat, precision: Precision, form: KernelForm = "plain") -> Flat:
    """Merges BatchNorm and adjacent linear layers, and stores kernels in this form."""
    network = flat.unflatten().frozen()
    network.merge_layers()
    for _, layer in nnx.iter_graph(network):
        if type(layer) is Dense:
            layer.kernel.set_value(stored(layer.kernel.get_value(), precision, form))
            if layer.bias is not None:
                layer.bias.set_value(narrow(layer.bias.get_value(), precision))
    return Flat.of(network)


compiled_fold = jax.jit(fold, static_argnums=(1, 2), compiler_options=UNTUNED)
Reader = Callable[[Flat], jax.stages.Lowered]  # lowers a program that reads a folded network of these shapes


def _fold_beside(reader: Reader | None, flat: Flat, precision: Precision, form: KernelForm) -> Flat:
    """Compiles the reader meanwhile, and JAX keeps it for its first call."""
    if reader is None or are_placed(flat.leaves):  # For placed weights, that call would need another program.
        return compiled_fold(flat, precision, form)
    lowered = reader(compiled_fold.eval_shape(flat, precision, form))
    with ThreadPoolExecutor(1) as thread:
        folded = thread.submit(with_callers_settings(compiled_fold), flat, precision, form)
        lowered.compile()
    return folded.result()


class Folds:
    """Keeps a network's folded forms for as long as it is not edited."""

    def __init__(self) -> None:
        self._last = Flat(*jax.tree.flatten(None))
        self._forms: dict[tuple[Precision, KernelForm], Flat] = {}

    def of(self, flat: Flat, precision: Precision, form: KernelForm, reader: Reader | None) -> Flat:
        # An edit replaces a JAX array, but can change a NumPy array in place and leave no sign.
        if not all(isinstance(weight, jax.Array) for weight in flat.leaves):
            return compiled_fold(flat, precision, form)
        if flat.structure != self._last.structure or not all(map(operator.is_, flat.leaves, self._last.leaves)):
            self._last, self._forms = flat, {}
        if (precision, form) not in self._forms:
            self._forms[precision, form] = _fold_beside(reader, flat, precision, form)
        return self._forms[precision, form]


NETWORKS: Mapping[str, type[Network]] = {
    network.kind: network for network in (RigidFormer, Compact, Hybrid, Completion)
}

NetworkName = type[Network] | str | None
_SIZES = {field.name for network in NETWORKS.values() for field in dataclasses.fields(network.config_type)}

View = Literal["full", "seen", "completed"]
VIEWS: Mapping[View, str] = {
    "full": "whole shapes",
    "seen": "the points that one depth camera sees",
    "completed": "the points that one depth camera sees, with a predicted hidden side",
}

_STATIC = {"static": True}
_CHANGED = ", then changed by the user's own code"


def settings_of(network: Network) -> dict[str, Any]:
    """The network's kind and config, as a config's `model` section has them."""
    return {"kind": network.kind, **dataclasses.asdict(network.config)}


def network_class(kind: object) -> type[Network]:
    """For what the user has named: a class, one of `NETWORKS`, or "module:name", which is imported."""
    if isinstance(kind, str) and (kind in NETWORKS or ":" in kind):
        kind = NETWORKS.get(kind) or import_named(kind)
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise InputError(f"model.kind is {kind!r}, but it must be one of {', '.join(NETWORKS)}, or a subclass of one.")
    return kind


def read_settings(settings: Mapping[str, Any], network: NetworkName = None) -> tuple[type[Network], Any]:
    """The class and the config that `settings_of` describes. A class of the user's own is never imported for them.

    Args:
        network: the class to use, which must be the one described or a subclass of it.
    """
    fields = dict(settings)
    kind = str(fields.pop("kind", None))
    if network is None and ":" in kind:
        raise InputError(
            f"it holds a custom network, {kind}, which neither this package nor the author's code has. A file never "
            "makes code run, so name that class yourself, with network= or --network."
        )
    cls = network_class(network or kind)
    # A class keeps its name when its file is renamed, or run as a script.
    if kind.rpartition(":")[2] not in (getattr(base, "kind", "").rpartition(":")[2] for base in cls.__mro__):
        raise InputError(f"it holds a {kind} network, and {cls.kind} is not that class or a subclass of it.")
    types = {field.name: field.type for field in dataclasses.fields(cls.config_type)}
    for name, value in fields.items():
        if name not in types:
            raise InputError(f"a {kind} network has no setting {name}.")
        # A user's config class may have a `__post_init__` that does not call ours.
        if name in _SIZES and types[name] is int:
            check_model_size(name, value)
    return cls, cls.config_type(**fields)


@dataclasses.dataclass(frozen=True)
class Checksum:
    """All compare equal, so that models which differ only in their weights have one pytree structure."""

    source: str = dataclasses.field(compare=False)
    seed: int = dataclasses.field(compare=False)
    crc32: int = dataclasses.field(compare=False)  # of the tensors, continued from `seed`


def changed(source: str) -> str:
    return source.removesuffix(_CHANGED) + _CHANGED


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
    # What the weights were when `source` was last known to be true.
    checksum: Checksum | None = dataclasses.field(default=None, repr=False, metadata=_STATIC)
    mode: Mode | None = dataclasses.field(default=None, repr=False, metadata=_STATIC)  # set for a loss, by the trainer

    @property
    def params(self) -> Tensors:
        """The trainable arrays by tensor name, such as `decoder.layers.0.out.kernel`: no statistics, no constants."""
        return self.network.tensors(nnx.Param)

    @property
    def compiler_options(self) -> CompilerOptions:
        """For your outermost `jax.jit`, above all around a gradient. A GPU's compiler then searches for no kernels."""
        return quick_options(solver=self.network.limits.solver)

    def with_params(self, params: Mapping[str, Array]) -> "Model":
        """A new model, also under `jax.jit` and `jax.grad`. Its `source` says that it was changed.

        Args:
            params: any of `self.params`, in the same shapes. The others stay as they are.

        Raises:
            InputError: for an unknown name or another shape.
        """
        own = self.params
        for name, value in params.items():
            if name not in own:
                raise InputError(f"the network has no parameter {name!r}.")
            if np.shape(value) != own[name].shape:
                raise InputError(f"{name} has shape {list(np.shape(value))}, but {list(own[name].shape)} is needed.")
        network = self.network.with_tensors(params)
        return dataclasses.replace(self, network=network, source=changed(self.source), checksum=None)

    @functools.cached_property
    def _folds(self) -> Folds:
        return Folds()

    def folded(self, *, bodies: int, reader: Reader | None = None) -> Flat:
        """The network, as it is now, in its fastest form for steps of this many bodies."""
        precision = resolve(self.precision)
        return self._folds.of(Flat.of(self.network), precision, kernel_form(precision, bodies=bodies), reader)

    def trainable(self) -> "Model":
        """True for each parameter, and False for statistics and constants: a `mask` for optax's weight decay."""

        def mark(variable: nnx.Variable) -> nnx.Variable:
            return jax.tree.map(lambda _: isinstance(variable, nnx.Param), variable)

        return jax.tree.map(mark, self, is_leaf=lambda node: isinstance(node, nnx.Variable))

    def reading(self, scene: Scene) -> Scene:
        """The scene as this model takes it."""
        return scene.exact if self.network.limits.solver else scene

    def check(self, scene: Scene) -> None:
        scene = self.reading(scene)
        self.check_view()
        self.check_timing(scene.stride, scene.frame_rate)
        self.network.limits.check_scene(scene)
        self.network.check(scene)

    def check_view(self, view: View = "full") -> None:
        """A scene's points are taken for whole shapes, since nothing in them says otherwise."""
        if view != self.view:
            raise InputError(
                f"the weights were trained on {VIEWS[self.view]}, not on {VIEWS[view]}. Choose other weights, or "
                f"overrule this in Python with dataclasses.replace(model, view={view!r})."
            )

    def check_timing(self, stride: int, frame_rate: float) -> None:
        """The time step lives in the weights, so any other would give wrong motion. A solver takes any."""
        if self.network.limits.solver:
            return
        if isinstance(self.network, Completion):
            raise InputError("these weights complete shapes, for `complete` or --completion, and predict no motion.")
        strides = ", ".join(map(str, self.strides))
        if frame_rate != self.frame_rate:
            raise InputError(
                f"its frame rate is {frame_rate:g} Hz, but the weights were trained for {self.frame_rate:g} Hz. "
                f"Give frames that are a stride of {strides} apart at that rate."
            )
        if stride not in self.strides:
            raise InputError(f"its stride is {stride}, but the weights were trained for {strides}.")
