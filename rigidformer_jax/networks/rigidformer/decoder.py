"""The transformer in which the bodies of a scene attend to each other and to the scene's register tokens.

A group's rows are the registers of its S scenes, followed by its L body slots.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from rigidformer_jax.networks.layers import Dense, Film, RMSNorm, initial, modulate, swiglu
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.rigidformer.attention import Rope, SelfAttention
from rigidformer_jax.networks.rigidformer.config import REGISTERS, NetworkConfig
from rigidformer_jax.world.layout import Layout


def _scene_of_rows(layout: Layout) -> Int[Array, "G rows"]:
    groups, scenes = layout.stride.shape
    registers = jnp.broadcast_to(jnp.arange(scenes * REGISTERS) // REGISTERS, (groups, scenes * REGISTERS))
    return jnp.concatenate([registers, layout.scene], axis=1)


def _drop_path(x: Float[Array, "T G rows D"], scene: Int[Array, "G rows"], scenes: int, mode: Mode) -> Array:
    """Dropout, and then the loss of the whole branch with one draw for each scene and step."""
    if not mode.dropout_rate:
        return x
    kept = mode.dropout(jnp.ones((*x.shape[:2], scenes), x.dtype))
    return mode.dropout(x) * jnp.take_along_axis(kept, jnp.maximum(scene, 0)[None], axis=2)[..., None]


class DecoderLayer(nnx.Module):
    def __init__(self, config: NetworkConfig, rngs: nnx.Rngs) -> None:
        width = config.token_width
        self.attention_norm = RMSNorm(width)
        self.attention = SelfAttention(config, rngs)
        self.film = Film(width, rngs)
        self.feedforward_norm = RMSNorm(width)
        self.value_gate = Dense.new(width, 2 * config.feedforward_width, rngs)
        self.out = Dense.new(config.feedforward_width, width, rngs)

    def __call__(
        self, x: Float[Array, "T G rows D"], film: Array, rope: Rope, layout: Layout, mode: Mode, *, first_row: int
    ) -> Float[Array, "T G rows-first_row D"]:
        scene, scenes = _scene_of_rows(layout), layout.stride.shape[1]
        attended = self.attention(self.attention_norm(x), rope, scene, mode, first_query=first_row)
        x, scene = x[:, :, first_row:], scene[:, first_row:]
        # FiLM scales the residual stream itself, as it does in the author's model.
        x = modulate(x + _drop_path(attended, scene, scenes, mode), film[:, first_row:])
        hidden = mode.dropout(swiglu(self.value_gate(self.feedforward_norm(x), mode)))
        return x + _drop_path(self.out(hidden, mode), scene, scenes, mode)


class Decoder(nnx.Module):
    def __init__(self, config: NetworkConfig, rngs: nnx.Rngs) -> None:
        width = config.token_width
        self.registers = nnx.Param(initial(rngs, (REGISTERS, width), 50, normal=True))
        self.layers = nnx.List([DecoderLayer(config, rngs) for _ in range(config.depth)])
        self.mix_queries = nnx.Param(np.zeros((max(1, config.depth - 1), width), np.float32))
        self.mix_norm = RMSNorm(width)
        self.out_norm = RMSNorm(width)

    def context(self, layout: Layout, mode: Mode) -> list[Float[Array, "G rows 2*D"]]:
        """Each layer's FiLM."""
        stride = jnp.take_along_axis(layout.stride, jnp.maximum(_scene_of_rows(layout), 0), axis=1)
        return [layer.film(stride, mode) for layer in self.layers]

    def __call__(
        self,
        tokens: Float[Array, "T G L D"],
        centres: Float[Array, "T G L 3"],
        wavenumbers: Float[Array, "3 d"],
        films: list[Array],
        layout: Layout,
        mode: Mode,
    ) -> Float[Array, "4 T G L D"]:
        """The bodies' tokens before the first layer, after it, after the second, and at the end."""
        registers = jnp.tile(self.registers.get_value(), (*tokens.shape[:2], layout.stride.shape[1], 1))
        first_body = registers.shape[2]
        start = jnp.concatenate([registers, tokens], axis=2)
        positions = jnp.pad(centres - _scene_mean(centres, layout), [(0, 0), (0, 0), (first_body, 0), (0, 0)])
        rope = Rope.at(positions, wavenumbers)

        x, added, outputs, last = start, jnp.zeros_like(start), [], len(self.layers) - 1
        for depth, (layer, film) in enumerate(zip(self.layers, films, strict=True)):
            # Nothing reads the registers after the last layer.
            first_row = first_body if depth == last else 0
            y = mode.record(f"decoder_layer{depth}", layer(x, film, rope, layout, mode, first_row=first_row))
            outputs.append(y[:, :, first_body - first_row :])
            added = added[:, :, first_row:] + (y - x[:, :, first_row:])
            # The final mix reuses the last layer's query.
            x = self._mix(start[:, :, first_row:], added, self.mix_queries.get_value()[max(0, min(depth, last - 1))])
        final = mode.record("decoder_final", self.out_norm(x))
        return jnp.stack([tokens, outputs[0], outputs[min(1, last)], final])

    def _mix(self, start: Float[Array, "... D"], added: Float[Array, "... D"], query: Float[Array, " D"]) -> Array:
        """A learned blend, for each row, of the decoder's input and the sum of what the layers have added."""
        start_score, added_score = (jnp.sum(self.mix_norm(x) * query, axis=-1, keepdims=True) for x in (start, added))
        return added + nnx.sigmoid(start_score - added_score) * (start - added)


def _scene_mean(values: Float[Array, "T G L 3"], layout: Layout) -> Float[Array, "T G L 3"]:
    """For each body, the mean over the bodies of its scene."""
    member = (layout.scene[..., None] == jnp.arange(layout.stride.shape[1]))[..., None]
    means = jnp.where(member, values[..., None, :], 0).sum(axis=2) / jnp.maximum(member.sum(axis=1), 1)
    return jnp.where(member, means[:, :, None], 0).sum(axis=3)
