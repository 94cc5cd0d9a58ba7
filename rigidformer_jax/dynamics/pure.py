"""A rollout that `jax.grad`, `jax.jit` and `jax.vmap` can go through."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.spatial.transform import Rotation

from rigidformer_jax.dynamics.rollout import check_starts
from rigidformer_jax.dynamics.unroll import scan
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.pose import Pose, matmul_f32, rotation_from_vector
from rigidformer_jax.networks.compact.network import Compact
from rigidformer_jax.networks.compact.scope import check_values
from rigidformer_jax.networks.folding import fold
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.precision import resolve
from rigidformer_jax.scene.checks import MAX_FRAMES, as_array, check_finite, check_limit, check_property
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.packed import PackedFrames, origin_of

# What can be varied, and its shape for one body.
_VARIED = {"velocities": (3,), "angular_velocities": (3,), "mass": (), "friction": (), "restitution": ()}
_STATIC = {"static": True}


class _Geometry(NamedTuple):
    packed: PackedFrames
    slot: Int[Data, " bodies"]
    origin: Float[Data, "3"]
    pose: Pose  # of each body in the last frame, from `origin`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """A scene at its last frame. Vary the five arrays with `replace`.

    Velocities (m/s and rad/s, in the world frame) are the means over the step that led to that frame.
    """

    velocities: Float[Array, "bodies 3"]
    angular_velocities: Float[Array, "bodies 3"]
    mass: Float[Array, " bodies"]
    friction: Float[Array, " bodies"]
    restitution: Float[Array, " bodies"]
    geometry: _Geometry = dataclasses.field(repr=False)
    stride: int = dataclasses.field(metadata=_STATIC)
    frame_rate: float = dataclasses.field(metadata=_STATIC)
    kind: str = dataclasses.field(metadata=_STATIC)  # of the network that the geometry is laid out for

    @classmethod
    def of(cls, model: Model, scene: Scene) -> "Start":
        check_starts(model, [scene], slice(-2, None))
        packed, placement = model.pack([scene], slice(-2, None))
        positions = np.stack([body.positions[-2:] for body in scene.bodies], axis=1)
        rotations = np.stack([body.rotations[-2:] for body in scene.bodies], axis=1)
        seconds, origin = scene.stride / scene.frame_rate, origin_of(scene)
        turn = Rotation.from_matrix(rotations[1] @ rotations[0].mT).as_rotvec()
        mass, friction, restitution = np.stack([body.properties for body in scene.bodies], axis=1)
        geometry = _Geometry(packed, placement.slot, origin, Pose(rotations[1], positions[1] - origin))
        velocities = (positions[1] - positions[0]) / seconds
        static = scene.stride, scene.frame_rate, model.network.kind
        return jax.device_put(cls(velocities, turn / seconds, mass, friction, restitution, geometry, *static))

    def replace(self, **values: Any) -> "Start":
        """The start with other values. They are checked as a scene's are, unless JAX is tracing them."""
        for name, value in values.items():
            if name not in _VARIED:
                raise InputError(f"a start has no {name} to vary, only {', '.join(_VARIED)}.")
            self._check(name, value)
            values[name] = jnp.asarray(value)
        return dataclasses.replace(self, **values)

    def _check(self, name: str, value: Any) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            return
        array, shape = as_array(value, name), (len(self.geometry.slot), *_VARIED[name])
        # Leading axes are for `jax.vmap`.
        if array.shape[-len(shape) :] != shape:
            raise _misshapen(name, array.shape, shape)
        for body, own in enumerate(np.moveaxis(array, -len(shape), 0)):
            with naming(f"body {body}"):
                if _VARIED[name]:
                    check_finite(own, name)
                else:
                    check_property(name, own.min())
                    check_property(name, own.max())
                if self.kind == Compact.kind:
                    check_values(name, own)


def _misshapen(name: str, shape: tuple[int, ...], needed: tuple[int, ...]) -> InputError:
    return InputError(f"{name} has shape {list(shape)}, but {list(needed)} is needed.")


class Poses(NamedTuple):
    """Each body's pose after each step. A point `x` of the body's own frame is at `rotations @ x + positions`."""

    positions: Float[Array, "steps bodies 3"]
    rotations: Float[Array, "steps bodies 3 3"]


def pure_rollout(model: Model, start: Start, num_steps: int) -> Poses:
    """The `num_steps` poses that follow `start`. Under `jax.jit`, make `num_steps` static and pass `model` in."""
    if start.kind != model.network.kind:
        raise InputError(
            f"the start was made for a {start.kind} network, but this is a {model.network.kind} one. "
            "Make it with Start.of and this model."
        )
    model.check_view()
    model.check_timing(start.stride, start.frame_rate)
    if not (isinstance(num_steps, numbers.Integral) and num_steps >= 0):
        raise InputError("num_steps must be a whole number that is not negative, and static under jax.jit.")
    check_limit(num_steps, MAX_FRAMES, "steps")
    packed, slot, origin, pose = start.geometry
    for name, own in _VARIED.items():
        if (shape := jnp.shape(getattr(start, name))) != (len(slot), *own):
            raise _misshapen(name, shape, (len(slot), *own))
        start._check(name, getattr(start, name))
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
    return Poses(moved.apply(offset[:, None])[:, :, 0] + origin, matmul_f32(moved.rotation, pose.rotation))
