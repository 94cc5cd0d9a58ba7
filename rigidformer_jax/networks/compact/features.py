"""What the network is told about each contact.

Vectors are in the contact's own frame: the normal, the direction of sliding, and their cross product. Speeds are
compared with the contact's own, so that a slow touch and a hard hit look alike. `asinh` keeps both small and large
values readable. No feature holds a position in the world.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import UP, amin, matmul_f32, rotated
from rigidformer_jax.networks.compact.contacts import FLOOR_CONTACTS, Contacts, Kinematics, Partners
from rigidformer_jax.networks.compact.solids import Dimensions, Solids
from rigidformer_jax.world.packed import PackedWorld

FEATURES = 72
FEEDBACK = 8
_MARGIN = 0.002  # metres: about the gap at which simulated bodies rest
_SPEED = 0.01  # metres per frame: a typical speed

Scalar = Float[Array, "O C 1"]


class ContactFrames(NamedTuple):
    """Each contact's own axes and scales, which the features and the read-out both use."""

    axes: Float[Array, "O C 3 3"]  # as columns
    slip: Float[Array, "O C 3"]  # the body's velocity at the contact, relative to the partner's, in that frame
    speed: Scalar  # the slip's length, but no less than what gravity adds in two steps
    normal_speed: Scalar  # likewise, along the normal
    gap_ahead: Scalar
    mass_ratio: Scalar  # the fraction of a change of slip that the body takes, and not the partner
    gate: Scalar  # 1 near contact, falling to exactly 0 where no impulse is possible within a step

    def local(self, vector: Float[Array, "O C 3"]) -> Float[Array, "O C 3"]:
        return rotated(vector, self.axes.mT)

    def in_world(self, vector: Float[Array, "O C 3"]) -> Float[Array, "O C 3"]:
        return rotated(vector, self.axes)


def slip_of(velocity: Float[Array, "O 3"], spin: Float[Array, "O 3"], contacts: Contacts, partners: Partners) -> Array:
    other = partners.of(jnp.concatenate([velocity, spin], axis=-1))
    own = velocity[:, None] + jnp.cross(spin[:, None], contacts.arm)
    return own - other[..., :3] - jnp.cross(other[..., 3:], contacts.partner_arm)


def _reach(stride: Array) -> Array:
    return 0.05 + 0.03 * stride


def contact_frames(
    contacts: Contacts, partners: Partners, state: Kinematics, mass: Float[Array, " O"], stride: Float[Array, " O"]
) -> ContactFrames:
    normal, stride, fall = contacts.normal, stride[:, None, None], state.fall[:, None, None]
    slip = slip_of(state.velocity, state.spin, contacts, partners)
    # Without sliding, any direction across the normal will do.
    aside = jnp.cross(normal, slip + jnp.array([8e-9, 5e-9, 3e-9]))
    aside = aside / jnp.sqrt(jnp.sum(aside**2, axis=-1, keepdims=True) + 1e-24)
    axes = jnp.stack([normal, jnp.cross(aside, normal), aside], axis=-1)
    slip = rotated(slip, axes.mT)
    inverse_mass = 1 / jnp.where(mass > 0, mass, 1)[:, None]
    gate = jnp.clip(2 - 2 * amin(contacts.gaps[..., 1:], -1)[..., None] / _reach(stride), 0, 1)
    return ContactFrames(
        axes=axes,
        slip=slip,
        speed=jnp.sqrt(jnp.sum(slip**2, axis=-1, keepdims=True) + (2 * fall) ** 2 + (5e-4 * stride) ** 2),
        normal_speed=jnp.sqrt(slip[..., :1] ** 2 + (2 * fall) ** 2),
        gap_ahead=contacts.gaps[..., 2:],
        mass_ratio=inverse_mass[:, None] / (inverse_mass[:, None] + partners.of(inverse_mass)),
        gate=jnp.where(contacts.real[..., None], gate, 0),
    )


def proportions(shapes: Dimensions) -> Float[Array, "O 5"]:
    """A body's proportions, whatever its size: its spread along each axis, its reach, and how much of that it fills."""
    total = shapes.spread.sum(axis=-1, keepdims=True) + 1e-12
    reach, filling = shapes.radius[:, None] ** 2 / total, shapes.volume[:, None] / total**1.5
    return jnp.concatenate(
        [3 * shapes.spread / total - 1, jnp.log(reach / 2.5 + 1e-3), jnp.log(filling / 6 + 1e-3)], -1
    )


def _compliance(arm: Float[Array, "O C 3"], inverse_inertia: Float[Array, "O C 9"], frames: ContactFrames) -> Array:
    """How much more than its centre a body's contact point yields to an impulse, because the body rotates."""
    levers = jnp.cross(arm[..., None, :], frames.axes.mT)
    return matmul_f32(matmul_f32(levers, inverse_inertia.reshape(*arm.shape, 3)), levers.mT)


def contact_features(
    contacts: Contacts,
    partners: Partners,
    frames: ContactFrames,
    state: Kinematics,
    world: PackedWorld[Solids],
) -> Float[Array, "O C 72"]:
    _, slip, speed, normal_speed, _, ratio, gate = frames
    shapes, local, stride, fall = world.shapes.dimensions, frames.local, world.stride, state.fall[:, None, None]

    def both(values: Float[Array, "O width"], floor: tuple[float, ...] | float = 0.0) -> tuple[Array, Array]:
        other = partners.of(values, floor)
        return jnp.broadcast_to(values[:, None], other.shape), other

    # Deep overlaps do not occur in the data, so they are shown as shallow ones.
    gaps = contacts.gaps + jnp.maximum(0, -2 * _MARGIN - contacts.gaps[..., 1:2])
    now, ahead = gaps[..., 1:2], gaps[..., 2:]
    is_floor = (jnp.arange(gaps.shape[1]) < FLOOR_CONTACTS)[:, None]
    timing = [
        jnp.arcsinh(gaps / _MARGIN - 1) / 2,
        jnp.arcsinh((gaps - _MARGIN) / normal_speed),
        2 * now / _reach(stride),
        jnp.clip((ahead - _MARGIN) / normal_speed, -1.5, 1.5),
        jnp.clip((now - _MARGIN) / normal_speed, -1, 2),
        jnp.arcsinh((ahead - now) / normal_speed),
        is_floor * jnp.arcsinh((now - now[:, :1]) / 0.005) / 2,  # above the body's lowest corner
    ]
    speeds = [
        slip[..., :1] / normal_speed,
        2 * slip[..., :2] / speed,
        jnp.arcsinh(slip[..., :2] / fall) / 3,
        jnp.log(speed / (_SPEED * stride)),
        2 * fall / speed,
        2 * fall / normal_speed,
        jnp.arcsinh(local(jnp.subtract(*both(state.velocity))) / (2 * _SPEED * stride)),
    ]
    setting = [2 * ratio - 1, is_floor, jnp.log(stride) - 1, stride / 5 - 1, local(jnp.asarray(UP))]

    radii = both(shapes.radius[:, None] + 1e-6, 1.0)
    materials = both(
        jnp.stack([world.friction, world.restitution], -1), (world.floor.friction, world.floor.restitution)
    )
    bodies = [4 * (materials[0] * materials[1] - 0.3)]
    arms = contacts.arm, contacts.partner_arm
    for arm, radius, material, spin, numbers in zip(
        arms, radii, materials, both(state.spin), both(proportions(shapes)), strict=True
    ):
        bodies += [4 * (material - 0.5), jnp.log(radius / 0.7), numbers[..., ::2], 2 * local(arm) / radius]
        bodies += [jnp.arcsinh(local(spin) * radius / speed)]

    inverse = matmul_f32(state.axes / shapes.inertia[:, None], state.axes.mT).reshape(-1, 9)
    own, other = (_compliance(*pair, frames) for pair in zip(arms, both(inverse), strict=True))
    compliance = ratio[..., None] * own + (1 - ratio[..., None]) * other
    smaller = jnp.minimum(*radii)
    spread = matmul_f32(matmul_f32(frames.axes.mT, contacts.patch_spread), frames.axes) / smaller[..., None] ** 2
    leverage = [
        jnp.arcsinh(compliance[..., (0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2)] / 2),
        jnp.arcsinh(10 * spread[..., (1, 2, 1), (1, 2, 2)]),
        jnp.arcsinh(5 * local(contacts.patch_offset)[..., 1:] / smaller),
    ]
    features = [
        jnp.broadcast_to(x, (*gaps.shape[:2], x.shape[-1])) for x in timing + speeds + setting + bodies + leverage
    ]
    return jnp.where(gate > 0, jnp.concatenate(features, axis=-1), 0)


def feedback_features(frames: ContactFrames, change: Float[Array, "O C 3"]) -> Float[Array, "O C 8"]:
    """What the impulses so far, of all contacts together, do at each contact. `change` is that of its slip."""
    change = frames.local(change)
    slip, gap = frames.slip + change, frames.gap_ahead + change[..., :1] - _MARGIN
    along_normal = jnp.concatenate([change[..., :1], slip[..., :1], gap], axis=-1) / frames.normal_speed
    across = jnp.concatenate([change[..., 1:2], slip[..., 1:]], axis=-1) / frames.speed
    scaled = [along_normal, 3 * across, gap / _MARGIN, 20 * slip[..., 1:2] / frames.speed]
    return jnp.where(frames.gate > 0, jnp.arcsinh(jnp.concatenate(scaled, axis=-1)), 0)
