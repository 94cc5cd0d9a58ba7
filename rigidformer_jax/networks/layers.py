"""Small layers. One built with `stack=(n,)` is n independent layers, one for each entry of its input's first axis."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float

from rigidformer_jax.backend import row_major, sums_by_multiplying
from rigidformer_jax.networks.network import HostRngs, Mode
from rigidformer_jax.networks.precision import matmul, narrow, widen

Stack = tuple[int, ...]

_MOMENTUM = 0.9


def initial(rngs: nnx.Rngs | None, shape: tuple[int, ...], divisor: float, *, normal: bool = False) -> ArrayLike:
    """Starting weights: uniform on +-1 or standard normal, over `divisor`. They are zeros without `rngs`."""
    if rngs is not None and not isinstance(rngs, HostRngs):
        key = rngs.params()
        return (jax.random.normal(key, shape) if normal else jax.random.uniform(key, shape, minval=-1)) / divisor
    if rngs is None or (host := rngs.generator) is None:
        return np.zeros(shape, np.float32)
    return (host.standard_normal(shape, np.float32) if normal else 2 * host.random(shape, np.float32) - 1) / divisor


def _spread(vector: Float[Array, "*stack width"], x: Array) -> Array:
    """Lines a stack of vectors up with the first and last axes of `x`."""
    return vector.reshape(vector.shape[:-1] + (1,) * (x.ndim - vector.ndim) + vector.shape[-1:])


def _plus_bias(y: Float[Array, "... out"], bias: Float[Array, "*stack out"]) -> Float[Array, "... out"]:
    if y.dtype == jnp.bfloat16 and sums_by_multiplying(y.size):
        return _plus_bias_of_many_rows(y, bias)
    return y + _spread(bias, y)


@jax.custom_jvp
def _plus_bias_of_many_rows(y: Array, bias: Array) -> Array:
    return y + _spread(bias, y)


@_plus_bias_of_many_rows.defjvp
def _plus_bias_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The barrier and the 8 columns keep the compiler from making the gradient a reduction again.
    (y, bias), stack = primals, primals[1].shape[:-1]
    ones = jax.lax.optimization_barrier(jnp.ones((*stack, y.size // bias.size, 8), y.dtype))
    padded = jnp.pad(tangents[1][..., None, :], [(0, 0)] * len(stack) + [(0, 7), (0, 0)])
    return _plus_bias_of_many_rows(y, bias), tangents[0] + (ones @ padded).reshape(y.shape)


class Dense(nnx.Module):
    def __init__(self, kernel: Float[ArrayLike, "*stack in out"], bias: Float[ArrayLike, "*stack out"] | None) -> None:
        self.kernel: nnx.Param = nnx.Param(kernel)
        self.bias: nnx.Param | None = None if bias is None else nnx.Param(bias)

    @classmethod
    def new(cls, inputs: int, outputs: int, rngs: nnx.Rngs | None, stack: Stack = (), *, bias: bool = True) -> "Dense":
        """Starts as torch's linear layer does: kernel and bias both uniform on +-1/sqrt(inputs)."""
        kernel = initial(rngs, (*stack, inputs, outputs), inputs**0.5)
        return cls(kernel, initial(rngs, (*stack, outputs), inputs**0.5) if bias else None)

    @property
    def offset(self) -> Float[Array, "*stack out"]:
        """The output for an input of zeros."""
        return jnp.zeros(self.kernel.shape[-1], jnp.float32) if self.bias is None else self.bias.get_value()

    def __call__(self, x: Float[Array, "... in"], mode: Mode) -> Float[Array, "... out"]:
        return self.plus_bias(self.linear(x, mode))

    def linear(self, x: Float[Array, "... in"], mode: Mode) -> Float[Array, "... out"]:
        return matmul(x, self.kernel.get_value(), mode.precision)

    def plus_bias(self, y: Float[Array, "... out"]) -> Float[Array, "... out"]:
        return y if self.bias is None else _plus_bias(y, self.offset.astype(y.dtype))

    def __getitem__(self, index: int) -> "Dense":
        """One layer of a stack."""
        return type(self)(self.kernel.get_value()[index], None if self.bias is None else self.offset[index])

    def then(self, other: "Dense", mode: Mode) -> "Dense":
        """One layer that does the work of this one and then `other`."""
        kernel = matmul(self.kernel.get_value(), other.kernel.get_value(), mode.precision)
        return Dense(widen(kernel), other(self.offset, Mode("highest")))


class Readout(Dense):
    """A layer with few outputs, which is float32 at every precision."""

    def __call__(self, x: Float[Array, "... in"], mode: Mode) -> Float[Array, "... out"]:
        return jnp.sum(widen(x)[..., None, :] * self.kernel.get_value().T, axis=-1) + self.offset


class Identity(nnx.Module):
    """Stands where folding has merged a layer into its neighbour."""

    def __call__(self, x: Array, *_: object) -> Array:
        return x


class RMSNorm(nnx.Module):
    """Computes and returns float32."""

    def __init__(self, width: int, stack: Stack = (), *, eps: float = 1e-6) -> None:
        self.gain: nnx.Param = nnx.Param(np.ones((*stack, width), np.float32))
        self.eps = eps

    def __call__(self, x: Float[Array, "... width"], squares: Array | None = None) -> Float[Array, "... width"]:
        """`squares` is `sum_of_squares(x)`, where the caller has it."""
        gain = self.gain.get_value()
        if squares is None:
            # A GPU's compiler tries every tiling of a norm, which takes several times longer for each further axis.
            rows = x.reshape(*gain.shape[:-1], -1, x.shape[-1])
            return self(rows, sum_of_squares(rows)).reshape(x.shape)
        return widen(x) * jax.lax.rsqrt(squares / x.shape[-1] + self.eps)[..., None] * _spread(gain, x)


def sum_of_squares(x: Float[Array, "... width"]) -> Float[Array, "..."]:
    return jnp.sum(widen(x) ** 2, axis=-1)


class BatchNorm(nnx.Module):
    """Normalises each time step on its own, over the real points of the batch on all devices."""

    def __init__(self, width: int) -> None:
        self.gain: nnx.Param = nnx.Param(np.ones(width, np.float32))
        self.bias: nnx.Param = nnx.Param(np.zeros(width, np.float32))
        self.mean: nnx.BatchStat = nnx.BatchStat(np.zeros(width, np.float32))
        self.variance: nnx.BatchStat = nnx.BatchStat(np.ones(width, np.float32))

    def __call__(self, x: Float[Array, "T K P C"], real: Bool[Array, "K P"], mode: Mode) -> Float[Array, "T K P C"]:
        x = widen(row_major(x))
        if mode.batch_statistics:
            count, mean, centred = centre(x, real, mode)
            variance = mode.sum_over_devices(jnp.sum(centred**2, axis=(1, 2))) / count
            scale, shift = self._measured(count, mean, variance)
        else:
            scale, shift = self._affine(self.mean.get_value(), self.variance.get_value())
        return narrow(x * _spread(scale, x) + _spread(shift, x), mode.precision)

    def after(self, dense: Dense, moments: "Moments | None" = None) -> Dense:
        """`dense` and then this norm, as one layer. With the `moments` of its input, it is one for each time step."""
        kernel, bias = dense.kernel.get_value(), dense.offset
        if moments is None:
            scale, shift = self._affine(self.mean.get_value(), self.variance.get_value())
        else:
            # The output's statistics follow from the input's, so the wide output is never needed to find them.
            mean = dense(moments.mean, Mode("highest"))
            variance = jnp.sum(matmul(moments.covariance, kernel, "highest") * kernel, axis=-2)
            scale, shift = self._measured(moments.count, mean, jnp.maximum(variance, 0))
        return Dense(kernel * scale[..., None, :], bias * scale + shift)

    def _affine(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        scale = self.gain.get_value() * jax.lax.rsqrt(variance + 1e-5)
        return scale, self.bias.get_value() - mean * scale

    def _measured(self, count: Array, mean: Float[Array, "T C"], variance: Float[Array, "T C"]) -> tuple[Array, Array]:
        # The running values take one update for each time step, earliest first, and the unbiased variance.
        steps = len(mean)
        weights = (1 - _MOMENTUM) * _MOMENTUM ** jnp.arange(steps - 1, -1, -1)[:, None]
        for running, measured in ((self.mean, mean), (self.variance, variance * count / jnp.maximum(count - 1, 1))):
            update = jnp.sum(weights * jax.lax.stop_gradient(measured), axis=0)
            running.set_value(_MOMENTUM**steps * running.get_value() + update)
        return self._affine(mean, variance)


def centre(
    x: Float[Array, "T K P C"], real: Bool[Array, "K P"], mode: Mode
) -> tuple[Float[Array, ""], Float[Array, "T C"], Float[Array, "T K P C"]]:
    """The number of real points on all devices, their mean, and `x` minus that mean with zeros elsewhere."""
    count = mode.sum_over_devices(real.sum()).astype(x.dtype)
    mean = mode.sum_over_devices(jnp.where(real[..., None], x, 0).sum(axis=(1, 2))) / count
    return count, mean, jnp.where(real[..., None], x - mean[:, None, None], 0)


class Moments:
    """The mean and covariance of each time step's real points, on all devices."""

    def __init__(self, x: Float[Array, "T K P C"], real: Bool[Array, "K P"], mode: Mode) -> None:
        self.count, self.mean, centred = centre(widen(row_major(x)), real, mode)
        self.covariance = mode.sum_over_devices(_gram(row_major(narrow(centred, mode.precision)))) / self.count


@jax.custom_jvp
def _gram(x: Float[Array, "T K P C"]) -> Float[Array, "T C C"]:
    return jnp.einsum("tkpi,tkpj->tij", x, x, precision="highest", preferred_element_type=widen(x).dtype)


@_gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The gradient is then one multiplication in the type of `x`, and not two in float32.
    half = widen(jnp.einsum("tkpi,tkpj->tij", *tangents, *primals, precision="highest"))
    return _gram(*primals), half + half.mT


class Film(nnx.Module):
    """Turns the stride into a scale and a shift for each channel. It starts as the identity."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.hidden = Dense.new(2, 256, rngs)
        self.out = Dense.new(256, 2 * width, None)

    def __call__(self, stride: Float[Array, "..."], mode: Mode) -> Float[Array, "... 2*D"]:
        return self.out(nnx.silu(self.hidden(jnp.stack([stride, stride**2], axis=-1), mode)), mode)


def modulate(x: Float[Array, "... D"], film: Float[Array, "... 2*D"]) -> Float[Array, "... D"]:
    scale, shift = jnp.split(widen(film), 2, axis=-1)
    return x * (1 + scale) + shift


def swiglu(x: Float[Array, "... 2*width"]) -> Float[Array, "... width"]:
    """The first half of the channels, gated by the second."""
    value, gate = jnp.split(x, 2, axis=-1)
    return value * nnx.silu(gate)
