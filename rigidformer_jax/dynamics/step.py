"""One step: the network, Verlet integration, the rigid fit and the floor."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import amin
from rigidformer_jax.geometry.kabsch import kabsch
from rigidformer_jax.geometry.pose import UP, Pose
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.network import Network
from rigidformer_jax.scene.environment import ALLOWED_DEPTH
from rigidformer_jax.world.packed import Bodies


class Motion(NamedTuple):
    """Where accelerations take each body, before the floor acts."""

    free_anchors: Float[Array, "T O 4 3"]
    rigid_anchors: Float[Array, "T O 4 3"]
    pose: Pose  # of `Bodies.template`


class Step(NamedTuple):
    acceleration: Float[Array, "T O 4 3"]
    motion: Motion
    pose: Pose  # with the floor's lift
    points: Float[Array, "T K P 3"]


def integrate(
    bodies: Bodies,
    acceleration: Float[Array, "T O 4 3"],
    previous: Float[Array, "T K P 3"],
    current: Float[Array, "T K P 3"],
) -> Motion:
    """Moves each anchor on its own, and then finds the rigid motion that comes closest."""
    layout = bodies.layout
    stride = layout.body_stride[:, None, None]
    free = stride**2 * acceleration + 2 * layout.at_anchors(current) - layout.at_anchors(previous)
    template = layout.at_anchors(bodies.template[None])
    pose = kabsch(template, free)
    return Motion(free, pose.apply(template), pose)


def place_points(bodies: Bodies, pose: Pose) -> Float[Array, "T K P 3"]:
    return Pose(*map(bodies.layout.to_tiles, pose)).apply(bodies.template)


def rest_on_floor(bodies: Bodies, pose: Pose) -> Pose:
    """Raises each body that has sunk deeper than `ALLOWED_DEPTH`."""
    layout = bodies.layout
    lowest_by_tile = amin(place_points(bodies, pose)[..., 2], 2)
    lowest = lowest_by_tile if layout.tiles_are_bodies else amin(lowest_by_tile[:, layout.tiles], 2)
    # The lift becomes part of the next step's velocity, as it does in the author's rollout.
    return pose.translated(jnp.maximum(0.0, -ALLOWED_DEPTH - lowest)[..., None] * UP)


def step(
    network: Network,
    bodies: Bodies,
    context: Any,
    previous: Float[Array, "T K P 3"],
    current: Float[Array, "T K P 3"],
    mode: Mode,
) -> Step:
    acceleration = network(bodies, context, previous, current, mode)
    motion = integrate(bodies, acceleration, previous, current)
    pose = rest_on_floor(bodies, motion.pose)
    return Step(acceleration, motion, pose, place_points(bodies, pose))
