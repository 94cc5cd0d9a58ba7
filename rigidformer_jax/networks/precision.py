"""Matrix multiplications at each precision. Geometry does not come through here: it is always float32."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, BFloat16, Float, Float16, Int32

from rigidformer_jax.backend import KernelForm, Precision, multiplies_alone

_FITS_IN_CACHE = 2**17  # entries of a kernel
_WORTH_SPLITTING = 64  # outputs of a kernel
_SHARE = 2.0**-6  # about the square root of float16's rounding error
_HEADROOM = 16  # Inputs may then reach a million, and lose at most 1e-8 to underflow.


class Transposed(struct.PyTreeNode):
    """A kernel that multiplies from the left."""

    array: Float[Array, "*stack out in"]

    def __getitem__(self, index: int) -> "Transposed":
        return Transposed(self.array[index])


class Split(struct.PyTreeNode):
    """A kernel that two float16 passes multiply as accurately as three bfloat16 passes would.

    With [ ] for rounding to float16 and a small share s, let a = [x] and b = [(1 - s) w]. Then

        x w  =  a b + [a + (x - a) / s] [w - b],  nearly.

    The second product is s times the whole, and so are its rounding errors. Besides, it multiplies the errors of a and
    of b, over s. Each of these is about 3e-6 of a term. The two passes are one multiplication of twice the depth.
    """

    array: Float16[Array, "*stack 2*in out"]
    scale: BFloat16[Array, "*stack 1 1"]  # a power of two. Its type tells `step` that the kernel is a narrow one.

    @classmethod
    def of(cls, kernel: Float[Array, "*stack in out"]) -> "Split":
        _, exponent = jnp.frexp(abs(kernel).max(axis=(-2, -1), keepdims=True))
        scale = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent, -100) - 15)
        scaled = (kernel / scale).mT
        rounded = _as_float16((1 - _SHARE) * scaled)
        return cls(_halves(_paired(rounded, scaled - rounded)).mT, (_HEADROOM * scale).astype(jnp.bfloat16))

    def __getitem__(self, index: int) -> "Split":
        return Split(self.array[index], self.scale[index])


def narrow(x: Array, precision: Precision) -> Array:
    """`x` in the type that activations have."""
    return x.astype(jnp.bfloat16) if precision == "bfloat16" else x


def widen(x: Array) -> Array:
    """`x` in float32 at least."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def einsum(subscripts: str, left: Array, right: Array, precision: Precision) -> Array:
    algorithm = {"highest": "highest", "high": "BF16_BF16_F32_X3", "bfloat16": "default"}[precision]
    return jnp.einsum(subscripts, narrow(left, precision), narrow(right, precision), precision=algorithm)


@jax.jit(static_argnums=(1, 2))
def stored(kernel: Float[Array, "... in out"], precision: Precision, form: KernelForm) -> Array | Transposed | Split:
    """A constant kernel as `matmul` reads it in this form."""
    if form == "transposed" and math.prod(kernel.shape[-2:]) > _FITS_IN_CACHE:
        return Transposed(kernel.mT)
    # Matrix units need a multiple of 8, and the compiler would pad the kernel again in every step.
    kernel = _widened(kernel.mT, -(-kernel.shape[-2] // 8) * 8).mT
    return Split.of(kernel) if form == "split" and kernel.shape[-1] >= _WORTH_SPLITTING else narrow(kernel, precision)


def _widened(x: Float[Array, "... fewer"], width: int) -> Float[Array, "... width"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) if width > x.shape[-1] else x


def _as_float16(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A nearby value that float16 holds. A cast there and back would not do: the compiler may drop it."""
    return jnp.floor(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) * 2.0**24) * 2.0**-24


def _paired(first: Float[Array, "*shape"], second: Float[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Two float16 in one word. Unlike a concatenation, that is elementwise, and fuses with whatever computes them."""
    # The compiler's kernels for norms take no unsigned integers.
    low, high = (x.astype(jnp.float16).view(jnp.int16).astype(jnp.int32) for x in (first, second))
    return (low & 0xFFFF) + high * 2**16


def _halves(words: Int32[Array, "... width"]) -> Float16[Array, "... 2*width"]:
    return jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(words), jnp.float16).reshape(*words.shape[:-1], -1)


@jax.jit
def _in_two_passes(x: Float[Array, "... in"], kernel: Split) -> Float[Array, "... out"]:
    *stack, depth, _ = kernel.array.shape
    scaled = _widened(x, depth // 2) / _HEADROOM
    rounded = _as_float16(scaled)
    words = _paired(rounded, rounded + (scaled - rounded) / _SHARE).reshape(*stack, -1, depth // 2)
    product = jnp.matmul(_halves(words), kernel.array, preferred_element_type=x.dtype)
    if multiplies_alone(rows=math.prod(words.shape[:-1])):
        product = jax.lax.optimization_barrier(product)
    return (product * kernel.scale).reshape(*x.shape[:-1], -1)


def _from_the_left(x: Float[Array, "... in"], kernel: Float[Array, "*stack out in"]) -> Float[Array, "... out"]:
    # The barriers keep the compiler from transposing the multiplication again.
    columns = jax.lax.optimization_barrier(x.reshape(*kernel.shape[:-2], -1, x.shape[-1]).mT)
    return jax.lax.optimization_barrier(kernel @ columns).mT.reshape(*x.shape[:-1], -1)


def matmul(
    x: Float[Array, "... in"], kernel: Float[Array, "*stack in out"] | Transposed | Split, precision: Precision
) -> Array:
    """`x @ kernel`, for a plain or a `stored` kernel. A stack of kernels pairs up with the first axis of `x`."""
    if isinstance(kernel, Transposed):
        return _from_the_left(x, kernel.array)
    if isinstance(kernel, Split):
        return _in_two_passes(x, kernel)
    rows = _widened(x, kernel.shape[-2]).reshape(*kernel.shape[:-2], -1, kernel.shape[-2])
    return einsum("...ri,...io->...ro", rows, kernel, precision).reshape(*x.shape[:-1], -1)
