"""Where each body and point of a batch sits in arrays of static shape.

Letters in shapes, here and in the model:

    T  time steps computed together      G  groups of scenes           S  scenes in a group
    L  body slots in a group             O  all body slots, G * L      K  tiles
    P  places in a tile, 64              D  token width                C  width of a point's features

A body with t tiles keeps its point of rank r in tile `r % t`, at place `r // t`. So the first half of its
farthest-point order lies in the first half of every tile, and likewise the first quarter and eighth.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.nearest import TilePairs
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.world.capacity import TILE


class Layout(NamedTuple):
    """Index arrays. Spare places repeat a real point of their tile, and spare indices point at real entries."""

    stride: Float[Data, "G S"]
    scene: Int[Data, "G L"]  # which of its group's scenes a body belongs to; -1 for a spare slot
    points: Int[Data, " O"]  # how many a body has
    anchors: Int[Data, "O 4"]  # into the K * P places
    tiles: Int[Data, "O t"]
    owner: Int[Data, " K"]
    rank: Int[Data, "K P"]  # of each place's point; past every count for a spare place
    alone: Bool[Data, " K"]  # whether the tile has no partners
    pairs: TilePairs

    @classmethod
    def of_anchors(cls, stride: Float[Array, "G S"], scene: Int[Array, "G L"]) -> "Layout":
        """For bodies whose only points are their anchors, and whose tiles are that short."""
        slot, real = jnp.arange(scene.size), scene.reshape(-1) >= 0
        rank, no_pairs = jnp.tile(jnp.arange(ANCHORS), (scene.size, 1)), TilePairs(slot, slot, slot[:, None])
        anchors, alone = ANCHORS * slot[:, None] + rank, jnp.ones_like(real)
        return cls(stride, scene, ANCHORS * real, anchors, slot[:, None], slot, rank, alone, no_pairs)

    @property
    def real(self) -> Bool[Array, " O"]:
        return self.points > 0

    @property
    def body_stride(self) -> Float[Array, " O"]:
        return jnp.take_along_axis(self.stride, jnp.maximum(self.scene, 0), axis=1).reshape(-1)

    @property
    def tiles_are_bodies(self) -> bool:
        return self.tiles.shape[-1] == 1

    def to_tiles(self, values: Float[Array, "T O ..."]) -> Float[Array, "T K ..."]:
        """Each body's value, once for each of its tiles."""
        return values if self.tiles_are_bodies else values[:, self.owner]

    def to_bodies(self, values: Float[Array, "T K ..."]) -> Float[Array, "T O t ..."]:
        """The values of each body's tiles. Spare entries repeat the first, and have no derivative."""
        if self.tiles_are_bodies:
            return values[:, :, None]
        return _gather_tiles(values, self.tiles, self.owner, self.rank[:, 0])

    def sum_over_tiles(self, values: Float[Array, "T K ..."]) -> Float[Array, "T O ..."]:
        if self.tiles_are_bodies:
            return values
        own = jnp.arange(self.tiles.shape[1]) * TILE < self.points[:, None]
        return jnp.where(own.reshape(own.shape + (1,) * (values.ndim - 2)), self.to_bodies(values), 0).sum(axis=2)

    def at_anchors(self, values: Float[Array, "T K P C"]) -> Float[Array, "T O 4 C"]:
        if self.tiles_are_bodies:
            return values[:, :, :ANCHORS]
        return values.reshape(len(values), -1, values.shape[-1])[:, self.anchors]


@jax.custom_jvp
def _gather_tiles(values: Array, tiles: Array, owner: Array, number: Array) -> Array:
    return values[:, tiles]


@_gather_tiles.defjvp
def _gather_tiles_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    gathered = _gather_tiles(*primals)
    return gathered, _scatter_tiles(tangents[0], *primals[2:], gathered.shape)


# Each tile is gathered once, so a scatter does the same. As the tangent, it makes the gradient a gather, where a
# scatter would be slow or not reproducible. The checkpoint makes a gradient keep only the indices.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=3)
def _scatter_tiles(values: Array, owner: Array, number: Array, shape: tuple[int, ...]) -> Array:
    real = (number < shape[2]).reshape(number.shape + (1,) * (values.ndim - 2))
    places = jnp.zeros(shape, values.dtype).at[:, owner, jnp.minimum(number, shape[2] - 1)]
    return places.add(jnp.where(real, values, 0), mode="promise_in_bounds")
