"""Bodies as convex parts, in arrays of static shape. N counts the parts of a batch, and Q those of one body."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.geometry.arrays import AffineMap, amin, matmul_f32
from rigidformer_jax.geometry.solid import CORNERS, Solid
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import round_up
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.packed import Shapes
from rigidformer_jax.world.segments import filled, starts


class Dimensions(NamedTuple):
    anchors: Float[Array, "O 4 3"]
    axes: Float[Array, "O 3 3"]  # the principal axes, as the columns of a rotation
    spread: Float[Array, "O 3"]  # the variance of the volume along each of them
    volume: Float[Array, " O"]
    radius: Float[Array, " O"]  # to the farthest corner

    @classmethod
    def of(cls, solids: Sequence[Solid], anchors: Sequence[Float[np.ndarray, "4 3"]]) -> "Dimensions":
        centres = np.array([solid.centre for solid in solids])
        spread, axes = np.linalg.eigh([solid.spread for solid in solids])
        volume, radius = np.array([(solid.volume, solid.radius) for solid in solids]).T
        fields = anchors - centres[:, None], axes * np.linalg.det(axes)[:, None, None], spread, volume, radius
        return cls(*(on_host(field.astype(np.float32)) for field in fields))

    def scaled(self, size: Float[Array, " O"], mirror: Float[Array, "O 1 3"]) -> "Dimensions":
        """`mirror` is 1 or -1 for each of the body's own axes."""
        anchors, axes = self.anchors * size[:, None, None] * mirror, self.axes * mirror * mirror.mT
        return Dimensions(anchors, axes, self.spread * size[:, None] ** 2, self.volume * size**3, self.radius * size)

    @property
    def inertia(self) -> Float[Array, "O 3"]:
        """The principal moments, per unit of mass, at uniform density."""
        return self.spread.sum(axis=-1, keepdims=True) - self.spread + 1e-12


class Parts(NamedTuple):
    owner: Int[Array, " N"]
    first: Int[Array, " O"]  # a body's parts are consecutive
    counts: Int[Array, " O"]
    numbers: Int[Array, " Q"]  # 0 to Q - 1
    corners: Float[Array, "N 64 3"]

    @classmethod
    def of(cls, corners: np.ndarray, counts: np.ndarray, placement: Placement, *, total: int, most: int) -> "Parts":
        slot, slots = placement.slot, placement.num_slots
        owner = filled(total, np.arange(counts.sum()), np.repeat(slot, counts))
        indices = owner, filled(slots, slot, starts(counts)), filled(slots, slot, counts)
        return cls(*map(on_host, (*indices, np.arange(most, dtype=np.int32), corners)))

    @property
    def of_body(self) -> Int[Array, "O Q"]:
        """Spare entries repeat the last."""
        return self.first[:, None] + jnp.minimum(self.numbers, jnp.maximum(self.counts - 1, 0)[:, None])


class Solids(Shapes):
    dimensions: Dimensions
    parts: Parts
    outline: Parts  # what the floor acts on: all of a body's points, in chunks

    paired = False

    @classmethod
    def of(cls, scenes: Sequence[Scene], placement: Placement) -> Self:
        bodies, capacity = [body for scene in scenes for body in scene.bodies], placement.capacity
        dimensions = Dimensions.of(
            [body.solid for body in bodies], [each.shape[each.order[:ANCHORS]] for each in bodies]
        )

        def packed(chunks: list[Float[np.ndarray, "_ 64 3"]], total: int, most: int) -> Parts:
            corners = np.concatenate([own - body.solid.centre for own, body in zip(chunks, bodies, strict=True)])
            corners = np.pad(corners.astype(np.float32), [(0, total - len(corners)), (0, 0), (0, 0)])
            return Parts.of(corners, np.array([len(own) for own in chunks]), placement, total=total, most=most)

        counts = [len(body.solid.parts) for body in bodies]
        # Rounded generously, so that similar scenes share a compiled program.
        room = round_up(max(128, sum(counts)), 2), round_up(max(16, *counts), 1)
        parts = packed([body.solid.parts for body in bodies], *room if max(counts) > 1 else (placement.num_slots, 1))
        points = [np.resize(body.shape, (-(-len(body.shape) // CORNERS), CORNERS, 3)) for body in bodies]
        outline = packed(points, capacity.tiles, capacity.tiles_per_body)
        return cls(jax.tree.map(placement.in_slots, dimensions), parts, outline)

    def anchors(self) -> Float[Array, "O 4 3"]:
        return self.dimensions.anchors

    def scaled(self, length: float) -> Self:
        parts = (each._replace(corners=length * each.corners) for each in (self.parts, self.outline))
        return type(self)(self.dimensions.scaled(jnp.full(1, length), jnp.ones((1, 1, 3))), *parts)

    def lowest(self, pose: AffineMap) -> Float[Array, "T O"]:
        heights = matmul_f32(self.outline.corners, pose.matrix[:, self.outline.owner, 2, :, None])[..., 0]
        return pose.offset[..., 2] + amin(amin(heights, 2)[:, self.outline.of_body], 2)
