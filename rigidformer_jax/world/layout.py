"""Where each body of a batch sits in arrays of static shape.

Letters in shapes, here and in the networks:

    T  time steps computed together      G  groups of scenes           S  scenes in a group
    L  body slots in a group             O  all body slots, G * L      K  tiles
    P  places in a tile, 64              D  token width                C  width of a point's features
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from rigidformer_jax.world.capacity import Capacity, Sizes, assign
from rigidformer_jax.world.segments import counting, filled


def on_host(array: np.ndarray) -> Array:
    """A leaf of a packed batch. It stays a NumPy array until the whole batch goes to a device."""
    return cast(Array, array)


class Layout(NamedTuple):
    stride: Float[Array, "G S"]
    scene: Int[Array, "G L"]  # which of its group's scenes a body belongs to; -1 for a spare slot

    @property
    def real(self) -> Bool[Array, " O"]:
        return self.scene.reshape(-1) >= 0

    @property
    def body_stride(self) -> Float[Array, " O"]:
        return jnp.take_along_axis(self.stride, jnp.maximum(self.scene, 0), axis=1).reshape(-1)


class Placement(NamedTuple):
    """The host's side of a layout: how to move values into it."""

    layout: Layout
    slot: Int[np.ndarray, " bodies"]  # of each body, scene after scene. A scene's slots are consecutive.
    sizes: Sizes
    capacity: Capacity

    @classmethod
    def of(cls, sizes: Sizes, strides: Real[np.ndarray, " scenes"], capacity: Capacity) -> "Placement":
        groups, per_group, bodies = capacity.groups, capacity.scenes_per_group, sizes.bodies
        assigned = assign(bodies, groups, per_group)
        spare = (0, assigned.size - len(bodies))
        load = np.pad(bodies, spare)[assigned]
        places = np.repeat(np.argsort(assigned, axis=None)[: len(bodies)], bodies)  # of each body's scene, among G * S
        first_slot = np.cumsum(load, axis=1) - load + capacity.slots * np.arange(groups)[:, None]
        slot = first_slot.reshape(-1)[places] + counting(bodies)
        scene = filled(groups * capacity.slots, slot, places % per_group, -1).reshape(groups, -1)
        stride = np.pad(strides, spare, constant_values=1)[assigned].astype(np.float32)
        return cls(Layout(on_host(stride), on_host(scene)), slot, sizes, capacity)

    @property
    def num_slots(self) -> int:
        return self.layout.scene.size

    def in_slots(self, values: Float[np.ndarray, "bodies ..."], spare: np.ndarray | float = 0) -> Float[Array, "O ..."]:
        placed = np.full((self.num_slots, *values.shape[1:]), spare, np.float32)
        placed[self.slot] = values
        return on_host(placed)
