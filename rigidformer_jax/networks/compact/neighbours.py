"""Cheap bounds that choose which pairs of convex parts are worth measuring exactly."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import matmul_f32
from rigidformer_jax.networks.compact.solids import Solids
from rigidformer_jax.world.layout import Layout

_NEIGHBOURS = 6
_PART_PAIRS = 12  # for each body, where some have several parts
_PER_OWN_PART = 3  # of one neighbour's parts


def _hemisphere(count: int) -> Float[np.ndarray, "3 count"]:
    z, angle = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.array([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z], np.float32)


_AXES = _hemisphere(32)


def _smallest(values: Float[Array, "... n"], count: int) -> tuple[Float[Array, "... count"], Int[Array, "... count"]]:
    """For a few of many, this beats sorting. Once the finite values run out, the rest are infinite."""
    found = []
    for _ in range(count):
        index = jnp.argmin(values, axis=-1)
        found.append((values.min(axis=-1), index))
        values = jnp.where(jnp.arange(values.shape[-1]) == index[..., None], jnp.inf, values)
    smallest, indices = zip(*found, strict=True)
    return jnp.stack(smallest, axis=-1), jnp.stack(indices, axis=-1)


def _near_bodies(radius: Float[Array, " O"], centre: Float[Array, "O 3"], layout: Layout) -> tuple[Array, Array]:
    """The bodies of its scene whose bounding spheres are nearest to each body's, and which of them exist."""
    scene, (groups, slots) = layout.scene, layout.scene.shape
    centre, radius = centre.reshape(groups, slots, 3), radius.reshape(groups, slots)
    gap = jnp.linalg.norm(centre[:, :, None] - centre[:, None], axis=-1) - radius[:, None]
    others = (scene[:, :, None] == scene[:, None]) & (scene[:, None] >= 0) & ~jnp.eye(slots, dtype=bool)
    gap, index = _smallest(jnp.where(others, gap, jnp.inf), _NEIGHBOURS)
    slot = index + slots * jnp.arange(groups)[:, None, None]
    return slot.reshape(-1, _NEIGHBOURS), jnp.isfinite(gap).reshape(-1, _NEIGHBOURS)


def near_parts(
    solids: Solids, arms: Float[Array, "N 64 3"], centre: Float[Array, "O 3"], layout: Layout
) -> tuple[Int[Array, "O pairs"], Int[Array, "O pairs"], Int[Array, "O pairs"], Bool[Array, "O pairs"]]:
    """For each body's pairs: its own part, the other part, that part's body, and whether the pair exists."""
    parts = solids.parts
    neighbour, exists = _near_bodies(solids.dimensions.radius, centre, layout)
    if len(parts.numbers) == 1:
        return jnp.broadcast_to(parts.first[:, None], neighbour.shape), parts.first[neighbour], neighbour, exists

    # The widest gap between two parts along some fixed axes is a lower bound on their distance.
    along = matmul_f32(arms + centre[parts.owner, None], jnp.asarray(_AXES))
    low, high = along.min(axis=1), along.max(axis=1)
    own, is_part = parts.of_body, parts.numbers < parts.counts[:, None]
    others = own[neighbour][parts.owner]
    bound = jnp.maximum(low[:, None, None] - high[others], low[others] - high[:, None, None]).max(axis=-1)
    allowed = (is_part[neighbour] & exists[..., None])[parts.owner]
    bound, number = _smallest(jnp.where(allowed, bound, jnp.inf), _PER_OWN_PART)

    by_body = jnp.where(is_part[..., None, None], bound[own], jnp.inf)
    smallest, choice = _smallest(by_body.reshape(len(own), -1), _PART_PAIRS)
    own_number, which, place = jnp.unravel_index(choice, by_body.shape[1:])
    own_part, partner = parts.first[:, None] + own_number, jnp.take_along_axis(neighbour, which, axis=1)
    return own_part, parts.first[partner] + number[own_part, which, place], partner, jnp.isfinite(smallest)
