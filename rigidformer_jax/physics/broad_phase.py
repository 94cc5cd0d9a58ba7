"""Which parts may touch soon, by sweep and prune over their bounding boxes (Ericson 2005, chapter 7.5)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import dot

# Along a skew line, no row or grid of bodies has many of them level.
_SWEEP = np.array([0.83, 0.53, 0.17], np.float32)


class Boxes(NamedTuple):
    """Each part's bounding box, along the world's axes."""

    centre: Float[Array, "P 3"]
    half_extents: Float[Array, "P 3"]
    travel: Float[Array, "P 3"]  # in the time that is looked ahead
    scene: Int[Array, " P"]  # -1 leaves the part out
    group: Int[Array, " P"]  # parts of one group never collide


class Pairs(NamedTuple):
    parts: Int[Array, "capacity 2"]  # in the order of the sweep, which does not depend on the bodies' order
    found: Int[Array, ""]  # how many, even past the capacity
    dropped: Bool[Array, " P"]  # whether a pair of this part found no room


def find_pairs(boxes: Boxes, *, capacity: int) -> Pairs:
    """The time is that of a sort, and then of the pairs that overlap along the sweep."""
    total = len(boxes.scene)
    middle, reach = (
        dot(boxes.centre + boxes.travel / 2, _SWEEP),
        dot(boxes.half_extents + abs(boxes.travel) / 2, _SWEEP),
    )
    used = boxes.scene >= 0
    ends = jnp.where(jnp.tile(used, 2), jnp.concatenate([middle - reach, middle + reach]), 0)
    scenes = jnp.tile(jnp.where(used, boxes.scene, -1 - np.arange(total)), 2)
    events = jax.lax.sort((scenes, ends, jnp.arange(2 * total)), num_keys=2)[2]
    # How many intervals have begun at each interval's two ends. Those that begin in between overlap it.
    begun = jnp.zeros_like(events).at[events].set(jnp.cumsum(events < total), unique_indices=True)
    order = jnp.zeros(total, int).at[begun[:total] - 1].set(jnp.arange(total), unique_indices=True)
    partners = (begun[total:] - begun[:total])[order]
    last = jnp.cumsum(partners)
    batch = min(capacity, 2 * total + 32)

    def examine(carry: tuple[Array, Pairs]) -> tuple[Array, Pairs]:
        done, pairs = carry
        number = done + np.arange(batch)
        place = jnp.minimum(jnp.searchsorted(last, number, side="right"), total - 1)
        both = order[jnp.stack([place, place + last[place] - number], axis=1)]
        meets = (number < last[-1]) & _meet(*(jax.tree.map(lambda x, own=own: x[own], boxes) for own in both.T))
        slot = jnp.where(meets, pairs.found + jnp.cumsum(meets) - 1, capacity)
        dropped = pairs.dropped.at[both[:, 0]].max(meets & (slot >= capacity))
        return done + batch, Pairs(pairs.parts.at[slot].set(both, mode="drop"), pairs.found + meets.sum(), dropped)

    none = Pairs(jnp.zeros((capacity, 2), int), jnp.array(0), jnp.zeros(total, bool))
    return jax.lax.while_loop(lambda carry: carry[0] < last[-1], examine, (jnp.array(0), none))[1]


def _meet(first: Boxes, second: Boxes) -> Bool[Array, " pairs"]:
    offset, travel = second.centre - first.centre, second.travel - first.travel
    near = abs(offset + travel / 2) <= first.half_extents + second.half_extents + abs(travel) / 2
    return near.all(axis=-1) & (first.group != second.group)
