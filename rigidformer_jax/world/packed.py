"""Scenes in the static-shape form that the device computes on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import Capacity, Sizes, shared_capacity
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.placement import Placement, place
from rigidformer_jax.world.segments import starts


class Bodies(NamedTuple):
    """What stays the same while bodies move."""

    layout: Layout
    properties: Float[Array, "O 3"]  # mass, friction, restitution
    reference: Float[Array, "K P 3"]  # the points when the scene began
    template: Float[Array, "K P 3"]  # the points in one frame, minus the mean of their body's anchors
    solids: Any = None  # what a network asks to know of the bodies' volumes

    @classmethod
    def of(
        cls,
        layout: Layout,
        properties: Float[Array, "O 3"],
        reference: Float[Array, "K P 3"],
        frame: Float[Array, "K P 3"],
        solids: Any = None,
    ) -> "Bodies":
        """Bodies whose poses are measured from `frame`."""
        centre = layout.at_anchors(frame[None]).mean(axis=2, keepdims=True)
        return cls(layout, properties, reference, frame - layout.to_tiles(centre)[0], solids)


class PackedFrames(NamedTuple):
    """Some frames of some scenes."""

    layout: Layout
    properties: Float[Data, "O 3"]
    reference: Float[Data, "K P 3"]
    frames: Float[Data, "frames K P 3"]
    solids: Any = None

    def unpack(self) -> tuple[Bodies, Float[Array, "frames K P 3"]]:
        """The bodies, with poses measured from the second frame, and the frames."""
        return Bodies.of(self.layout, self.properties, self.reference, self.frames[1], self.solids), self.frames


def sizes_of(scenes: Sequence[Scene], *, paired: bool) -> Sizes:
    points = [len(body.order) for scene in scenes for body in scene.bodies]
    return Sizes(np.array([len(scene.bodies) for scene in scenes], int), np.array(points, int), paired)


def origin_of(scene: Scene) -> Float[np.ndarray, "3"]:
    """A point of the floor near the scene. Only differences matter, and float32 resolves them best from here."""
    centre = np.mean([body.reference[body.order[0]] for body in scene.bodies], axis=0, dtype=np.float64) * np.array(
        [1, 1, 0]
    )
    # Points that are float32 already are not rounded a second time: near the origin they stay as they are.
    return centre if scene.dtype == np.float64 else np.round(centre / 16) * 16


def pack(
    scenes: Sequence[Scene], frames: slice = slice(None), capacity: Capacity | None = None, *, paired: bool = True
) -> tuple[PackedFrames, Placement]:
    """Packs these frames of the scenes, each moved to its `origin_of`."""
    sizes = sizes_of(scenes, paired=paired)
    placement = place(sizes, np.array([scene.stride for scene in scenes], int), capacity or shared_capacity(sizes))
    points = []
    for scene in scenes:
        origin = origin_of(scene)
        for body in scene.bodies:
            path = np.concatenate([body.reference[None], body.rigid_points[frames]])
            points.append(np.take(path - origin if origin.any() else path, body.order, axis=1))
    reference, *tiled = (
        placement.in_tiles(frame, starts(sizes.points)) for frame in np.concatenate(points, axis=1, dtype=np.float32)
    )
    properties = placement.in_slots(np.array([body.properties for scene in scenes for body in scene.bodies]))
    return PackedFrames(placement.layout, properties, reference, np.stack(tiled)), placement


def slots_by_scene(scenes: Sequence[Scene], placement: Placement) -> list[Int[np.ndarray, " bodies"]]:
    """Where `pack` put each scene's bodies."""
    return np.split(placement.slot, starts(np.array([len(scene.bodies) for scene in scenes]))[1:])
