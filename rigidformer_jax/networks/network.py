"""What the step, the rollout and the trainer ask of a network."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld, Shapes, ShapesT
from rigidformer_jax.world.world import Limits

ContextT = TypeVar("ContextT")
Tensors = dict[str, Array]


class Constant(nnx.Variable):
    """Saved with the weights, but neither trained nor measured."""


class Prediction(NamedTuple):
    state: PackedState  # one step later, before the floor acts
    acceleration: Float[Array, "T O 4 3"]  # of each anchor, in metres per frame squared, gravity included


class Network(nnx.Module, Generic[ShapesT, ContextT]):
    """Maps the state of some scenes to the next one."""

    kind: ClassVar[str]
    config_type: ClassVar[type]
    shapes_type: ClassVar[type[Shapes]]
    limits: ClassVar[Limits] = Limits()

    def __init__(self, config: Any, rng: np.random.Generator | None = None) -> None:
        """Draws starting weights from `rng`. Without one they are placeholders."""
        self.config = config

    def check(self, scene: Scene) -> None:
        """Fails for a scene whose shapes or last two frames this network cannot handle."""

    def context(self, layout: Layout, shapes: ShapesT, mode: Mode) -> ContextT:
        """What is computed once for a rollout or a window, since no step changes it."""
        raise NotImplementedError

    def __call__(self, world: PackedWorld[ShapesT], context: ContextT, state: PackedState, mode: Mode) -> Prediction:
        """The T states do not affect each other."""
        raise NotImplementedError

    def frozen(self) -> Self:
        """The same network, in which only parameters get a gradient: statistics and constants are not trained."""
        network = nnx.clone(self)
        for variable in network._variables().values():
            if not isinstance(variable, nnx.Param):
                variable.set_value(jax.lax.stop_gradient(variable.get_value()))
        return network

    def merge_layers(self) -> None:
        """Merges, in place, the layers that inference need not keep apart."""

    @classmethod
    def of(cls, config: Any, tensors: Mapping[str, Array | np.ndarray]) -> Self:
        """The network that has these `tensors`."""
        network = cls(config)
        for name, variable in network._variables().items():
            variable.set_value(tensors[name])
        return network

    def tensors(self, kind: type[nnx.Variable] = nnx.Variable) -> Tensors:
        """Every array of this kind, by a name such as `decoder.layers.0.out.kernel`."""
        return {
            name: variable.get_value() for name, variable in self._variables().items() if isinstance(variable, kind)
        }

    def _variables(self) -> dict[str, nnx.Variable]:
        return {".".join(map(str, path)): node for path, node in nnx.iter_graph(self) if isinstance(node, nnx.Variable)}
