"""Gated attention with rotary positions in three dimensions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.backend import attends_elementwise, row_major
from rigidformer_jax.geometry.arrays import matmul_f32
from rigidformer_jax.networks.layers import Dense, RMSNorm, Stack, sum_of_squares
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.precision import einsum, narrow, widen
from rigidformer_jax.networks.rigidformer.config import NetworkConfig

# Longer groups attend in blocks of queries, which bounds the memory that their scores take.
_QUERIES_AT_ONCE = 1024
_MANY_KEYS = 1024


class Rope(NamedTuple):
    """Rotates neighbouring channels of each head by angles proportional to x, y and z."""

    cos: Float[Array, "... rows 1 d"]
    sin: Float[Array, "... rows 1 d"]

    @staticmethod
    def wavenumbers(frequencies: Float[Array, " F"], head_width: int) -> Float[Array, "3 d"]:
        """Each channel's signed angle for one metre along each axis. Channels past the first 6 F do not rotate."""
        wavenumbers = jnp.kron(jnp.eye(3), (frequencies[:, None] * jnp.array([-1, 1])).reshape(1, -1))
        return jnp.pad(wavenumbers, [(0, 0), (0, head_width - wavenumbers.shape[1])])

    @classmethod
    def at(cls, positions: Float[Array, "... rows 3"], wavenumbers: Float[Array, "3 d"]) -> "Rope":
        angles = matmul_f32(positions, wavenumbers)[..., None, :]
        # Without the barrier, every head of every block would compute these again.
        return cls(*jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles))))

    def __call__(self, x: Float[Array, "... rows H d"]) -> Float[Array, "... rows H d"]:
        swapped = x.reshape(*x.shape[:-1], -1, 2)[..., ::-1].reshape(x.shape)
        return x * self.cos + swapped * self.sin


class SameScene(NamedTuple):
    """Lets rows see those of their own scene. Spare rows see each other, so that no softmax is empty."""

    queries: Int[Array, "G q"]
    keys: Int[Array, "G k"]

    def for_heads(self, heads: tuple[int, ...]) -> Bool[Array, "heads q k"]:
        """`heads` is the shape (..., G, H), which becomes one axis."""

        def repeated(x: Array) -> Array:
            return jnp.broadcast_to(x[:, None], (*heads, *x.shape[1:])).reshape(-1, *x.shape[1:])

        if self.keys.shape[1] < _MANY_KEYS:
            return repeated(self.queries[:, :, None] == self.keys[:, None])
        # A GPU's softmax is slow to read so long a mask. With the barrier, its kernel compares the scenes itself.
        queries, keys = jax.lax.optimization_barrier((repeated(self.queries), repeated(self.keys)))
        return queries[:, :, None] == keys[:, None]


class _Attention(nnx.Module):
    def __init__(self, config: NetworkConfig, rngs: nnx.Rngs, stack: Stack) -> None:
        self.heads = config.heads
        self.query_norm = RMSNorm(config.head_width, stack)
        self.key_norm = RMSNorm(config.head_width, stack)
        self.out = Dense.new(config.token_width, config.token_width, rngs, stack)

    def _rotated(self, query: Array, key: Array, query_rope: Rope, key_rope: Rope, mode: Mode) -> tuple[Array, Array]:
        # With the sums known first, the norm and the rotation are one pass, with no float32 copy between them.
        of_query, of_key = jax.lax.optimization_barrier((sum_of_squares(query), sum_of_squares(key)))
        query, key = query_rope(self.query_norm(query, of_query)), key_rope(self.key_norm(key, of_key))
        return row_major(narrow(query, mode.precision)), row_major(narrow(key, mode.precision))

    def _attend(
        self, projected: list[Array], query_rope: Rope, key_rope: Rope, mask: SameScene | None, mode: Mode
    ) -> Float[Array, "... q D"]:
        query, gate, key, value = projected
        query, key, value = (row_major(x.reshape(*x.shape[:-1], self.heads, -1)) for x in (query, key, value))
        mixed = _mix_in_blocks(*self._rotated(query, key, query_rope, key_rope, mode), value, mask, mode)
        return self.out(row_major(mixed).reshape(gate.shape) * nnx.sigmoid(gate), mode)


class SelfAttention(_Attention):
    def __init__(self, config: NetworkConfig, rngs: nnx.Rngs, stack: Stack = ()) -> None:
        super().__init__(config, rngs, stack)
        self.query_gate_key_value = Dense.new(config.token_width, 4 * config.token_width, rngs, stack)

    def __call__(
        self,
        x: Float[Array, "... rows D"],
        rope: Rope,
        scene: Int[Array, "G rows"] | None,
        mode: Mode,
        *,
        first_query: int = 0,
    ) -> Float[Array, "... rows-first_query D"]:
        """Rows before `first_query` serve only as keys and values."""
        query, gate, key, value = jnp.split(self.query_gate_key_value(x, mode), 4, axis=-1)
        projected = [query[..., first_query:, :], gate[..., first_query:, :], key, value]
        query_rope = Rope(*(table[..., first_query:, :, :] for table in rope))
        mask = None if scene is None else SameScene(scene[:, first_query:], scene)
        return self._attend(projected, query_rope, rope, mask, mode)


class CrossAttention(_Attention):
    def __init__(self, config: NetworkConfig, rngs: nnx.Rngs, stack: Stack = ()) -> None:
        super().__init__(config, rngs, stack)
        self.query_gate = Dense.new(config.token_width, 2 * config.token_width, rngs, stack)
        self.key_value = Dense.new(config.token_width, 2 * config.token_width, rngs, stack)

    def __call__(
        self,
        x: Float[Array, "... q D"],
        memory: Float[Array, "... k D"],
        rope: Rope,
        memory_rope: Rope,
        mask: SameScene,
        mode: Mode,
    ) -> Float[Array, "... q D"]:
        projected = jnp.split(self.query_gate(x, mode), 2, axis=-1) + jnp.split(
            self.key_value(memory, mode), 2, axis=-1
        )
        return self._attend(projected, rope, memory_rope, mask, mode)


def _mix(
    query: Float[Array, "... q H d"],
    key: Float[Array, "... k H d"],
    value: Float[Array, "... k H d"],
    mask: SameScene | None,
    mode: Mode,
) -> Float[Array, "... q H d"]:
    masked_scores = None if mask is None else mask.queries.size * key.shape[-3]
    elementwise = attends_elementwise(keys=key.shape[-3], masked_scores=masked_scores)
    if elementwise and mask is None:
        return _mix_few_keys(query, key, value, mode)
    # In this order the channels stay the last axis, which makes moving the heads cheap.
    queries, keys, values = (x.swapaxes(-3, -2) for x in (query, key, value))
    shape = (*queries.shape[:-1], keys.shape[-2])
    if elementwise:
        scores = jnp.sum(widen(queries)[..., :, None, :] * widen(keys)[..., None, :, :], axis=-1)
    else:
        # With more axes, a GPU's compiler spends half a minute on the tilings of the softmax.
        queries, keys, values = (row_major(x.reshape(-1, *x.shape[-2:])) for x in (queries, keys, values))
        scores = widen(einsum("bqd,bkd->bqk", queries, keys, mode.precision))
    scores = scores * query.shape[-1] ** -0.5
    if mask is not None:
        scores = jnp.where(mask.for_heads(shape[:-2]).reshape(scores.shape), scores, -jnp.inf)
    weights = mode.dropout(nnx.softmax(scores))
    if mode.attention is not None:
        mode.attention.append(weights.reshape(shape))
    if elementwise:
        terms = weights.swapaxes(-3, -2)[..., None] * widen(values)[..., None, :, :, :]
        return narrow(terms.sum(axis=-2), mode.precision)
    mixed = row_major(einsum("bqk,bkd->bqd", weights, values, mode.precision))
    return mixed.reshape(*shape[:-1], -1).swapaxes(-3, -2)


def _mix_few_keys(query: Array, key: Array, value: Array, mode: Mode) -> Array:
    queries, keys, values = (widen(x).reshape(-1, *x.shape[-3:]) for x in (query, key, value))
    scores = jnp.sum(queries[:, :, None] * keys[:, None], axis=-1) * query.shape[-1] ** -0.5
    weights = mode.dropout(nnx.softmax(scores, axis=2))
    terms = [weights[:, :, k, :, None] * values[:, None, k] for k in range(keys.shape[1])]
    return narrow(sum(terms[1:], terms[0]), mode.precision).reshape(query.shape)


def _mix_in_blocks(query: Array, key: Array, value: Array, mask: SameScene | None, mode: Mode) -> Array:
    rows = query.shape[-3]
    # A loop would draw the same dropout mask for every block.
    if rows <= _QUERIES_AT_ONCE or mask is None or mode.dropout_rate or mode.attention is not None:
        return _mix(query, key, value, mask, mode)

    count = -(-rows // _QUERIES_AT_ONCE)

    def in_blocks(x: Array, axis: int) -> Array:
        """Blocks of one length, so that all run one program. The last row fills the last."""
        x = jnp.pad(x, [(0, -rows % count * (each == axis)) for each in range(x.ndim)], mode="edge")
        return jnp.moveaxis(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis, 0)

    mix = jax.checkpoint(lambda block: _mix(block[0], key, value, mask._replace(queries=block[1]), mode))
    mixed = jnp.moveaxis(jax.lax.map(mix, (in_blocks(query, query.ndim - 3), in_blocks(mask.queries, 1))), 0, -4)
    return mixed.reshape(*query.shape[:-3], -1, *query.shape[-2:])[..., :rows, :, :]
