"""A rollout that `jax.grad`, `jax.jit` and `jax.vmap` can go through."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int
from scipy.spatial.transform import Rotation

from rigidformer_jax.dynamics.unroll import scan
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.pose import Pose, rotation_from_vector, times
from rigidformer_jax.model.folding import fold
from rigidformer_jax.model.precision import resolve
from rigidformer_jax.model.trained import Model
from rigidformer_jax.scene.limits import MAX_FRAMES, check_limit
from rigidformer_jax.scene.packed import PackedFrames, origin_of
from rigidformer_jax.scene.scene import Scene


class _Geometry(NamedTuple):
    packed: PackedFrames
    slot: Int[Data, " bodies"]
    origin: Float[Data, "3"]
    pose: Pose  # of each body in the last frame, from `origin`


class Start(struct.PyTreeNode):
    """A scene at its last frame. Vary the five arrays with `replace`.

    Velocities (m/s and rad/s, in the world frame) are the means over the step that led to that frame.
    """

    velocities: Float[Array, "bodies 3"]
    angular_velocities: Float[Array, "bodies 3"]
    mass: Float[Array, " bodies"]
    friction: Float[Array, " bodies"]
    restitution: Float[Array, " bodies"]
    geometry: _Geometry = struct.field(repr=False)
    stride: int = struct.field(pytree_node=False)
    frame_rate: float = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: Model, scene: Scene) -> "Start":
        model.check(scene)
        packed, placement = model.pack([scene], slice(-2, None))
        positions = np.stack([body.positions[-2:] for body in scene.bodies], axis=1)
        rotations = np.stack([body.rotations[-2:] for body in scene.bodies], axis=1)
        seconds, origin = scene.stride / scene.frame_rate, origin_of(scene)
        turn = Rotation.from_matrix(rotations[1] @ rotations[0].mT).as_rotvec()
        mass, friction, restitution = np.stack([body.properties for body in scene.bodies], axis=1)
        geometry = _Geometry(packed, placement.slot, origin, Pose(rotations[1], positions[1] - origin))
        velocities = (positions[1] - positions[0]) / seconds
        start = cls(velocities, turn / seconds, mass, friction, restitution, geometry, scene.stride, scene.frame_rate)
        return jax.device_put(start)


class Poses(NamedTuple):
    """Each body's pose after each step. A point `x` of the body's own frame is at `rotations @ x + positions`."""

    positions: Float[Array, "steps bodies 3"]
    rotations: Float[Array, "steps bodies 3 3"]


def pure_rollout(model: Model, start: Start, num_steps: int) -> Poses:
    """The `num_steps` poses that follow `start`. Under `jax.jit`, make `num_steps` static and pass `model` in."""
    model.check_timing(start.stride, start.frame_rate)
    check_limit(num_steps, MAX_FRAMES, "steps")
    packed, slot, origin, pose = start.geometry
    for name in ("velocities", "angular_velocities", "mass", "friction", "restitution"):
        shape = (len(slot), 3) if "velocities" in name else (len(slot),)
        if jnp.shape(getattr(start, name)) != shape:
            raise InputError(f"{name} has shape {list(jnp.shape(getattr(start, name)))}, but {list(shape)} is needed.")
    layout, current = packed.layout, packed.frames[1:]

    def in_slots(values: Float[Array, "bodies ..."]) -> Float[Array, "O ..."]:
        return jnp.zeros((len(layout.points), *values.shape[1:]), values.dtype).at[slot].set(values)

    # The network sees velocity as the frame before, so that frame is made from the velocities.
    seconds = start.stride / start.frame_rate
    pivot, shift, turn = (
        layout.to_tiles(in_slots(x)[None])
        for x in (pose.translation, -seconds * start.velocities, -seconds * start.angular_velocities)
    )
    previous = current + Pose(rotation_from_vector(turn) - jnp.eye(3), shift).apply(current - pivot[:, :, None])
    properties = in_slots(jnp.stack([start.mass, start.friction, start.restitution], axis=-1))
    bodies, frames = packed._replace(properties=properties, frames=jnp.concatenate([previous, current])).unpack()

    # Kernels stay float32 here: gradients through split ones would have only bfloat16's precision.
    _, path = scan(fold(model.network, "highest"), bodies, frames, steps=num_steps, precision=resolve(model.precision))
    moved = Pose(path.pose.rotation[:, slot], path.pose.translation[:, slot])
    offset = pose.translation - layout.at_anchors(current)[0, slot].mean(axis=1)
    return Poses(moved.apply(offset[:, None])[:, :, 0] + origin, times(moved.rotation, pose.rotation))
