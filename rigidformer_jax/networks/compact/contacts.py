"""Where each body touches, or soon may touch, the floor and its neighbours. Nothing here is learned."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import amax, amin
from rigidformer_jax.geometry.closest import closest_points
from rigidformer_jax.geometry.pose import UP, matmul_f32, rotated, rotation_from_vector
from rigidformer_jax.networks.compact.flight import State
from rigidformer_jax.networks.compact.neighbours import near_parts, parts_of
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.solids import Solids

_TURNS = np.arange(10) * (np.pi / 5) + 0.1
# The corners that are lowest when the floor is tilted a little, or more, in ten directions. However finely a body is
# meshed, they outline what it stands on and what it would tip onto.
_TILTS = (np.array([np.cos(_TURNS), np.sin(_TURNS), 0 * _TURNS]) * np.resize([0.04, 0.35], 10)).T.astype(np.float32)
FLOOR_CONTACTS = 2 + len(_TILTS)


class Contacts(NamedTuple):
    """A body's contacts with the floor come first."""

    real: Bool[Array, "O C"]
    normal: Float[Array, "O C 3"]  # from the partner towards the body
    arm: Float[Array, "O C 3"]  # from the body's centre to the contact
    partner_arm: Float[Array, "O C 3"]
    gaps: Float[Array, "O C 3"]  # along the normal: one step ago, now, and after a step of free flight
    patch_offset: Float[Array, "O C 3"]
    patch_spread: Float[Array, "O C 3 3"]


def find_contacts(solids: Solids, state: State, layout: Layout) -> tuple[Contacts, Int[Array, "O pairs"]]:
    """The contacts, and the partner's slot for each that is not with the floor."""
    arms = matmul_f32(solids.corners, state.rotation[solids.parts.owner].mT)
    pairs, partner = _with_bodies(solids, arms, state, layout)
    floor = _with_floor(solids, arms, state, layout)
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), floor, pairs), partner


def _turned(vectors: Float[Array, "... 3"], spin: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    return rotated(vectors, rotation_from_vector(spin))


def _with_floor(solids: Solids, arms: Float[Array, "N 64 3"], state: State, layout: Layout) -> Contacts:
    bodies = len(state.centre)
    now_and_next = [jnp.broadcast_to(UP, (bodies, 3)), _turned(jnp.asarray(UP), -state.spin)]
    ups = jnp.concatenate([jnp.stack(now_and_next, axis=1), jnp.broadcast_to(UP + _TILTS, (bodies, *_TILTS.shape))], 1)
    heights = jax.lax.stop_gradient(matmul_f32(arms, ups[solids.parts.owner].mT))
    own = parts_of(solids.parts)
    part = jnp.take_along_axis(own, jnp.argmin(heights.min(axis=1)[own], axis=1), axis=1)
    corner = jnp.argmin(heights, axis=1)[part, jnp.arange(FLOOR_CONTACTS)]
    arm = arms[part, corner]

    repeats = jnp.tril(jnp.all(arm[:, :, None] == arm[:, None], axis=-1), -1).any(axis=-1)
    spin = state.spin[:, None]
    before = _turned(arm, -spin)[..., 2] - state.velocity[:, 2:]
    after = _turned(arm, spin)[..., 2] + state.next_velocity[:, 2:]
    gaps = state.centre[:, None, 2:] + jnp.stack([before, arm[..., 2], after], axis=-1)
    zeros = jnp.zeros_like(arm)
    return Contacts(layout.real[:, None] & ~repeats, zeros + UP, arm, zeros, gaps, zeros, zeros[..., None] * UP)


def _with_bodies(
    solids: Solids, arms: Float[Array, "N 64 3"], state: State, layout: Layout
) -> tuple[Contacts, Int[Array, "O pairs"]]:
    own_part, other_part, partner, real = near_parts(solids, *jax.lax.stop_gradient((arms, state.centre)), layout)
    between = state.centre[partner] - state.centre[:, None]
    own, other = arms[own_part], arms[other_part]
    closest = closest_points(
        own.reshape(-1, *arms.shape[1:]), (other + between[:, :, None]).reshape(-1, *arms.shape[1:])
    )
    normal, gap, arm, offset, spread = (x.reshape(*partner.shape, *x.shape[1:]) for x in closest)

    def gap_after(sign: int, velocity: Float[Array, "O 3"]) -> Float[Array, "O pairs"]:
        # Turning the normal backwards measures the turned corners without moving them.
        lowest = amin(jnp.sum(own * _turned(normal, -sign * state.spin[:, None])[:, :, None], axis=-1), -1)
        highest = amax(jnp.sum(other * _turned(normal, -sign * state.spin[partner])[:, :, None], axis=-1), -1)
        return lowest - highest + jnp.sum(normal * (sign * (velocity[:, None] - velocity[partner]) - between), axis=-1)

    gaps = jnp.stack([gap_after(-1, state.velocity), gap, gap_after(1, state.next_velocity)], axis=-1)
    return Contacts(real, normal, arm, arm - gap[..., None] * normal - between, gaps, offset, spread), partner
