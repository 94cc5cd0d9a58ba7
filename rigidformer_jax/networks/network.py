"""What the step, the rollout and the trainer ask of a network."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.precision import Precision
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.packed import Bodies
from rigidformer_jax.world.placement import Placement

Tensors = dict[str, Array]


class Constant(nnx.Variable):
    """Saved with the weights, but neither trained nor measured."""


class Network(nnx.Module):
    """Maps two frames of points to the acceleration of each body's four anchors."""

    kind: ClassVar[str]
    config_type: ClassVar[type]
    searches_points: ClassVar[bool]  # for their nearest, which takes `Layout.pairs`

    def __init__(self, config: Any, rng: np.random.Generator | None = None) -> None:
        """Draws starting weights from `rng`. Without one they are placeholders."""
        self.config = config

    def check(self, scene: Scene) -> None:
        """Fails for a scene that this network cannot handle."""

    def solids(self, scenes: Sequence[Scene], placement: Placement) -> Any:
        """The arrays that this network wants as `Bodies.solids`."""
        return None

    def context(self, bodies: Bodies, mode: Mode) -> Any:
        """What is computed once for a rollout or a window, since no step changes it."""
        raise NotImplementedError

    def __call__(
        self,
        bodies: Bodies,
        context: Any,
        previous: Float[Array, "T K P 3"],
        current: Float[Array, "T K P 3"],
        mode: Mode,
    ) -> Float[Array, "T O 4 3"]:
        """Accelerations in metres per frame squared, gravity included. The T steps do not affect each other."""
        raise NotImplementedError

    def gpu_options(self, precision: Precision, *, bodies: int) -> dict[str, bool | str]:
        """The compiler's options for rollouts of this many bodies."""
        # A search for the products' fastest kernels doubles the time to compile.
        return {"xla_gpu_enable_triton_gemm": False}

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
