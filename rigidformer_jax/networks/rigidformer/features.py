"""What the network is told about each point."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rigidformer_jax.geometry.nearest import to_nearest
from rigidformer_jax.geometry.pose import UP
from rigidformer_jax.world.packed import Bodies

FEATURES = 12


def point_features(
    bodies: Bodies, previous: Float[Array, "T K P 3"], current: Float[Array, "T K P 3"]
) -> Float[Array, "T K P 12"]:
    """The vector to the nearest obstacle, the last step, the way since the scene began, and the body's properties.

    An obstacle is a point of another body, or the floor. Nothing is normalised, nor divided by the stride.
    """
    layout = bodies.layout
    to_body = jax.vmap(to_nearest, (0, None))(current, layout.pairs)
    height = current[..., 2:]
    floor_is_nearer = layout.alone[:, None, None] | (height**2 < jnp.sum(to_body**2, axis=-1, keepdims=True))
    to_obstacle = jnp.where(floor_is_nearer, -height * UP, to_body)
    properties = jnp.broadcast_to(layout.to_tiles(bodies.properties[None])[:, :, None], current.shape)
    return jnp.concatenate([to_obstacle, current - previous, current - bodies.reference, properties], axis=-1)
