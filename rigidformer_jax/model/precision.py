"""Matrix products at each precision. Geometry does not come through here: it is always float32."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float

from rigidformer_jax.errors import InputError

Precision = Literal["highest", "high", "bfloat16"]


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


def stored(kernel: Float[Array, "... in out"], precision: Precision) -> Array:
    """A constant kernel in the form in which `matmul` reads it fastest."""
    if precision == "high":
        high, low = _split(kernel)
        return jnp.concatenate([high, high, low], axis=-2)
    return narrow(kernel, precision)


def matmul(x: Float[Array, "... in"], kernel: Float[Array, "*stack in out"], precision: Precision) -> Array:
    """`x @ kernel`. A stack of kernels pairs up with the first axis of `x`."""
    subscripts = "...i,io->...o" if kernel.ndim == 2 else "s...i,sio->s...o"
    if precision == "high" and kernel.dtype == jnp.bfloat16:
        # The three passes as one product of triple depth.
        high, low = _split(x)
        return jnp.einsum(
            subscripts, jnp.concatenate([high, low, high], axis=-1), kernel, preferred_element_type=x.dtype
        )
    return einsum(subscripts, x, kernel, precision)
