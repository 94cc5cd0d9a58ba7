"""Optimizers and their schedules. Each class holds a config's `optimizer` section, and the run's length."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

# The head's widest layer and the norm in front of it learn faster.
_FUSION = ("predictor.fusion.", "predictor.fusion_norm.")
# The compact network's hidden matrices. Its first and last layers are narrow, and are left to Adam.
_HIDDEN = ("contact_blocks.", "body_blocks.", "pool.", "tell.")
_LEAST_SIDE = 32  # of the other networks' hidden matrices


@dataclasses.dataclass(frozen=True)
class AdamWRecipe:
    """The author's: clipping, AdamW in two groups, and a learning rate that changes once an epoch."""

    learning_rate: float
    fusion_multiplier: float
    final_learning_rate: float
    warmup_epochs: int
    weight_decay: float
    clip_norm: float
    epochs: int
    updates_per_epoch: int

    def learning_rate_at(self, count: ArrayLike, multiplier: float = 1.0) -> Float[Array, ""]:
        """The learning rate of the update that follows `count` earlier ones. Both groups end at the same final one."""
        peak, epoch = multiplier * self.learning_rate, jnp.asarray(count) // self.updates_per_epoch
        warming = peak * (0.1 + 0.9 * epoch / max(1, self.warmup_epochs))
        left = (self.epochs - epoch) / max(1, self.epochs - self.warmup_epochs)
        # The half cosine, in a form that keeps float32's precision near its end.
        cooling = self.final_learning_rate + (peak - self.final_learning_rate) * jnp.sin(jnp.pi / 2 * left) ** 2
        return jnp.where(epoch < self.warmup_epochs, warming, cooling)

    def transformation(self) -> optax.GradientTransformation:
        def adamw(multiplier: float) -> optax.GradientTransformation:
            return optax.adamw(
                lambda count: self.learning_rate_at(count, multiplier),
                # Rounded, so that optax's float32 bias correction undoes exactly the decay that it applies.
                b2=float(np.float32(0.999)),
                weight_decay=self.weight_decay,
                mask=lambda parameters: {name: name.endswith(".kernel") for name in parameters},
            )

        groups = optax.partition(
            {"fusion": adamw(self.fusion_multiplier), "rest": adamw(1.0)},
            lambda parameters: {name: "fusion" if name.startswith(_FUSION) else "rest" for name in parameters},
        )
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), groups)


@dataclasses.dataclass(frozen=True)
class MuonRecipe:
    """Muon on the hidden matrices and Adam on the rest. The learning rate warms up, holds, and falls along a line."""

    learning_rate: float
    warmup_updates: int
    hold_share: float
    final_share: float
    weight_decay: float
    clip_norm: float
    epochs: int
    updates_per_epoch: int

    def learning_rate_at(self, count: ArrayLike) -> Float[Array, ""]:
        done = count / (self.epochs * self.updates_per_epoch)
        falling = jnp.interp(done, jnp.array([self.hold_share, 1]), jnp.array([1, self.final_share]))
        return self.learning_rate * falling * jnp.minimum(1, (count + 1) / max(1, self.warmup_updates))

    def transformation(self) -> optax.GradientTransformation:
        matrices = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
        muon = optax.contrib.muon(
            self.learning_rate_at,
            weight_decay=self.weight_decay,
            adam_b2=0.99,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda parameters: {
                name: matrices if _is_hidden(name, np.shape(x)) else None for name, x in parameters.items()
            },
        )
        # The read-out's outputs are speeds, which a full-sized step would overshoot.
        gently = optax.masked(optax.scale(0.2), lambda parameters: {name: "push." in name for name in parameters})
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), muon, gently)


def _is_hidden(name: str, shape: tuple[int, ...]) -> bool:
    if not name.endswith(".kernel"):
        return False
    if name.startswith(("encoder.", "decoder.", "predictor.")):
        return min(shape[-2:]) >= _LEAST_SIDE and ".film." not in name
    return name.startswith(_HIDDEN)
