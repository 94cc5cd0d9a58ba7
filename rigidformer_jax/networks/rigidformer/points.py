"""Bodies as points, and what the network is told about each."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import UP, AffineMap, amin
from rigidformer_jax.geometry.nearest import to_nearest
from rigidformer_jax.networks.rigidformer.tiles import Tiles, lay_tiles
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.packed import PackedState, PackedWorld, Shapes
from rigidformer_jax.world.segments import starts


class Points(Shapes):
    tiles: Tiles
    template: Float[Array, "K P 3"]  # in the body's own frame
    reference: Float[Array, "K P 3"]  # in the world, when the scene began

    paired = True

    @classmethod
    def of(cls, scenes: Sequence[Scene], placement: Placement) -> Self:
        tiles, source = lay_tiles(placement, starts(placement.sizes.points))
        bodies = [(body, scene.origin) for scene in scenes for body in scene.bodies]
        template = [(body.shape - body.solid.centre).take(body.order, axis=0) for body, _ in bodies]
        reference = [(body.reference - origin).take(body.order, axis=0) for body, origin in bodies]
        return cls(
            tiles, *(on_host(np.concatenate(x, dtype=np.float32).take(source, 0)) for x in (template, reference))
        )

    def anchors(self) -> Float[Array, "O 4 3"]:
        return self.tiles.at_anchors(self.template[None])[0]

    def scaled(self, length: float) -> Self:
        return self.replace(template=length * self.template, reference=length * self.reference)

    def mapped(self, by_body: AffineMap) -> Float[Array, "T K P 3"]:
        return AffineMap(*map(self.tiles.to_tiles, by_body))(self.template)

    def lowest(self, pose: AffineMap) -> Float[Array, "T O"]:
        by_tile = amin(self.mapped(pose)[..., 2], 2)
        return by_tile if self.tiles.are_bodies else amin(by_tile[:, self.tiles.of_body], 2)

    def observe(self, world: PackedWorld, state: PackedState) -> tuple[Float[Array, "T K P 3"], Array]:
        """Where the points are, and their displacements over the last step."""
        return self.mapped(state.pose), self.mapped(world.last_step(state))


class PointInputs(NamedTuple):
    """What is known of each point. Lengths are metres. Nothing is normalised, nor divided by the stride."""

    to_obstacle: Float[Array, "... 3"]  # the vector to the nearest point of another body, or to the floor
    last_step: Float[Array, "... 3"]  # its displacement in the last step
    since_start: Float[Array, "... 3"]  # and since the scene began
    properties: Float[Array, "... 3"]  # its body's mass, friction and restitution
    positions: Float[Array, "... 3"]  # z is the height. x and y begin anywhere near the scene, so use only differences.


def point_inputs(world: PackedWorld[Points], state: PackedState) -> PointInputs:
    positions, displacements = world.shapes.observe(world, state)
    tiles = world.shapes.tiles
    to_body = jax.vmap(to_nearest, (0, None))(positions, tiles.pairs)
    height = positions[..., 2:]
    floor_is_nearer = tiles.alone[:, None, None] | (height**2 < jnp.sum(to_body**2, axis=-1, keepdims=True))
    to_obstacle = jnp.where(floor_is_nearer, -height * UP, to_body)
    properties = tiles.to_tiles(jnp.stack([world.mass, world.friction, world.restitution], axis=-1)[None])
    properties = jnp.broadcast_to(properties[:, :, None], positions.shape)
    return PointInputs(to_obstacle, displacements, positions - world.shapes.reference, properties, positions)
