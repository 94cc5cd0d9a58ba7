"""How one pass through the network is run."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32

from rigidformer_jax.backend import Precision


@dataclasses.dataclass
class Mode:
    """The default is inference. A mode that has dropout serves for one pass, since it counts its draws."""

    precision: Precision = "highest"
    batch_statistics: bool = False  # whether BatchNorm measures the batch, and updates its running values
    device_axis: str | None = None  # the devices that share the batch
    dropout_rate: float = 0.0
    dropout_seed: UInt32[Array, "2"] | None = None
    stages: dict[str, Array] | None = None  # collects intermediate values, for comparison with the author's
    draws: int = 0

    def record(self, name: str, value: Array) -> Array:
        if self.stages is not None:
            self.stages[name] = value
        return value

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
        seed = _scramble(self.dropout_seed + jnp.uint32(self.draws * 0x9E3779B9 % 2**32))
        index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return _scramble(_scramble(index + seed[0]) ^ seed[1]) >= jnp.uint32(self.dropout_rate * 2**32)


def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's final mix, in which each bit of the input flips about half of the output's."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
