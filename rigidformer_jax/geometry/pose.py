"""Rigid motions. Products are written elementwise, so that a GPU cannot lower them to TF32."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import rigidformer_jax.jax_fixes  # noqa: F401  Every module that computes imports this one.
from rigidformer_jax.geometry.arrays import Data

UP = np.array([0.0, 0.0, 1.0], np.float32)


def _quaternion_form() -> Float[np.ndarray, "4 4 3 3"]:
    """The tensor F with `R_ij = sum_ab F_abij q_a q_b` for a unit quaternion q, symmetric in a and b."""
    eye = np.eye(3)
    cross = np.cross(eye[:, None], eye[None]).transpose(0, 2, 1)  # cross[a] @ v is e_a x v
    form = np.zeros((4, 4, 3, 3))
    form[0, 0] = eye
    form[0, 1:] = form[1:, 0] = cross
    form[1:, 1:] = sum(
        sign * np.einsum(f"{indices}->abij", eye, eye) for sign, indices in ((1, "ai,bj"), (1, "aj,bi"), (-1, "ab,ij"))
    )
    return form.astype(np.float32)


QUATERNION_FORM = _quaternion_form()


def matmul_f32(left: Float[Array, "... i j"], right: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    """The product of small matrices."""
    terms = [left[..., :, j, None] * right[..., None, j, :] for j in range(left.shape[-1])]
    return sum(terms[1:], terms[0])


def rotated(vector: Float[Array, "... 3"], rotation: Float[Array, "... 3 3"]) -> Float[Array, "... 3"]:
    return matmul_f32(vector[..., None, :], rotation.mT)[..., 0, :]


def rotation_from_wxyz(wxyz: Float[Array, "... 4"]) -> Float[Array, "... 3 3"]:
    """The rotation of a quaternion, which need not have unit length."""
    outer = wxyz[..., :, None] * wxyz[..., None, :] / jnp.sum(wxyz**2, axis=-1)[..., None, None]
    return jnp.sum(outer[..., None, None] * QUATERNION_FORM, axis=(-4, -3))


def rotation_from_vector(vector: Float[Array, "... 3"]) -> Float[Array, "... 3 3"]:
    """The rotation about `vector` by its length in radians."""
    # The offset keeps the gradient finite at zero and is too small to change a float32 result.
    angle = jnp.sqrt(jnp.sum(vector**2, axis=-1, keepdims=True) + 1e-12)
    return rotation_from_wxyz(jnp.concatenate([jnp.cos(angle / 2), vector * jnp.sin(angle / 2) / angle], axis=-1))


def vector_from_rotation(rotation: Float[Array, "... 3 3"]) -> Float[Array, "... 3"]:
    """The inverse of `rotation_from_vector`, for turns well short of a half."""
    skew = (rotation - rotation.mT) / 2
    axial = jnp.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], axis=-1)
    sine = jnp.sqrt(jnp.sum(axial**2, axis=-1) + 1e-12)
    cosine = (jnp.trace(rotation, axis1=-2, axis2=-1) - 1) / 2
    return axial * (jnp.arctan2(sine, cosine) / sine)[..., None]


class Pose(NamedTuple):
    """The motion `x -> rotation @ x + translation`."""

    rotation: Float[Data, "... 3 3"]
    translation: Float[Data, "... 3"]

    def apply(self, points: Float[Array, "... points 3"]) -> Float[Array, "... points 3"]:
        return matmul_f32(points, self.rotation.mT) + self.translation[..., None, :]

    def translated(self, offset: Float[Array, "... 3"]) -> "Pose":
        return Pose(self.rotation, self.translation + offset)
