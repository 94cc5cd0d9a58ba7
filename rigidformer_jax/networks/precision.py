"""Matrix multiplications at each precision. Geometry does not come through here: it is always float32."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, BFloat16, Float

from rigidformer_jax.backend import KernelForm, Precision

_FITS_IN_CACHE = 2**17  # entries of a kernel


class Transposed(struct.PyTreeNode):
    """A kernel that multiplies from the left."""

    array: Float[Array, "*stack out in"]

    def __getitem__(self, index: int) -> "Transposed":
        return Transposed(self.array[index])


def narrow(x: Array, precision: Precision) -> Array:
    """`x` in the type that activations have."""
    return x.astype(jnp.bfloat16) if precision == "bfloat16" else x


def widen(x: Array) -> Array:
    """`x` in float32 at least."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def einsum(subscripts: str, left: Array, right: Array, precision: Precision) -> Array:
    algorithm = {"highest": "highest", "high": "BF16_BF16_F32_X3", "bfloat16": "default"}[precision]
    return jnp.einsum(subscripts, narrow(left, precision), narrow(right, precision), precision=algorithm)


def _split(x: Float[Array, "*shape"]) -> tuple[BFloat16[Array, "*shape"], BFloat16[Array, "*shape"]]:
    # A cast there and back would not do: the compiler may drop it.
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


def stored(kernel: Float[Array, "... in out"], precision: Precision, form: KernelForm) -> Array | Transposed:
    """A constant kernel as `matmul` reads it in this form."""
    if form == "transposed" and math.prod(kernel.shape[-2:]) > _FITS_IN_CACHE:
        return Transposed(kernel.mT)
    # Matrix units need a multiple of 8, and the compiler would pad the kernel again in every step.
    kernel = _widened(kernel.mT, -(-kernel.shape[-2] // 8) * 8).mT
    if form == "split":
        high, low = _split(kernel)
        return jnp.concatenate([high, high, low], axis=-2)
    return narrow(kernel, precision)


def _tripled(x: Float[Array, "... width"]) -> BFloat16[Array, "... 3*width"]:
    high, low = _split(x)
    return jnp.concatenate([high, low, high], axis=-1)


def _widened(x: Float[Array, "... fewer"], width: int) -> Float[Array, "... width"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) if width > x.shape[-1] else x


def _from_the_left(x: Float[Array, "... in"], kernel: Float[Array, "*stack out in"]) -> Float[Array, "... out"]:
    # The barriers keep the compiler from transposing the multiplication again.
    columns = jax.lax.optimization_barrier(x.reshape(*kernel.shape[:-2], -1, x.shape[-1]).mT)
    return jax.lax.optimization_barrier(kernel @ columns).mT.reshape(*x.shape[:-1], -1)


def matmul(
    x: Float[Array, "... in"], kernel: Float[Array, "*stack in out"] | Transposed, precision: Precision
) -> Array:
    """`x @ kernel`, for a plain or a `stored` kernel. A stack of kernels pairs up with the first axis of `x`."""
    if isinstance(kernel, Transposed):
        return _from_the_left(x, kernel.array)
    subscripts = "...i,io->...o" if kernel.ndim == 2 else "s...i,sio->s...o"
    if precision == "high" and kernel.dtype == jnp.bfloat16:
        tripled = _tripled(_widened(x, kernel.shape[-2] // 3))
        product = jnp.einsum(subscripts, tripled, kernel, preferred_element_type=x.dtype)
        # Fused with what follows, a stack of them would not go to cuBLAS, and would take 40% longer.
        return product if kernel.ndim == 2 else jax.lax.optimization_barrier(product)
    return einsum(subscripts, _widened(x, kernel.shape[-2]), kernel, precision)
