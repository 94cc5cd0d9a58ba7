"""From the decoder's tokens to each anchor's acceleration. A group's rows are its R = 4 L anchors."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import UP
from rigidformer_jax.networks.layers import Dense, Readout, RMSNorm, swiglu
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.precision import narrow, widen
from rigidformer_jax.networks.rigidformer.attention import CrossAttention, Rope, SameScene, SelfAttention
from rigidformer_jax.networks.rigidformer.config import SCALES, NetworkConfig
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.networks.rigidformer.tiles import body_sum, subset
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.world.layout import Layout

# The author's norms took torch's default, the machine epsilon of the type that reached them in training.
_BFLOAT16_EPS = 2.0**-7
_FLOAT32_EPS = 2.0**-23


class PredictorContext(NamedTuple):
    reference: Float[Array, "G R 3"]  # where the anchor was when the scene began: its height, and x, y within its body
    embedded_reference: Float[Array, "G R D"]


class Scales(nnx.Module):
    """Four independent towers, one for each depth of the decoder, computed as one stack."""

    def __init__(self, config: NetworkConfig, rngs: nnx.Rngs) -> None:
        width, stack = config.token_width, (SCALES,)
        self.memory = Dense.new(width, width, rngs, stack)
        self.memory_norm = RMSNorm(width, stack, eps=_BFLOAT16_EPS)
        self.to_bodies_in = RMSNorm(width, stack, eps=_BFLOAT16_EPS)
        self.to_bodies = CrossAttention(config, rngs, stack)
        self.to_bodies_out = RMSNorm(width, stack, eps=_BFLOAT16_EPS)
        self.within_body_in = RMSNorm(width, stack, eps=_FLOAT32_EPS)
        self.within_body = SelfAttention(config, rngs, stack)
        self.within_body_out = RMSNorm(width, stack, eps=_FLOAT32_EPS)
        self.to_anchors_in = RMSNorm(width, stack, eps=_FLOAT32_EPS)
        self.to_anchors = SelfAttention(config, rngs, stack)
        self.to_anchors_out = RMSNorm(width, stack, eps=_FLOAT32_EPS)

    def __call__(
        self,
        query: Float[Array, "T G R D"],
        tokens: Float[Array, "4 T G L D"],
        anchor_rope: Rope,
        body_rope: Rope,
        layout: Layout,
        mode: Mode,
    ) -> Float[Array, "4 T G R D"]:
        scene = jnp.repeat(layout.scene, ANCHORS, axis=1)
        x = jnp.broadcast_to(widen(query), (SCALES, *query.shape))
        memory, mask = self.memory_norm(self.memory(tokens, mode)), SameScene(scene, layout.scene)
        x = self.to_bodies_out(x + self.to_bodies(self.to_bodies_in(x), memory, anchor_rope, body_rope, mask, mode))
        mode.record("after_cross", x)

        by_body = self.within_body_in(x).reshape(*tokens.shape[:-1], ANCHORS, -1)
        rope = Rope(*(table.reshape(*tokens.shape[1:-1], ANCHORS, 1, -1) for table in anchor_rope))
        x = self.within_body_out(x + self.within_body(by_body, rope, None, mode).reshape(x.shape))
        mode.record("after_within", x)

        x = self.to_anchors_out(x + self.to_anchors(self.to_anchors_in(x), anchor_rope, scene, mode))
        return mode.record("scales", x)


class Predictor(nnx.Module):
    def __init__(self, config: NetworkConfig, inputs: int, rngs: nnx.Rngs) -> None:
        width = config.token_width
        self.query = Dense.new(inputs + 3, width, rngs)
        self.scales = Scales(config, rngs)
        self.reference = Dense.new(3, width, rngs)
        self.fusion_norm = RMSNorm((SCALES + 1) * width, eps=_FLOAT32_EPS)
        self.fusion = Dense.new((SCALES + 1) * width, 4 * width, rngs)
        self.hidden_norm = RMSNorm(2 * width, eps=_BFLOAT16_EPS)
        self.hidden = Dense.new(2 * width, 2 * width, rngs)
        self.out = Readout.new(width, 3, rngs)

    def context(self, layout: Layout, shapes: Points, mode: Mode) -> PredictorContext:
        tiles, points = shapes.tiles, shapes.reference[None]
        real, size = subset(tiles, 0)
        centre = body_sum(jnp.where(real[..., None], points, 0), tiles) / size
        reference = (tiles.at_anchors(points) - (centre * (1 - UP))[:, :, None]).reshape(len(layout.scene), -1, 3)
        return PredictorContext(reference, self.reference(reference, mode))

    def __call__(
        self,
        anchor_inputs: Float[Array, "T G R _"],
        tokens: Float[Array, "4 T G L D"],
        anchor_rope: Rope,
        body_rope: Rope,
        context: PredictorContext,
        layout: Layout,
        mode: Mode,
    ) -> Float[Array, "T G R 3"]:
        reference, embedded = (jnp.broadcast_to(x, (tokens.shape[1], *x.shape)) for x in context)
        inputs = jnp.concatenate([narrow(x, mode.precision) for x in (anchor_inputs, reference)], axis=-1)
        query = mode.record("query", self.query(inputs, mode))
        scales = self.scales(query, tokens, anchor_rope, body_rope, layout, mode)
        side_by_side = jnp.moveaxis(narrow(scales, mode.precision), 0, -2).reshape(*query.shape[:-1], -1)
        x = self.fusion_norm(jnp.concatenate([side_by_side, embedded], axis=-1))
        x = self.hidden_norm(mode.dropout(swiglu(self.fusion(x, mode))))
        return self.out(mode.record("head_hidden", mode.dropout(swiglu(self.hidden(x, mode)))), mode)
