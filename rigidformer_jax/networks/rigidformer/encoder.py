"""From each body's points to one token for the body and one summary for each of its anchors."""

from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.backend import row_major
from rigidformer_jax.networks.layers import BatchNorm, Dense, Film, Identity, Moments, modulate
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.precision import einsum, narrow
from rigidformer_jax.networks.rigidformer.config import LEVELS, NetworkConfig
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.networks.rigidformer.tiles import Tiles, body_max, body_max_and_sum, body_sum, subset
from rigidformer_jax.world.layout import Layout

_TRUNK = (64, 64, 64, 128)


class EncoderContext(NamedTuple):
    film: Float[Array, "O 2*D"]
    weights: Float[Array, "K P 5"]  # of each point in its body's mean, then in each anchor's summary


class WideLayers(nnx.Module):
    """The layer that widens each point's features, and one more on top of it for each level.

    Each is linear and followed by BatchNorm alone. So each is one linear map of the trunk's 128 channels, which costs
    an eighth of what applying a level to the wide features would.
    """

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.dense = Dense.new(_TRUNK[-1], width, rngs, bias=False)
        self.norm = BatchNorm(width)
        self.level_dense = nnx.List([Dense.new(width, width, rngs) for _ in range(LEVELS)])
        self.level_norm = nnx.List([BatchNorm(width) for _ in range(LEVELS)])

    def merged(self, mode: Mode, moments: list[Moments] | None = None) -> list[Dense]:
        """The maps to the wide features and to each level."""
        wide = self.norm.after(self.dense, moments[0] if moments else None)
        return [wide] + [
            norm.after(wide.then(dense, mode), moments[level] if moments else None)
            for level, (dense, norm) in enumerate(zip(self.level_dense, self.level_norm, strict=True), start=1)
        ]


class Encoder(nnx.Module):
    def __init__(self, config: NetworkConfig, features: int, rngs: nnx.Rngs) -> None:
        width = config.point_width
        self.trunk_dense = nnx.List([Dense.new(*widths, rngs, bias=False) for widths in pairwise((features, *_TRUNK))])
        self.trunk_norm: nnx.List = nnx.List([BatchNorm(outputs) for outputs in _TRUNK])
        self.wide: WideLayers | nnx.List = WideLayers(width, rngs)  # a list of its maps, once folded
        self.pooled_hidden = Dense.new(2 * (1 + LEVELS) * width, 2 * width, rngs)
        self.latent = Dense.new(2 * width, width, rngs)
        self.token: Dense | Identity = Dense.new(width, config.token_width, rngs)
        self.film = Film(config.token_width, rngs)
        self.log_sigma = nnx.Param(np.log(np.array(0.1, np.float32)))
        self.anchor_hidden = Dense.new(width, config.anchor_width, rngs)
        self.anchor_out = Dense.new(config.anchor_width, config.anchor_width, None)

    def merge_layers(self) -> None:
        assert isinstance(self.token, Dense) and isinstance(self.wide, WideLayers), "the layers are merged already"
        exact = Mode("highest")
        for index, norm in enumerate(self.trunk_norm):
            self.trunk_dense[index], self.trunk_norm[index] = norm.after(self.trunk_dense[index]), Identity()
        self.wide = nnx.List(self.wide.merged(exact))
        self.latent, self.token = self.latent.then(self.token, exact), Identity()

    def context(self, layout: Layout, shapes: Points, mode: Mode) -> EncoderContext:
        tiles, points = shapes.tiles, shapes.template[None]
        # Bodies are rigid, so the distances from anchors to points are the same in every frame.
        anchors = tiles.to_tiles(tiles.at_anchors(points))
        distance = jnp.sqrt(jnp.sum((points[..., None, :] - anchors[:, :, None]) ** 2, axis=-1) + 1e-30)
        nearness = jnp.exp(-distance / (jnp.exp(self.log_sigma.get_value()) + 1e-8))
        real, _ = subset(tiles, 0)
        weights = jnp.where(real[..., None], jnp.concatenate([jnp.ones_like(nearness[..., :1]), nearness], axis=-1), 0)
        # A real body's sums are at least 1, since an anchor is one of its points.
        totals = tiles.to_tiles(jnp.maximum(body_sum(weights, tiles), 0.5))
        return EncoderContext(self.film(layout.body_stride, mode), (weights / totals[:, :, None])[0])

    def __call__(
        self, features: Float[Array, "T K P F"], context: EncoderContext, tiles: Tiles, mode: Mode
    ) -> tuple[Float[Array, "T O D"], Float[Array, "T O 4 A"]]:
        masks, sizes = zip(*(subset(tiles, halvings) for halvings in range(1 + LEVELS)), strict=True)
        trunk = features
        for dense, norm in zip(self.trunk_dense, self.trunk_norm, strict=True):
            trunk = row_major(nnx.silu(norm(dense(trunk, mode), masks[0], mode)))
        subsets = [trunk[:, :, : mask.shape[1]] for mask in masks]
        moments = [Moments(*pair, mode) for pair in zip(subsets, masks, strict=True)] if mode.batch_statistics else None
        wide, *levels = self.wide.merged(mode, moments) if isinstance(self.wide, WideLayers) else self.wide

        # Means commute with the linear map, so only the maximum needs every point's wide features.
        weighted = einsum("kpa,tkpc->tkac", context.weights, trunk, mode.precision)
        means = wide(tiles.sum_over_tiles(weighted), mode)
        # The bias commutes with the maximum, which spares its gradient a pass over all points.
        unbiased = wide.linear(trunk, mode)
        mode.record("vertex_features", wide.plus_bias(unbiased))
        pools = [wide.plus_bias(body_max(unbiased, tiles)), means[:, :, 0]]
        for level, points, mask, size in zip(levels, subsets[1:], masks[1:], sizes[1:], strict=True):
            largest, total = body_max_and_sum(jnp.where(mask[..., None], nnx.relu(level(points, mode)), 0), tiles)
            pools += [largest, narrow(total / size, mode.precision)]
        pooled = mode.record("pooled", jnp.concatenate(pools, axis=-1))

        latent = mode.record("latent", self.latent(mode.dropout(nnx.relu(self.pooled_hidden(pooled, mode))), mode))
        tokens = mode.record("tokens", modulate(self.token(latent, mode), context.film))
        return tokens, mode.record("avp", self.anchor_out(nnx.silu(self.anchor_hidden(means[:, :, 1:], mode)), mode))
