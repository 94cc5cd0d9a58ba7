"""Optimizers and their schedules, and the scale at which they see each tensor. Stored weights are always plain ones.

Each optimizer's class holds a config's `optimizer` section, and the run's length.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.network import Network, Tensors
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.rigidformer.points import PointInputs
from rigidformer_jax.scene.environment import GRAVITY

# The head's widest layer and the norm in front of it learn faster.
_FUSION = ("predictor.fusion.", "predictor.fusion_norm.")
# The compact network's hidden matrices. Its first and last layers are narrow, and are left to Adam.
_HIDDEN = ("contact_blocks.", "body_blocks.", "pool.", "tell.")
_SMALL = 2**14  # entries of a tensor
_SHORTEST_SIDE = 32  # of the other networks' hidden matrices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    learning_rate: float
    weight_decay: float
    clip_norm: float
    epochs: int
    updates_per_epoch: int
    custom: Callable[[optax.Schedule], optax.GradientTransformation] | None = None  # in place of `_after_clipping`

    def learning_rate_at(self, count: ArrayLike) -> Float[Array, ""]:
        """For the update that follows `count` earlier ones."""
        raise NotImplementedError

    def _after_clipping(self) -> list[optax.GradientTransformation]:
        raise NotImplementedError

    def transformation(self) -> optax.GradientTransformation:
        rest = [self.custom(self.learning_rate_at)] if self.custom else self._after_clipping()
        if not isinstance(rest[0], optax.GradientTransformation):
            raise InputError(f"optimizer.factory must return an optax optimizer, not a {type(rest[0]).__name__}.")
        return optax.chain(optax.stateless(self._clipped), *rest)

    def _clipped(self, gradients: optax.Updates, _: optax.Params | None) -> optax.Updates:
        """`optax.clip_by_global_norm`, traced once for each shape and not for each tensor."""
        norm = global_norm(gradients)
        return jax.tree.map(lambda x: _clip(x, norm, self.clip_norm), gradients)


@jax.jit
def global_norm(tensors: optax.Updates) -> Float[Array, ""]:
    """`optax.tree.norm`, which would take one or two kernels for every tensor, however small."""
    squares = (x**2 if x.size <= _SMALL else jnp.sum(x**2, axis=-1) for x in jax.tree.leaves(tensors))
    return jnp.sqrt(jax.lax.optimization_barrier(jnp.concatenate([x.ravel() for x in squares])).sum())


@functools.partial(jax.jit, static_argnums=2)
def _clip(x: Array, norm: Float[Array, ""], most: float) -> Array:
    return jax.lax.select(norm < most, x, x / norm * most)


@dataclasses.dataclass(frozen=True)
class AdamWRecipe(Optimizer):
    """The author's: clipping, AdamW in two groups, and a learning rate that changes once an epoch."""

    fusion_multiplier: float
    final_learning_rate: float
    warmup_epochs: int

    def learning_rate_at(self, count: ArrayLike, multiplier: float = 1.0) -> Float[Array, ""]:
        """Both groups end at the same final one."""
        peak, epoch = multiplier * self.learning_rate, jnp.asarray(count) // self.updates_per_epoch
        warming = peak * (0.1 + 0.9 * epoch / max(1, self.warmup_epochs))
        left = (self.epochs - epoch) / max(1, self.epochs - self.warmup_epochs)
        # The half cosine, in a form that keeps float32's precision near its end.
        cooling = self.final_learning_rate + (peak - self.final_learning_rate) * jnp.sin(jnp.pi / 2 * left) ** 2
        return jnp.where(epoch < self.warmup_epochs, warming, cooling)

    def _after_clipping(self) -> list[optax.GradientTransformation]:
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
        return [groups]


@dataclasses.dataclass(frozen=True)
class MuonRecipe(Optimizer):
    """Muon on the hidden matrices and Adam on the rest. The learning rate warms up, holds, and falls along a line."""

    warmup_updates: int
    hold_share: float
    final_share: float

    def learning_rate_at(self, count: ArrayLike) -> Float[Array, ""]:
        done = count / (self.epochs * self.updates_per_epoch)
        falling = jnp.interp(done, jnp.array([self.hold_share, 1]), jnp.array([1, self.final_share]))
        return self.learning_rate * falling * jnp.minimum(1, (count + 1) / max(1, self.warmup_updates))

    def _after_clipping(self) -> list[optax.GradientTransformation]:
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
        return [muon, gently]


def _is_hidden(name: str, shape: tuple[int, ...]) -> bool:
    if not name.endswith(".kernel"):
        return False
    if name.startswith(("encoder.", "decoder.", "predictor.")):
        return min(shape[-2:]) >= _SHORTEST_SIDE and ".film." not in name
    return name.startswith(_HIDDEN)


# For each of `PointInputs`. A feature that is not just one of their channels has a scale of 1.
_INPUT_SCALES = np.array([[4] * 3, [15] * 3, [0.5] * 3, [0.5, 3, 3], [1] * 3], np.float32)
_FREQUENCIES = 0.3


@dataclasses.dataclass(frozen=True)
class Standard:
    """The network as it is defined."""

    network: Network
    frame_rate: float

    def scales(self, parameters: Tensors) -> dict[str, Float[np.ndarray, "..."]]:
        """The factor from the optimizer's parameter to the weight, for the tensors where it is not 1."""
        return {}

    def start(self, drawn: Tensors) -> Tensors:
        """The first weights, from those that the network drew."""
        return drawn


@dataclasses.dataclass(frozen=True)
class Cautious(Standard):
    """For `hybrid` on few recordings, which fix a constant correction but would overfit one that varies."""

    share: float  # of the learning rate, for all but the constant offsets

    def scales(self, parameters: Tensors) -> dict[str, Float[np.ndarray, "..."]]:
        return {name: np.array(self.share, np.float32) for name in parameters if not name.endswith(".offset")}


class Scaled(Standard):
    """For the paper's network, whose inputs and outputs are in raw units: it reads steps of 1e-2 beside distances of 1,
    and writes accelerations of 1e-4. These scales bring all to about 1, and the network starts in free fall.
    """

    @functools.cached_property
    def _input_scales(self) -> list[Float[np.ndarray, "inputs 1"]]:
        """Of the encoder and the predictor. Since a subclass may choose their inputs, they are told by their values."""
        network, probe = cast(RigidFormer, self.network), np.random.default_rng(0).random((5, 1, 1, 4, 3), np.float32)
        with jax.core.eval_context():
            features = network.features(PointInputs(*jnp.asarray(probe)))
            inputs = features, network.anchor_inputs(features, jnp.zeros((1, 1, 4, network.config.anchor_width)))
        known = dict(zip(probe[:, 0, 0, 0].ravel().tolist(), _INPUT_SCALES.ravel(), strict=True))
        return [np.array([[known.get(x, 1)] for x in np.array(each)[0, 0, 0].tolist()], np.float32) for each in inputs]

    def scales(self, parameters: Tensors) -> dict[str, Float[np.ndarray, "..."]]:
        scales = {name: np.array(2e-3, np.float32) for name in ("predictor.out.kernel", "predictor.out.bias")}
        scales["encoder.trunk_dense.0.kernel"], anchors = self._input_scales
        scales["predictor.query.kernel"] = np.pad(anchors, [(0, 3), (0, 0)], constant_values=1)
        for name in parameters:
            if name.endswith(".film.hidden.kernel"):  # Its rows read the stride and the stride's square.
                scales[name] = np.array([[0.3], [0.03]], np.float32)
            elif ".film.out." in name:
                scales[name] = np.array(0.1, np.float32)
        return scales

    def start(self, drawn: Tensors) -> Tensors:
        weights = drawn | {name: drawn[name] * scale for name, scale in self.scales(drawn).items()}
        return weights | {
            "predictor.out.kernel": 0 * drawn["predictor.out.kernel"],
            "predictor.out.bias": jnp.array(np.divide(GRAVITY, self.frame_rate**2), jnp.float32),
            "frequencies": _FREQUENCIES * drawn["frequencies"],
        }
