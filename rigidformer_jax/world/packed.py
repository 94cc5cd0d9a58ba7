"""The world and the state as a step computes on them: in body slots, and in coordinates that begin near each scene."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import AffineMap
from rigidformer_jax.geometry.quaternions import IDENTITY, normalised, product, rotation_matrix, to_rotation_vector
from rigidformer_jax.physics.flight import mean_velocities, orientation_after
from rigidformer_jax.scene.environment import FLOOR, GRAVITY, Control, Floor
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import Capacity, Sizes, shared_capacity
from rigidformer_jax.world.layout import Layout, Placement, on_host


@dataclasses.dataclass(frozen=True)
class Scale:
    """Factors that make a scene like those that a learned network knows. Motion under gravity keeps its form if times
    grow with the square root of lengths (Froude similarity).
    """

    length: float = 1.0
    stride: float = 1.0
    mass: float = 1.0

    def __post_init__(self) -> None:
        if not all(0 < factor < np.inf for factor in dataclasses.astuple(self)):
            raise InputError(f"{self} must have positive factors.")


class PackedState(NamedTuple):
    """Units are SI, from `Scene.origin`. Velocities are the means over the step that led here, or a solver's own."""

    centres: Float[Array, "*T O 3"]  # of mass
    quaternions: Float[Array, "*T O 4"]
    velocities: Float[Array, "*T O 3"]
    angular_velocities: Float[Array, "*T O 3"]
    # Only a solver has these. See `physics.system.Motion`.
    remainder: Float[Array, "*T O 6"] | None = None
    excess: Float[Array, "*T O 1"] | None = None

    @property
    def pose(self) -> AffineMap:
        """From a body's own points, about its centre of mass, to the world."""
        return AffineMap(rotation_matrix(self.quaternions), self.centres)

    def at(self, index: int | slice | None) -> "PackedState":
        """Indexes the time axis. None adds one."""
        return jax.tree.map(lambda values: values[index], self)

    def scaled(self, length: float) -> "PackedState":
        time = length**0.5
        return PackedState(
            length * self.centres, self.quaternions, time * self.velocities, self.angular_velocities / time
        )


class Shapes(struct.PyTreeNode):
    """The bodies' shapes in the form that a network reads, each in its own frame and about its centre of mass."""

    paired: ClassVar[bool]  # whether points search for their nearest, which takes pairs of tiles

    @classmethod
    def of(cls, scenes: Sequence[Scene], placement: Placement) -> Self:
        raise NotImplementedError

    def anchors(self) -> Float[Array, "O 4 3"]:
        raise NotImplementedError

    def scaled(self, length: float) -> Self:
        raise NotImplementedError

    def lowest(self, pose: AffineMap) -> Float[Array, "T O"]:
        """The height of each body's lowest point."""
        raise NotImplementedError


ShapesT = TypeVar("ShapesT", bound=Shapes)


class PackedWorld(NamedTuple, Generic[ShapesT]):
    layout: Layout
    shapes: ShapesT
    mass: Float[Array, " O"]
    friction: Float[Array, " O"]
    restitution: Float[Array, " O"]
    centres_of_mass: Float[Array, "O 3"]  # in each mesh's frame
    frame_rate: float | np.float32 | Array
    # The defaults are what the learned networks were trained in. The floor's height is 0, or -inf if there is none.
    gravity: tuple[float, ...] = GRAVITY
    floor: Floor = FLOOR
    control: Control = Control()

    @property
    def stride(self) -> Float[Array, "O 1 1"]:
        return self.layout.body_stride[:, None, None]

    @property
    def time_step(self) -> Float[Array, "O 1"]:
        return self.layout.body_stride[:, None] / self.frame_rate

    def scaled(self, scale: Scale) -> "PackedWorld[ShapesT]":
        return self._replace(
            layout=self.layout._replace(stride=scale.stride * self.layout.stride),
            shapes=self.shapes.scaled(scale.length),
            mass=scale.mass * self.mass,
            centres_of_mass=scale.length * self.centres_of_mass,
            frame_rate=self.frame_rate * scale.stride / scale.length**0.5,
        )

    def last_step(self, state: PackedState) -> AffineMap:
        """From a body's own points to their displacements over the step that led to `state`."""
        before = orientation_after(state.quaternions, state.angular_velocities, -self.time_step)
        return AffineMap(state.pose.matrix - rotation_matrix(before), state.velocities * self.time_step)

    def anchor_steps(self, state: PackedState) -> Float[Array, "T O 4 3"]:
        return self.last_step(state)(self.shapes.anchors())

    def moved(
        self, state: PackedState, rotation: Float[Array, "T O 4"], displacement: Float[Array, "T O 3"]
    ) -> PackedState:
        """The state after a step in which each body rotates about its centre of mass, and is displaced."""
        # q and -q are one rotation. Keeping neighbours on the same side lets users interpolate them.
        quaternions = product(jnp.where(rotation[..., :1] < 0, -rotation, rotation), state.quaternions)
        velocities = displacement / self.time_step, to_rotation_vector(rotation) / self.time_step
        return PackedState(state.centres + displacement, normalised(quaternions), *velocities)


def sizes_of(scenes: Sequence[Scene], *, paired: bool) -> Sizes:
    points = [len(body.order) for scene in scenes for body in scene.bodies]
    return Sizes(np.array([len(scene.bodies) for scene in scenes], int), np.array(points, int), paired)


def pack(
    scenes: Sequence[Scene], shapes: type[ShapesT], frames: slice = slice(None), capacity: Capacity | None = None
) -> tuple[PackedWorld[ShapesT], PackedState, Placement]:
    """The world of some scenes, and the states of these frames but the first, which gives a velocity.

    Exact scenes, which have one gravity and one floor, give the state of their last frame.
    """
    sizes, frame_rate = sizes_of(scenes, paired=shapes.paired), float(scenes[0].frame_rate)
    strides = np.array([scene.stride * (frame_rate / scene.frame_rate) for scene in scenes])
    placement = Placement.of(sizes, strides, capacity or shared_capacity(sizes))
    properties = np.array([body.properties for scene in scenes for body in scene.bodies])
    mass, friction, restitution = map(placement.in_slots, properties.T)
    own = placement.in_slots(np.concatenate([scene.centres_of_mass for scene in scenes]))
    world = PackedWorld(placement.layout, shapes.of(scenes, placement), mass, friction, restitution, own, frame_rate)
    if scenes[0].is_exact:
        floor = scenes[0].floor._replace(height=0.0) if scenes[0].floor else FLOOR._replace(height=-np.inf)
        return world._replace(gravity=scenes[0].gravity, floor=floor), _instant(scenes, placement), placement

    centres = np.concatenate([scene.centres[frames] for scene in scenes], axis=1)
    quaternions = np.concatenate([scene.quaternions[frames] for scene in scenes], axis=1)
    velocities = mean_velocities(centres, quaternions, np.repeat(strides, sizes.bodies)[:, None] / frame_rate)
    at_rest = np.zeros(3), IDENTITY, np.zeros(3), np.zeros(3)
    fields = zip((centres[1:], quaternions[1:], *velocities), at_rest, strict=True)
    states = (np.stack([placement.in_slots(frame, spare) for frame in values]) for values, spare in fields)
    return world, PackedState(*map(on_host, states)), placement


def _instant(scenes: Sequence[Scene], placement: Placement) -> PackedState:
    centres, quaternions, velocities = (
        np.concatenate([getattr(scene, name)[-1] for scene in scenes])
        for name in ("centres", "quaternions", "velocities")
    )
    summed = np.concatenate([centres, velocities[:, 0]], axis=1)
    rest = velocities[:, 0], velocities[:, 1], summed - summed.astype(np.float32), np.zeros((len(centres), 1))
    return PackedState(
        placement.in_slots(centres), placement.in_slots(quaternions, IDENTITY), *map(placement.in_slots, rest)
    ).at(None)
