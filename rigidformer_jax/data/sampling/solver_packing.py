"""Windows as the contact solver takes them: exact bodies, the velocities of an instant, and the recorded world."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.data.sampling.packing import Packer, Tracked
from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.data.scenes import recorded_scene
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.quaternions import rotate
from rigidformer_jax.networks.hybrid.colliders import Colliders, budget_for
from rigidformer_jax.physics.flight import mean_velocities
from rigidformer_jax.physics.substeps import flight_rate
from rigidformer_jax.physics.system import MAX_SUBSTEPS
from rigidformer_jax.scene.environment import Floor
from rigidformer_jax.world.capacity import TILE, Capacity, Sizes, round_up, shared_capacity
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.packed import PackedState, PackedWorld, sizes_of
from rigidformer_jax.world.segments import counting, filled, starts


class ColliderWindows(NamedTuple):
    tracked: Tracked
    colliders: Colliders
    velocities: Float[Array, "O 2 3"]  # at the instant of the first state
    gravity: Float[Array, "3"]
    floor: Floor

    def unpack(self) -> tuple[PackedWorld[Colliders], PackedState]:
        """Of the later states, only the poses are those of a solver."""
        world, states, _ = self.tracked.unpack(self.colliders)
        linear, angular = (jnp.asarray(states[2 + kind]).at[0].set(self.velocities[:, kind]) for kind in range(2))
        zeros = (jnp.zeros((*linear.shape[:2], width), linear.dtype) for width in (6, 1))
        world = world._replace(gravity=self.gravity, floor=self.floor)  # type: ignore[arg-type]
        return world, PackedState(*states[:2], linear, angular, *zeros)


class ColliderPacker(Packer):
    """For windows of one gravity and floor. It lays out all bodies once, and a batch gathers its own."""

    def __init__(self, tracks: Tracks, stride: int) -> None:
        super().__init__(tracks, centred=False)
        scenes, velocities = [], []
        for dataset in tracks.datasets:
            # A simulation's poses have no noise to average out.
            reach = stride if dataset.origin.source == "imported" else 1
            for recording, orders in zip(dataset.recordings, dataset.point_orders, strict=True):
                scenes.append(scene := recorded_scene(recording, dataset.meshes, orders, range(1)).exact)
                velocities.append(_instant_velocities(recording, scene.centres_of_mass, reach))
        sizes = sizes_of(scenes, paired=False)
        placement = Placement.of(sizes, np.ones(len(scenes)), shared_capacity(sizes))
        self._all, self._slot = Colliders.of(scenes, placement), placement.slot
        owners = np.asarray(self._all.parts.body)
        self._counts = np.bincount(owners[owners >= 0])[self._slot]
        self._centres = np.concatenate([scene.centres_of_mass for scene in scenes])
        self.sizes = Sizes(tracks.bodies, TILE * self._counts, paired=False)
        self.moments = self._all.moments[self._slot]
        self._velocities = tracks.joined(velocities)

        # Each substep that is allowed slows a gradient, so it is only several times what the motion needs in flight.
        smallest = np.minimum.reduceat(self._all.size[self._slot], tracks.first_body)
        falling = np.linalg.norm([recording.gravity for recording in tracks.recordings], axis=1) / smallest
        spin = np.array([np.linalg.norm(own[..., 3:], axis=-1).max() for own in velocities])
        in_flight = max(1, float(np.median(flight_rate(falling, spin))) * stride / tracks.frame_rate)
        self._substeps = min(MAX_SUBSTEPS, round_up(math.ceil(in_flight * (6 if tracks.bodies.max() == 1 else 16)), 1))

    def pack(self, windows: Windows, capacity: Capacity) -> ColliderWindows:
        tracked, bodies, placement = self._tracked(windows, capacity)
        counts, slots, scenes = self._counts[bodies], placement.num_slots, placement.layout.stride.size
        source = filled(slots, placement.slot, self._slot[bodies])
        part = np.repeat(starts(self._counts)[bodies], counts) + counting(counts)
        colliders = self._all.taken(source, part, np.repeat(placement.slot, counts), capacity.tiles)
        lone = scenes * bool(self.tracks.bodies.max() == 1)
        budget = budget_for(scenes, self.tracks.bodies, self._counts, capacity.tiles, width=lone)
        colliders = colliders.replace(
            free=colliders.free & placement.layout.real,
            scene=on_host(filled(slots, placement.slot, placement.sizes.scene, -1)),
            budget=budget._replace(substeps=self._substeps),
        )
        recording = self.tracks.recordings[windows.scene.max(initial=0)]
        first = self.tracks.index(windows.bodies, windows.frames[:, 1:2])[windows.present][:, 0]
        velocities = placement.in_slots(self._velocities[first].reshape(-1, 2, 3))
        floor = Floor._make(np.array([0, *recording.floor[1:]], np.float32))
        return ColliderWindows(tracked, colliders, velocities, on_host(np.array(recording.gravity, np.float32)), floor)


def _instant_velocities(
    recording: Recording, centres_of_mass: Float[np.ndarray, "bodies 3"], reach: int
) -> Float[np.ndarray, "frames bodies 6"]:
    """Those that were recorded, or else central differences over up to `reach` frames on each side."""
    quaternions, frames = recording.quaternions, np.arange(recording.num_frames)
    centres = recording.positions + rotate(centres_of_mass, quaternions)
    mean = np.concatenate(mean_velocities(centres, quaternions, 1 / recording.frame_rate), axis=-1)
    sums = np.pad(np.cumsum(mean, axis=0), [(1, 0), (0, 0), (0, 0)])
    span = np.minimum(frames, frames[::-1]).clip(0, reach)
    central = ((sums[frames + span] - sums[frames - span]) / np.maximum(2 * span, 1)[:, None, None]).astype(np.float32)
    if recording.velocities is None or recording.angular_velocities is None:
        return central
    stated = np.concatenate([recording.velocities, recording.angular_velocities], axis=-1)
    # Backward differences are half a frame late, which would pass for more friction. Frame 0 has nothing better.
    backward, instant = (abs(stated[1:-1] - x)[..., :3].mean() for x in (mean[:-1], (mean[:-1] + mean[1:]) / 2))
    return np.concatenate([stated[:1], central[1:]]) if backward < 0.8 * instant else stated
