"""Matrix products at each precision. Geometry does not come through here: it is always float32."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float

from rigidformer_jax.errors import InputError

Precision = Literal["highest", "high", "bfloat16"]
# Up to this many bodies, a step takes the time of reading the weights and not that of the arithmetic.
FEW_BODIES = 32


def resolve(precision: str) -> Precision:
    """The precision that this machine uses when asked for `precision`."""
    if precision not in get_args(Precision):
        raise InputError(f"precision is {precision!r}, but it must be one of {', '.join(get_args(Precision))}.")
    # Three bfloat16 passes only pay where there are matrix units.
    return "highest" if precision == "high" and jax.default_backend() == "cpu" else precision  # type: ignore[return-value]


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


def stored(kernel: Float[Array, "... in out"], precision: Precision, *, split: bool) -> Array:
    """A constant kernel in the form in which `matmul` reads it fastest.

    With `split`, the three passes of `high` become one bfloat16 product of triple depth. That is faster for many rows.
    For few, the time goes into reading the kernel, which is then half as large again.
    """
    # Matrix units need a multiple of 8, and the compiler would pad the kernel again in every step.
    kernel = _widened(kernel.mT, -(-kernel.shape[-2] // 8) * 8).mT
    if precision == "high" and split:
        high, low = _split(kernel)
        return jnp.concatenate([high, high, low], axis=-2)
    return narrow(kernel, precision)


def _tripled(x: Float[Array, "... width"]) -> BFloat16[Array, "... 3*width"]:
    high, low = _split(x)
    return jnp.concatenate([high, low, high], axis=-1)


def _widened(x: Float[Array, "... fewer"], width: int) -> Float[Array, "... width"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) if width > x.shape[-1] else x


def matmul(x: Float[Array, "... in"], kernel: Float[Array, "*stack in out"], precision: Precision) -> Array:
    """`x @ kernel`, for a plain or a `stored` kernel. A stack of kernels pairs up with the first axis of `x`."""
    subscripts = "...i,io->...o" if kernel.ndim == 2 else "s...i,sio->s...o"
    if precision == "high" and kernel.dtype == jnp.bfloat16:
        tripled = _tripled(_widened(x, kernel.shape[-2] // 3))
        product = jnp.einsum(subscripts, tripled, kernel, preferred_element_type=x.dtype)
        # Fused with what follows, a stack of products would not go to cuBLAS, and would take 40% longer.
        return product if kernel.ndim == 2 else jax.lax.optimization_barrier(product)
    return einsum(subscripts, _widened(x, kernel.shape[-2]), kernel, precision)
