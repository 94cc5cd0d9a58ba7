"""Losses on each anchor's displacement in each step of a window. None sees the floor's lift."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from rigidformer_jax.dynamics.advance import Step
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.world.packed import PackedState, PackedWorld

Metrics = dict[str, Float[Array, ""]]

_SMOOTHING = 0.002


def _anchor_mean(values: Float[Array, "T O 4"], world: PackedWorld, mode: Mode) -> Float[Array, ""]:
    """This device's part of the mean over the real anchors of the global batch."""
    real = world.layout.real
    return jnp.where(real[:, None], values, 0).sum() / mode.sum_over_devices(len(values) * ANCHORS * real.sum())


def huber_losses(step: Step, truth: PackedState, world: PackedWorld, mode: Mode) -> Metrics:
    """The author's four terms, before and after the rigid fit, and their weighted sum.

    The author divides the position's error by the stride's square, which makes it the acceleration's.
    """
    errors = ((predicted - world.anchor_steps(truth)) / world.stride**2 for predicted in (step.free, step.rigid))
    free, rigid = (_anchor_mean(optax.huber_loss(error).sum(axis=-1), world, mode) for error in errors)
    terms = {"position_free": free, "position_rigid": rigid, "acceleration_free": free, "acceleration_rigid": rigid}
    return terms | {"loss": (10 + 1) * (free + rigid)}


def distance_losses(step: Step, truth: PackedState, world: PackedWorld, mode: Mode, *, squared: float = 0.0) -> Metrics:
    """The length d of each anchor's error, in centimetres per frame of the stride, plus `squared` times d².

    Under d alone, the rare hit which two frames cannot foretell does not drown out all the others. A network that
    can seldom tell the very frame of a hit needs d² too, or it would never predict one.
    """
    square = jnp.sum(((step.free - world.anchor_steps(truth)) / (0.01 * world.stride)) ** 2, axis=-1)
    return {"loss": _anchor_mean(jnp.sqrt(square + _SMOOTHING**2) - _SMOOTHING + squared * square, world, mode)}
