"""The rigid motion that best maps one set of points onto another."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import matmul_f32, rotated
from rigidformer_jax.geometry.quaternions import normalised, product, rotate, rotation_matrix

# The power 2^18 separates eigenvalues that differ by 1e-4, as those of a rod 100 times as long as it is thick do.
_SQUARINGS = 18
# Four squarings take a leading eigenvalue of at least 1/4 to no less than 4^-16, far from underflow.
_SQUARINGS_PER_RESCALE = 4
# |q|^2 R(q) is a quadratic form in q. These are its coefficients [4, 4, 3, 3], by the polarisation identity.
_PLUS, _MINUS = (2 * np.eye(4)[:, None] + sign * np.eye(4) for sign in (1, -1))
_FORM = np.subtract(*(np.sum(q**2, -1)[..., None, None] * rotation_matrix(q) for q in (_PLUS, _MINUS))).round() / 8


@jax.jit
def kabsch(
    source: Float[Array, "... points 3"], target: Float[Array, "... points 3"]
) -> tuple[Float[Array, "... 4"], Float[Array, "... 3"]]:
    """The least-squares rotation, as a quaternion, and translation. Points that all coincide get no rotation."""
    source_mean, target_mean = source.mean(axis=-2), target.mean(axis=-2)
    covariance = matmul_f32((target - target_mean[..., None, :]).mT, source - source_mean[..., None, :])
    quaternion = _nearest_rotation(covariance)
    return quaternion, target_mean - rotate(source_mean, quaternion)


def _norm(matrix: Float[Array, "... n n"]) -> Float[Array, "... 1 1"]:
    return jnp.sqrt(jnp.sum(matrix**2, axis=(-2, -1), keepdims=True) + 1e-36)


@jax.jit
def _trace(matrix: Float[Array, "... n n"]) -> Float[Array, "... 1 1"]:
    return sum(matrix[..., i, i, None, None] for i in range(matrix.shape[-1]))  # type: ignore[return-value]


@jax.jit
def _squared(matrix: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return matmul_f32(matrix, matrix)


@jax.custom_jvp
def _nearest_rotation(matrix: Float[Array, "... 3 3"]) -> Float[Array, "... 4"]:
    """The quaternion of the rotation R that maximises `trace(R^T matrix)`.

    It is the leading eigenvector of Horn's matrix, found here by repeated squaring: a few elementwise operations,
    where an SVD is a solver call.
    """
    horn = jnp.sum((matrix / _norm(matrix))[..., None, None, :, :] * _FORM.astype(matrix.dtype), axis=(-2, -1))
    # The eigenvalues lie within +-sqrt(3) and add up to zero, so this has positive ones that add up to one.
    power = (horn + 1.75 * jnp.eye(4, dtype=matrix.dtype)) / 7
    for done in range(1, _SQUARINGS + 1):
        power = _squared(power)
        if done % _SQUARINGS_PER_RESCALE == 0:
            power = power / _trace(power)
    # Every row is now a multiple of the eigenvector, and the longest has the least rounding error. It must be picked by
    # a reduction, which is computed once: the compiler may copy the squarings, and the copies' lengths drift apart.
    longest = jnp.argmax(jnp.diagonal(power, axis1=-2, axis2=-1), axis=-1)
    return normalised(jnp.sum(jnp.where(jnp.arange(4)[:, None] == longest[..., None, None], power, 0), axis=-2))


@_nearest_rotation.defjvp
def _nearest_rotation_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # R^T M stays symmetric, which fixes the w of dR = R [w]x. The system's eigenvalues are sums of singular values.
    # An SVD's own derivative divides by their differences, and so fails on symmetric bodies.
    (matrix,), (tangent,) = primals, tangents
    quaternion, norm = _nearest_rotation(matrix), _norm(matrix)
    rotation = rotation_matrix(quaternion)
    stretch = matmul_f32(rotation.mT, matrix / norm)
    system = _trace(stretch) * jnp.eye(3, dtype=matrix.dtype) - (stretch + stretch.mT) / 2
    cofactors = jnp.cross(jnp.roll(system, -1, axis=-2), jnp.roll(system, -2, axis=-2))
    determinant = jnp.sum(system * cofactors, axis=(-2, -1), keepdims=True) / 3
    # Damping sends the derivative to zero where the rotation is undetermined, as it is for padding.
    inverse = cofactors * determinant / ((determinant**2 + 1e-12) * norm)
    w = rotated(jnp.cross(tangent, rotation).sum(axis=-2), inverse)
    return quaternion, product(quaternion, jnp.concatenate([jnp.zeros_like(w[..., :1]), w / 2], axis=-1))
