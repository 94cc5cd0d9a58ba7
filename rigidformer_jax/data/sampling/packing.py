"""Gives windows static shapes. They travel as shapes and poses, and become a world and its states on the device."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import UP
from rigidformer_jax.geometry.quaternions import IDENTITY, from_rotation_vector, product, rotate
from rigidformer_jax.networks.compact.solids import Dimensions, Parts, Solids
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.networks.rigidformer.tiles import Tiles, lay_tiles
from rigidformer_jax.physics.flight import mean_velocities
from rigidformer_jax.scene.body import point_order
from rigidformer_jax.scene.checks import ANCHORS, Properties
from rigidformer_jax.world.capacity import TILE, Capacity, Sizes
from rigidformer_jax.world.layout import Layout, Placement, on_host
from rigidformer_jax.world.packed import PackedState, PackedWorld, Shapes, ShapesT
from rigidformer_jax.world.segments import counting, filled, starts


class PackedWindows(Protocol):
    def unpack(self) -> tuple[PackedWorld, PackedState]:
        """The world, and the state at each frame but the first, which gives a velocity."""


class Tracked(NamedTuple):
    """What `Windows` and `Tracks` say of each body slot."""

    layout: Layout
    frame_rate: np.float32
    mass: Float[Array, " O"]
    friction: Float[Array, " O"]
    restitution: Float[Array, " O"]
    centre: Float[Array, "O 3"]
    angle: Float[Array, " O"]
    mirror: Float[Array, " O"]
    positions: Float[Array, "O 1+frames 3"]
    quaternions: Float[Array, "O 1+frames 4"]

    @property
    def flip(self) -> Float[Array, "O 1 3"]:
        """A mirrored window has mirrored bodies: these factors apply in the world and in each body's own frame."""
        return jnp.pad(self.mirror[:, None, None], [(0, 0), (0, 0), (0, 2)], constant_values=1)

    def unpack(self, shapes: ShapesT) -> tuple[PackedWorld[ShapesT], PackedState, PackedState]:
        """The world, the window's states, and one with the poses of the scene's frame 0."""
        own = self.centre * self.flip[:, 0]
        world = PackedWorld(self.layout, shapes, self.mass, self.friction, self.restitution, own, self.frame_rate)
        centres = (self.positions + rotate(self.centre[:, None], self.quaternions)) * self.flip
        mirrored = jnp.concatenate([self.quaternions[..., :2], self.quaternions[..., 2:] * self.flip[..., :1]], -1)
        yaw = from_rotation_vector(self.angle[:, None] * UP)
        centres, quaternions = rotate(centres.swapaxes(0, 1), yaw), product(yaw, mirrored.swapaxes(0, 1))
        velocities = mean_velocities(centres[1:], quaternions[1:], world.time_step)
        states = PackedState(centres[2:], quaternions[2:], *velocities)
        return world, states, states.at(slice(1))._replace(centres=centres[:1], quaternions=quaternions[:1])


class PointWindows(NamedTuple):
    tracked: Tracked
    tiles: Tiles
    template: Float[Array, "K P 3"]

    def unpack(self) -> tuple[PackedWorld[Points], PackedState]:
        template = self.template * self.tiles.to_tiles(self.tracked.flip[None])[0]
        world, states, start = self.tracked.unpack(Points(self.tiles, template, template))
        return world._replace(shapes=world.shapes.replace(reference=world.shapes.mapped(start.pose)[0])), states


class SolidWindows(NamedTuple):
    """Shapes are looked up and scaled on the device."""

    tracked: Tracked
    mesh: Int[Array, " O"]
    size: Float[Array, " O"]
    dimensions: Dimensions  # of each mesh
    parts: Parts  # with the corners of all meshes' parts
    part: Int[Array, " N"]  # among those

    def unpack(self) -> tuple[PackedWorld[Solids], PackedState]:
        dimensions = jax.tree.map(lambda x: x[self.mesh], self.dimensions).scaled(self.size, self.tracked.flip)
        scale = self.size[:, None, None] * self.tracked.flip
        parts = self.parts._replace(corners=self.parts.corners[self.part] * scale[self.parts.owner])
        return self.tracked.unpack(Solids(dimensions, parts, parts))[:2]


class Packer:
    sizes: Sizes  # of all scenes

    def __init__(self, tracks: Tracks, *, centred: bool = True) -> None:
        """Unless `centred`, a mesh's origin stands for its centre of mass."""
        self.tracks = tracks
        centres = np.array([solid.centre for solid in tracks.solids]) if centred else np.zeros((len(tracks.meshes), 3))
        self._centres = centres[tracks.mesh] * tracks.size[:, None]

    def sizes_of(self, windows: Windows) -> Sizes:
        points = self.sizes.points[windows.bodies[windows.present]]
        return Sizes(windows.present.sum(axis=1), points, self.sizes.paired)

    def pack(self, windows: Windows, capacity: Capacity) -> PackedWindows:
        return self._with_shapes(*self._tracked(windows, capacity))

    def _tracked(self, windows: Windows, capacity: Capacity) -> tuple[Tracked, Int[np.ndarray, " n"], Placement]:
        placement = Placement.of(self.sizes_of(windows), windows.stride, capacity)
        tracks, place, (row, column) = self.tracks, placement.in_slots, np.nonzero(windows.present)
        bodies = windows.bodies[row, column]
        tracked = Tracked(
            placement.layout,
            np.float32(tracks.frame_rate),
            **{name: place(getattr(tracks, name)[bodies]) for name in Properties._fields},
            centre=place(self._centres[bodies]),
            angle=place(windows.angle[row]),
            mirror=place(windows.mirror[row], 1),
            positions=place(windows.positions[row, column]),
            quaternions=place(windows.quaternions[row, column], IDENTITY),
        )
        return tracked, bodies, placement

    def _with_shapes(self, tracked: Tracked, bodies: Int[np.ndarray, " n"], placement: Placement) -> PackedWindows:
        raise NotImplementedError


class PointPacker(Packer):
    def __init__(self, tracks: Tracks) -> None:
        # Points move alike about any centre, and the hulls of all views would take minutes.
        super().__init__(tracks, centred=not tracks.partial)
        orders: list = [slice(None)] * len(tracks.mesh)
        if not tracks.partial:
            orders = [order for dataset in tracks.datasets for orders in dataset.point_orders for order in orders]
        shapes = [
            (size * tracks.meshes[mesh].vertices[order] - centre).astype(np.float32)
            for mesh, size, order, centre in zip(tracks.mesh, tracks.size, orders, self._centres, strict=True)
        ]
        self.sizes = Sizes(tracks.bodies, np.array([len(each) for each in shapes]))
        self._points, self._first_point = np.concatenate(shapes), starts(self.sizes.points)

    def _with_shapes(self, tracked: Tracked, bodies: Int[np.ndarray, " n"], placement: Placement) -> PointWindows:
        tiles, source = lay_tiles(placement, self._first_point[bodies])
        return PointWindows(tracked, tiles, on_host(self._points.take(source, axis=0)))


class SolidPacker(Packer):
    def __init__(self, tracks: Tracks) -> None:
        super().__init__(tracks)
        points = (mesh.vertices for mesh in tracks.meshes)
        anchors = [(each if tracks.partial else each[point_order(each)])[:ANCHORS] for each in points]
        self._dimensions = Dimensions.of(tracks.solids, anchors)
        if self._dimensions.volume.min() <= 0:
            raise InputError("one of the meshes has no volume, and the compact network needs one.")
        self._corners = np.concatenate([solid.parts - solid.centre for solid in tracks.solids], dtype=np.float32)
        self._counts = np.array([len(solid.parts) for solid in tracks.solids])
        # A part takes the room of a tile, so capacities count them alike.
        self.sizes = Sizes(tracks.bodies, TILE * self._counts[tracks.mesh], paired=False)

    def _with_shapes(self, tracked: Tracked, bodies: Int[np.ndarray, " n"], placement: Placement) -> SolidWindows:
        mesh, capacity = self.tracks.mesh[bodies], placement.capacity
        counts = self._counts[mesh]
        part = np.repeat(starts(self._counts)[mesh], counts) + counting(counts)
        return SolidWindows(
            tracked,
            on_host(filled(placement.num_slots, placement.slot, mesh)),
            placement.in_slots(self.tracks.size[bodies]),
            self._dimensions,
            Parts.of(self._corners, counts, placement, total=capacity.tiles, most=capacity.tiles_per_body),
            on_host(filled(capacity.tiles, np.arange(len(part)), part)),
        )


def packer_for(shapes: type[Shapes]) -> type[Packer]:
    packers: dict[type[Shapes], type[Packer]] = {Points: PointPacker, Solids: SolidPacker}
    if shapes not in packers:
        raise InputError("these windows are for the learned networks. Train hybrid with --config finetune.")
    return packers[shapes]
