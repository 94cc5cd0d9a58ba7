"""Where each body touches, or soon may touch, the floor and its neighbours. Nothing here is learned."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import UP, amax, amin, matmul_f32, rotated
from rigidformer_jax.geometry.closest import closest_points
from rigidformer_jax.geometry.quaternions import from_rotation_vector, rotate
from rigidformer_jax.networks.compact.solids import Solids
from rigidformer_jax.physics.flight import velocity_after
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld

_ANGLES = np.arange(10) * (np.pi / 5) + 0.1
# The corners that are lowest when the floor is tilted a little, or more, in ten directions. However finely a body is
# meshed, they outline what it stands on and what it would tip onto.
_TILTS = (np.array([np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES]) * np.resize([0.04, 0.35], 10)).T.astype(np.float32)
FLOOR_CONTACTS = 2 + len(_TILTS)


class Kinematics(NamedTuple):
    """A state with time counted in steps."""

    rotation: Float[Array, "O 3 3"]
    axes: Float[Array, "O 3 3"]  # the principal axes in the world
    centre: Float[Array, "O 3"]
    velocity: Float[Array, "O 3"]  # over the last step
    next_velocity: Float[Array, "O 3"]  # over a step of free flight
    spin: Float[Array, "O 3"]  # over the last step, in the world frame
    fall: Float[Array, " O"]  # the speed that gravity adds in one step

    @classmethod
    def of(cls, world: PackedWorld[Solids], state: PackedState) -> "Kinematics":
        rotation, seconds, gravity = state.pose.matrix, world.time_step, jnp.asarray(world.gravity)
        velocities = state.velocities, velocity_after(state.velocities, gravity, seconds), state.angular_velocities
        velocity, next_velocity, spin = (seconds * each for each in velocities)
        axes, fall = matmul_f32(rotation, world.shapes.dimensions.axes), -gravity[2] * seconds[:, 0] ** 2
        return cls(rotation, axes, state.centres, velocity, next_velocity, spin, fall)

    def along_axes(self, vector: Float[Array, "O 3"]) -> Float[Array, "O 3"]:
        return rotated(vector, self.axes.mT)

    def in_world(self, vector: Float[Array, "O 3"]) -> Float[Array, "O 3"]:
        return rotated(vector, self.axes)


class Contacts(NamedTuple):
    """A body's contacts with the floor come first."""

    real: Bool[Array, "O C"]
    normal: Float[Array, "O C 3"]  # from the partner towards the body
    arm: Float[Array, "O C 3"]  # from the body's centre to the contact
    partner_arm: Float[Array, "O C 3"]
    gaps: Float[Array, "O C 3"]  # along the normal: one step ago, now, and after a step of free flight
    patch_offset: Float[Array, "O C 3"]
    patch_spread: Float[Array, "O C 3 3"]


def find_contacts(solids: Solids, state: Kinematics, layout: Layout) -> tuple[Contacts, Int[Array, "O pairs"]]:
    """The contacts, and the partner's slot for each that is not with the floor."""
    arms = matmul_f32(solids.parts.corners, state.rotation[solids.parts.owner].mT)
    pairs, partner = _with_bodies(solids, arms, state, layout)
    floor = _with_floor(solids, arms, state, layout)
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), floor, pairs), partner


def _spun(vectors: Float[Array, "... 3"], spin: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    return rotate(vectors, from_rotation_vector(spin))


def _with_floor(solids: Solids, arms: Float[Array, "N 64 3"], state: Kinematics, layout: Layout) -> Contacts:
    bodies = len(state.centre)
    now_and_next = [jnp.broadcast_to(UP, (bodies, 3)), _spun(jnp.asarray(UP), -state.spin)]
    ups = jnp.concatenate([jnp.stack(now_and_next, axis=1), jnp.broadcast_to(UP + _TILTS, (bodies, *_TILTS.shape))], 1)
    heights = jax.lax.stop_gradient(matmul_f32(arms, ups[solids.parts.owner].mT))
    own = solids.parts.of_body
    part = jnp.take_along_axis(own, jnp.argmin(heights.min(axis=1)[own], axis=1), axis=1)
    corner = jnp.argmin(heights, axis=1)[part, jnp.arange(FLOOR_CONTACTS)]
    arm = arms[part, corner]

    repeats = jnp.tril(jnp.all(arm[:, :, None] == arm[:, None], axis=-1), -1).any(axis=-1)
    spin = state.spin[:, None]
    before = _spun(arm, -spin)[..., 2] - state.velocity[:, 2:]
    after = _spun(arm, spin)[..., 2] + state.next_velocity[:, 2:]
    gaps = state.centre[:, None, 2:] + jnp.stack([before, arm[..., 2], after], axis=-1)
    zeros = jnp.zeros_like(arm)
    return Contacts(layout.real[:, None] & ~repeats, zeros + UP, arm, zeros, gaps, zeros, zeros[..., None] * UP)


def _with_bodies(
    solids: Solids, arms: Float[Array, "N 64 3"], state: Kinematics, layout: Layout
) -> tuple[Contacts, Int[Array, "O pairs"]]:
    own_part, other_part, partner, real = _near_parts(solids, *jax.lax.stop_gradient((arms, state.centre)), layout)
    between = state.centre[partner] - state.centre[:, None]
    own, other = arms[own_part], arms[other_part]
    closest = closest_points(
        own.reshape(-1, *arms.shape[1:]), (other + between[:, :, None]).reshape(-1, *arms.shape[1:])
    )
    normal, gap, arm, offset, spread = (x.reshape(*partner.shape, *x.shape[1:]) for x in closest)

    def gap_after(sign: int, velocity: Float[Array, "O 3"]) -> Float[Array, "O pairs"]:
        # Rotating the normal backwards measures the rotated corners without moving them.
        lowest = amin(jnp.sum(own * _spun(normal, -sign * state.spin[:, None])[:, :, None], axis=-1), -1)
        highest = amax(jnp.sum(other * _spun(normal, -sign * state.spin[partner])[:, :, None], axis=-1), -1)
        return lowest - highest + jnp.sum(normal * (sign * (velocity[:, None] - velocity[partner]) - between), axis=-1)

    gaps = jnp.stack([gap_after(-1, state.velocity), gap, gap_after(1, state.next_velocity)], axis=-1)
    return Contacts(real, normal, arm, arm - gap[..., None] * normal - between, gaps, offset, spread), partner


# In groups up to this length, multiplying by a one-hot matrix is faster than a scatter, and is reproducible.
_SHORT_GROUP = 64


class Partners(NamedTuple):
    """Moves values between bodies and the contacts that others have with them."""

    slot: Int[Array, "O pairs"]
    group_length: int

    def _of_pairs(self, values: Float[Array, "O width"]) -> Float[Array, "O pairs width"]:
        if self.group_length > _SHORT_GROUP:
            return values[self.slot]
        grouped = values.reshape(-1, self.group_length, values.shape[-1])
        chosen = jax.nn.one_hot(
            self.slot.reshape(len(grouped), -1) % self.group_length, self.group_length, dtype=values.dtype
        )
        return jnp.matmul(chosen, grouped, precision="highest").reshape(*self.slot.shape, -1)

    def of(self, values: Float[Array, "O width"], floor: tuple[float, ...] | float = 0.0) -> Float[Array, "O C width"]:
        """For each contact, its partner's values."""
        floors = jnp.broadcast_to(jnp.asarray(floor, values.dtype), (len(values), FLOOR_CONTACTS, values.shape[-1]))
        return jnp.concatenate([floors, self._of_pairs(values)], axis=1)

    def received(self, values: Float[Array, "O C width"]) -> Float[Array, "O width"]:
        """For each body, the sum over the contacts whose partner it is."""
        (total,) = jax.linear_transpose(self._of_pairs, values[:, 0])(values[:, FLOOR_CONTACTS:])
        return total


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


def _near_parts(
    solids: Solids, arms: Float[Array, "N 64 3"], centre: Float[Array, "O 3"], layout: Layout
) -> tuple[Int[Array, "O pairs"], Int[Array, "O pairs"], Int[Array, "O pairs"], Bool[Array, "O pairs"]]:
    """Cheap bounds choose the pairs to measure: a body's part, the other, its body, and whether the pair exists."""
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
