"""What the step and the trainer ask of a network, and how they tell it to run."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, UInt32

from rigidformer_jax.backend import Precision, keep_compiled_programs
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld, Scale, Shapes, ShapesT
from rigidformer_jax.world.world import Limits


@dataclasses.dataclass(eq=False)
class Mode:
    """The default is inference. A mode that has dropout serves for one pass, since it counts its draws."""

    precision: Precision = "highest"
    batch_statistics: bool = False  # whether BatchNorm measures the batch, and updates its running values
    device_axis: str | None = None  # the devices that share the batch
    dropout_rate: float = 0.0
    dropout_seed: UInt32[Array, "2"] | None = None
    stages: dict[str, Array] | None = None  # collects intermediate values, for comparison with the author's
    attention: list[Array] | None = None  # collects the weights of each attention, in the order of the calls
    draws: int = 0

    def record(self, name: str, value: Array) -> Array:
        if self.stages is not None:
            self.stages[name] = value
        return value

    def fork(self) -> "Mode":
        """For a further pass, with other dropout masks."""
        self.draws += 1000
        return dataclasses.replace(self)

    def sum_over_devices(self, x: Array) -> Array:
        return x if self.device_axis is None else jax.lax.psum(x, self.device_axis)

    def dropout(self, x: Array) -> Array:
        if not self.dropout_rate:
            return x
        return jnp.where(self.kept(x.shape), x / (1 - self.dropout_rate), 0)

    def kept(self, shape: tuple[int, ...]) -> Bool[Array, "..."]:
        """A fresh dropout mask.

        It is a hash of each entry's index. That takes a tenth of the operations of `jax.random`, and so the compiler
        can recompute a mask wherever it is used instead of storing it.
        """
        assert self.dropout_seed is not None
        self.draws += 1
        return _kept(self.dropout_seed, np.uint32(self.draws * 0x9E3779B9 % 2**32), shape, self.dropout_rate)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _kept(seed: UInt32[Array, "2"], draw: np.uint32, shape: tuple[int, ...], rate: float) -> Bool[Array, "..."]:
    seed = _scramble(seed + draw)
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _scramble(_scramble(index + seed[0]) ^ seed[1]) >= np.uint32(rate * 2**32)


@jax.jit
def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's final mix, in which each bit of the input flips about half of the output's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


ContextT = TypeVar("ContextT")
Tensors = dict[str, Array]


class HostRngs(nnx.Rngs):
    """Makes this package's layers draw on the host, which compiles nothing and is the same on every device.

    Without a generator they start as zeros. `seed` serves any other layers.
    """

    def __init__(self, generator: np.random.Generator | None, seed: int | None) -> None:
        super().__init__(seed)
        self.generator = generator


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
    tuned: ClassVar[bool] = False  # whether rollouts let a GPU's compiler search for kernels
    scale: Scale | None = None  # at which it sees every scene. Fine-tuning may set one.

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        self.config = config
        keep_compiled_programs()  # Whatever is slow to compile holds a network, be it loaded or new.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith(__package__):
            cls.kind = f"{cls.__module__}:{cls.__name__}"

    @classmethod
    def is_custom(cls) -> bool:
        return ":" in cls.kind

    def check(self, scene: Scene) -> None:
        """Fails for a scene whose shapes or last two frames this network cannot handle."""

    def context(self, layout: Layout, shapes: ShapesT, mode: Mode) -> ContextT:
        """What is computed once for a rollout or a window, since no step changes it."""
        raise NotImplementedError

    def __call__(self, world: PackedWorld[ShapesT], context: ContextT, state: PackedState, mode: Mode) -> Prediction:
        """The T states do not affect each other."""
        raise NotImplementedError

    def at_scale(self, scale: Scale | None) -> Self:
        if scale == self.scale:
            return self
        network = nnx.clone(self)
        network.scale = scale
        return network

    def frozen(self) -> Self:
        """The same network, in which only parameters get a gradient: statistics and constants are not trained."""
        fixed = {name: x.get_value() for name, x in self._variables().items() if not isinstance(x, nnx.Param)}
        return self.with_tensors(jax.lax.stop_gradient(fixed))

    def merge_layers(self) -> None:
        """Merges, in place, the layers that inference need not keep apart."""

    @classmethod
    @functools.lru_cache(maxsize=8)
    def blank(cls, config: Hashable) -> Self:
        """A network whose weights are placeholders. It is shared, and must not be changed."""
        with jax.core.eval_context():
            return cls(config, rngs=HostRngs(None, 0 if cls.is_custom() else None))

    @classmethod
    def of(cls, config: Hashable, tensors: Mapping[str, Array | np.ndarray]) -> Self:
        """The network that has these `tensors`."""
        return cls.blank(config).with_tensors(tensors)

    def with_tensors(self, tensors: Mapping[str, Array | np.ndarray]) -> Self:
        """A copy in which these are replaced."""
        network = nnx.clone(self)
        variables = network._variables()
        for name, tensor in tensors.items():
            variables[name].set_value(tensor)
        return network

    def tensors(self, kind: type[nnx.Variable] = nnx.Variable) -> Tensors:
        """Every array of this kind, by a name such as `decoder.layers.0.out.kernel`."""
        return {
            name: variable.get_value() for name, variable in self._variables().items() if isinstance(variable, kind)
        }

    def _variables(self) -> dict[str, nnx.Variable]:
        return {".".join(map(str, path)): node for path, node in nnx.iter_graph(self) if isinstance(node, nnx.Variable)}
