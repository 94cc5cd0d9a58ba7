"""Losses on each anchor's error after each step of a window."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from rigidformer_jax.dynamics.step import integrate
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.world.packed import Bodies

_WEIGHTS = {"position_free": 10, "position_rigid": 10, "acceleration_free": 1, "acceleration_rigid": 1}
_SMOOTHING = 0.002


def anchor_mean(values: Float[Array, "T O 4"], bodies: Bodies, mode: Mode) -> Float[Array, ""]:
    """This device's share of the mean over the real anchors of the global batch."""
    real = bodies.layout.real
    return jnp.where(real[:, None], values, 0).sum() / mode.sum_over_devices(len(values) * ANCHORS * real.sum())


def anchor_losses(
    acceleration: Float[Array, "T O 4 3"], bodies: Bodies, frames: Float[Array, "T+2 K P 3"], mode: Mode
) -> dict[str, Float[Array, ""]]:
    """The author's four terms, before and after the rigid fit, and their weighted sum. None sees the floor."""
    motion = integrate(bodies, acceleration, frames[:-2], frames[1:-1])
    anchors = bodies.layout.at_anchors(frames)
    previous, current, following = anchors[:-2], anchors[1:-1], anchors[2:]
    squared_stride = bodies.layout.body_stride[:, None, None] ** 2
    true_change = following - 2 * current + previous
    errors = {
        "position_free": motion.free_anchors - following,
        "position_rigid": motion.rigid_anchors - following,
        "acceleration_free": squared_stride * acceleration - true_change,
        "acceleration_rigid": motion.rigid_anchors - 2 * current + previous - true_change,
    }
    terms = {
        name: anchor_mean(optax.huber_loss(error / squared_stride).sum(axis=-1), bodies, mode)
        for name, error in errors.items()
    }
    return terms | {"loss": jnp.sum(jnp.stack([_WEIGHTS[name] * term for name, term in terms.items()]))}


def distance_losses(
    acceleration: Float[Array, "T O 4 3"],
    bodies: Bodies,
    frames: Float[Array, "T+2 K P 3"],
    mode: Mode,
    *,
    squared: float = 0.0,
) -> dict[str, Float[Array, ""]]:
    """The length d of each anchor's error, in centimetres per frame of the stride, plus `squared` times d².

    Under d alone, the rare hit which two frames cannot foretell does not drown out all the others. A network that
    can seldom tell the very frame of a hit needs d² too, or it would never predict one.
    """
    anchors, stride = bodies.layout.at_anchors(frames), bodies.layout.body_stride[:, None, None]
    error = stride**2 * acceleration - jnp.diff(anchors, 2, axis=0)
    square = jnp.sum((error / (0.01 * stride)) ** 2, axis=-1)
    return {"loss": anchor_mean(jnp.sqrt(square + _SMOOTHING**2) - _SMOOTHING + squared * square, bodies, mode)}
