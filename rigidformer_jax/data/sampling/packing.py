"""Gives windows static shapes. They travel as shapes and poses, and their points are computed on the device."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.pose import UP, Pose, matmul_f32, rotation_from_vector, rotation_from_wxyz
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.scene.body import point_order
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.world.capacity import TILE, Capacity, Sizes
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import Bodies, PackedFrames
from rigidformer_jax.world.placement import in_slots, place, seat
from rigidformer_jax.world.segments import counting, filled, starts
from rigidformer_jax.world.solids import Parts, Shapes, Solids, principal


class Tracked(NamedTuple):
    """What `Windows` and `Tracks` say of each body slot."""

    properties: Float[Data, "O 3"]
    poses: Float[Data, "O 1+frames 7"]
    mirror: Float[Data, " O"]
    angle: Float[Data, " O"]

    @property
    def flip(self) -> Float[Array, "O 1 3"]:
        return jnp.pad(self.mirror[:, None, None], [(0, 0), (0, 0), (0, 2)], constant_values=1)

    def pose(self, layout: Layout) -> Pose:
        """[1+frames, O]. Its matrices reflect too, where the window is mirrored."""
        poses = self.poses.swapaxes(0, 1)
        rotation = rotation_from_wxyz(jnp.where(layout.real[:, None], poses[..., 3:], 1))
        turn = rotation_from_vector(self.angle[:, None] * UP) * self.flip
        return Pose(matmul_f32(turn, rotation), matmul_f32(turn, poses[..., :3, None])[..., 0])


class PackedPoints(NamedTuple):
    layout: Layout
    tracked: Tracked
    shapes: Float[Data, "K P 3"]

    def unpack(self) -> tuple[Bodies, Float[Array, "frames K P 3"]]:
        points = Pose(*map(self.layout.to_tiles, self.tracked.pose(self.layout))).apply(self.shapes)
        return PackedFrames(self.layout, self.tracked.properties, points[0], points[1:]).unpack()


class PackedSolids(NamedTuple):
    """Its only points are the anchors. Shapes are looked up and scaled on the device."""

    stride: Float[Data, "G S"]
    scene: Int[Data, "G L"]
    tracked: Tracked
    mesh: Int[Data, " O"]
    size: Float[Data, " O"]
    parts: Parts
    library_part: Int[Data, " N"]
    library: tuple[Shapes, Float[Data, "meshes 4 3"], Float[Data, "parts 64 3"]]

    def unpack(self) -> tuple[Bodies, Float[Array, "frames O 4 3"]]:
        layout, size = Layout.of_anchors(self.stride, self.scene), self.size
        library, mesh_anchors, corners = self.library
        anchors, spread, volume, radius = (x[self.mesh] for x in library)
        scale = size[:, None, None] * self.tracked.flip
        shapes = Shapes(anchors * scale, spread * size[:, None] ** 2, volume * size**3, radius * size)
        solids = Solids(shapes, self.parts, corners[self.library_part] * scale[self.parts.owner])
        points = self.tracked.pose(layout).apply(mesh_anchors[self.mesh] * size[:, None, None])
        return PackedFrames(layout, self.tracked.properties, points[0], points[1:], solids).unpack()


class Packer:
    sizes: Sizes  # of all scenes

    def __init__(self, tracks: Tracks) -> None:
        self.tracks = tracks

    def sizes_of(self, windows: Windows) -> Sizes:
        points = self.sizes.points[windows.bodies[windows.present]]
        return Sizes(windows.present.sum(axis=1), points, self.sizes.paired)

    def pack(self, windows: Windows, capacity: Capacity) -> PackedPoints | PackedSolids:
        raise NotImplementedError

    def _tracked(self, windows: Windows, slot: Int[np.ndarray, " bodies"], slots: int) -> Tracked:
        row, body = np.nonzero(windows.present)
        properties = self.tracks.properties[windows.bodies[row, body]]
        fields = properties, windows.poses[row, body], windows.mirror[row], windows.angle[row]
        return Tracked(*(in_slots(values, slot, slots) for values in fields))


class PointPacker(Packer):
    """For a network that reads every point."""

    def __init__(self, tracks: Tracks) -> None:
        super().__init__(tracks)
        orders = [order for dataset in tracks.datasets for orders in dataset.point_orders for order in orders]
        shapes = [
            (size * tracks.meshes[mesh].vertices[order]).astype(np.float32)
            for mesh, size, order in zip(tracks.mesh, tracks.size, orders, strict=True)
        ]
        self.sizes = Sizes(tracks.bodies, np.array([len(each) for each in shapes]))
        self._shapes, self._first_point = np.concatenate(shapes), starts(self.sizes.points)

    def pack(self, windows: Windows, capacity: Capacity) -> PackedPoints:
        placement = place(self.sizes_of(windows), windows.stride, capacity)
        return PackedPoints(
            placement.layout,
            self._tracked(windows, placement.slot, len(placement.layout.points)),
            placement.in_tiles(self._shapes, self._first_point[windows.bodies[windows.present]]),
        )


class SolidPacker(Packer):
    """For a network that reads convex parts."""

    def __init__(self, tracks: Tracks) -> None:
        super().__init__(tracks)
        if tracks.frame_rate != FRAME_RATE:
            raise InputError(
                f"the compact network has gravity at {FRAME_RATE:g} Hz built in. Record scenes at that rate."
            )
        anchors = [mesh.vertices[point_order(mesh.vertices)[:ANCHORS]] for mesh in tracks.meshes]
        shapes, corners = zip(*map(principal, map(solid_of_mesh, tracks.meshes), anchors), strict=True)
        library = Shapes(*(np.array(field, np.float32) for field in zip(*shapes, strict=True)))
        if library.volume.min() <= 0:
            raise InputError("one of the meshes has no volume, and the compact network needs one.")
        self._library = library, np.array(anchors, np.float32), np.concatenate(corners, dtype=np.float32)
        self._part_counts = np.array([len(each) for each in corners])
        # A part takes the room of a tile, so capacities count them alike.
        self.sizes = Sizes(tracks.bodies, TILE * self._part_counts[tracks.mesh], paired=False)

    def pack(self, windows: Windows, capacity: Capacity) -> PackedSolids:
        stride, scene, slot = seat(windows.present.sum(axis=1), windows.stride, capacity)
        bodies = windows.bodies[windows.present]
        mesh = self.tracks.mesh[bodies]
        parts = self._part_counts[mesh]
        library_part = np.repeat(starts(self._part_counts)[mesh], parts) + counting(parts)
        return PackedSolids(
            stride,
            scene,
            self._tracked(windows, slot, scene.size),
            filled(scene.size, slot, mesh),
            in_slots(self.tracks.size[bodies], slot, scene.size),
            Parts.of(parts, slot, slots=scene.size, total=capacity.tiles, most=capacity.tiles_per_body),
            filled(capacity.tiles, np.arange(len(library_part)), library_part),
            self._library,
        )
