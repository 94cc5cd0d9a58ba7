"""The author's optimizer: clipping, AdamW in two groups, and a rate that changes once an epoch."""

import dataclasses

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

# The head's widest layer and the norm in front of it learn faster.
_FUSION = ("predictor.fusion.", "predictor.fusion_norm.")


@dataclasses.dataclass(frozen=True)
class AdamWRecipe:
    """The `optimizer` section of a config, and the run's length."""

    learning_rate: float
    fusion_multiplier: float
    final_learning_rate: float
    warmup_epochs: int
    weight_decay: float
    clip_norm: float
    epochs: int
    updates_per_epoch: int

    def rate(self, count: ArrayLike, multiplier: float = 1.0) -> Float[Array, ""]:
        """The rate of the update that follows `count` earlier ones. Both groups end at the same final rate."""
        peak, epoch = multiplier * self.learning_rate, jnp.asarray(count) // self.updates_per_epoch
        warming = peak * (0.1 + 0.9 * epoch / max(1, self.warmup_epochs))
        left = (self.epochs - epoch) / max(1, self.epochs - self.warmup_epochs)
        # The half cosine, in a form that keeps float32's precision near its end.
        cooling = self.final_learning_rate + (peak - self.final_learning_rate) * jnp.sin(jnp.pi / 2 * left) ** 2
        return jnp.where(epoch < self.warmup_epochs, warming, cooling)

    def transformation(self) -> optax.GradientTransformation:
        def adamw(multiplier: float) -> optax.GradientTransformation:
            return optax.adamw(
                lambda count: self.rate(count, multiplier),
                weight_decay=self.weight_decay,
                mask=lambda parameters: {name: name.endswith(".kernel") for name in parameters},
            )

        groups = optax.partition(
            {"fusion": adamw(self.fusion_multiplier), "rest": adamw(1.0)},
            lambda parameters: {name: "fusion" if name.startswith(_FUSION) else "rest" for name in parameters},
        )
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), groups)
