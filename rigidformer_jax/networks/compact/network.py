"""Predicts a linear and an angular impulse for each contact, and adds what they do to free flight.

Lever arms, mass ratios and free flight are built in. The size of an impulse, and so bounce, friction and their timing
within the step, is learned. The impulses are refined over a few rounds. Between rounds a contact learns what all of
them together do to it, and gets messages from the other contacts of both its bodies: that carries weight down a stack.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.errors import InputError, check_model_size, naming
from rigidformer_jax.geometry.arrays import amax
from rigidformer_jax.geometry.quaternions import from_rotation_vector
from rigidformer_jax.geometry.solid import Solid
from rigidformer_jax.networks.compact import features
from rigidformer_jax.networks.compact.contacts import Contacts, Kinematics, Partners, find_contacts
from rigidformer_jax.networks.compact.features import FEATURES, FEEDBACK, ContactFrames, contact_features
from rigidformer_jax.networks.compact.solids import Solids
from rigidformer_jax.networks.layers import Dense, Readout
from rigidformer_jax.networks.network import Mode, Network, Prediction
from rigidformer_jax.networks.precision import widen
from rigidformer_jax.physics.flight import tumble
from rigidformer_jax.scene.checks import check_limit
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld, Scale
from rigidformer_jax.world.world import Limits

MAX_PARTS = 128
_FAR = 3  # times outside the trained sizes
_OPENING_BLOCKS = 2


@dataclasses.dataclass(frozen=True)
class CompactConfig:
    width: int = 128
    rounds: int = 3
    # The sizes of body, in metres, that the training data covers. Scenes far outside are refused.
    least_size: float = 0.1
    greatest_size: float = 3.0

    def __post_init__(self) -> None:
        check_model_size("width", self.width)
        check_model_size("rounds", self.rounds)
        if not 0 < self.least_size <= self.greatest_size:
            raise InputError("model.least_size must be positive, and no more than model.greatest_size.")

    def check(self, solid: Solid, scale: float = 1.0) -> None:
        least, greatest = self.least_size / scale, self.greatest_size / scale
        size = np.ptp(solid.parts.reshape(-1, 3), axis=0).max()
        if not least / _FAR <= size <= greatest * _FAR:
            raise InputError(
                f"it is {size:.3g} m across, but the weights were trained on {least:g} to "
                f"{greatest:g} m. Lengths must be in metres."
            )
        if solid.volume < 1e-5 * size**3:
            raise InputError("it has no volume, and the compact network needs one. Give a flat body some thickness.")
        check_limit(len(solid.parts), MAX_PARTS, "convex parts")


def _normalised(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


class Blocks(nnx.Module):
    """Residual MLPs. Keeping their kernels in two stacks lets the optimizer treat them in one pass."""

    def __init__(self, count: int, width: int, rngs: nnx.Rngs) -> None:
        self.hidden = Dense.new(width, width, rngs, (count,))
        self.out = Dense.new(width, width, rngs, (count,))

    def __call__(self, x: Float[Array, "... width"], index: int, mode: Mode) -> Float[Array, "... width"]:
        return x + self.out[index](nnx.silu(self.hidden[index](_normalised(x), mode)), mode)


class Compact(Network[Solids, Array]):
    kind = "compact"
    config_type = CompactConfig
    shapes_type = Solids
    limits = Limits(speed=150.0, friction=3.0, restitution=1.0)

    def __init__(self, config: CompactConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        width, rounds = config.width, config.rounds
        self.embed = Dense.new(FEATURES, width, rngs)
        self.contact_blocks = Blocks(_OPENING_BLOCKS + 2 * rounds - 1, width, rngs)
        self.feedback = Dense.new(FEEDBACK, width, rngs, (rounds - 1,)) if rounds > 1 else None
        self.pool = Dense.new(2 * width, width, rngs, (rounds,))
        self.body_blocks = Blocks(rounds, width, rngs)
        self.tell = Dense.new(width, 2 * width, rngs, (rounds,))
        # Zeros, so that training starts from free flight.
        self.push = Readout.new(width, 7, None, (rounds,))
        self.inertia_hidden = Readout.new(6, 32, rngs)
        self.inertia_out = Readout.new(32, 1, None)

    def check(self, scene: Scene) -> None:
        length = (self.scale or Scale()).length
        speeds = np.linalg.norm(scene.centres[-1] - scene.centres[-2], axis=-1) / scene.time_step * length**0.5
        for index, (body, speed) in enumerate(zip(scene.bodies, speeds, strict=True)):
            with naming(f"body {index}"):
                self.config.check(body.solid, length)
                for name, value in {"velocities": speed, **body.properties._asdict()}.items():
                    self.limits.check_value(name, value)
        if scene.overlap:
            raise InputError(scene.overlap)

    def context(self, layout: Layout, shapes: Solids, mode: Mode) -> Float[Array, "O 3"]:
        """Each body's principal moments per unit of mass: those of uniform density, times a learned factor."""
        numbers = features.proportions(shapes.dimensions)
        # One function of each axis's own spread serves all three, so equal axes get equal moments.
        inputs = jnp.concatenate([numbers[:, :3, None], jnp.repeat(numbers[:, None], 3, axis=1)], axis=-1)
        factor = jnp.exp(self.inertia_out(nnx.silu(self.inertia_hidden(inputs, mode)), mode))[..., 0]
        return shapes.dimensions.inertia * factor

    def __call__(self, world: PackedWorld[Solids], context: Array, state: PackedState, mode: Mode) -> Prediction:
        states = (Kinematics.of(world, state.at(step)) for step in range(len(state.centres)))
        spin, velocity = map(jnp.stack, zip(*(self._next(world, context, each, mode) for each in states), strict=True))
        moved = world.moved(state, from_rotation_vector(spin), velocity)
        return Prediction(moved, (world.anchor_steps(moved) - world.anchor_steps(state)) / world.stride**2)

    def _next(
        self, world: PackedWorld[Solids], inertia: Float[Array, "O 3"], state: Kinematics, mode: Mode
    ) -> tuple[Float[Array, "O 3"], Float[Array, "O 3"]]:
        """The spin and the velocity over the next step."""
        with jax.named_scope("contacts"):
            contacts, partner = find_contacts(world.shapes, state, world.layout)
            partners = Partners(partner, world.layout.scene.shape[1])
        with jax.named_scope("features"):
            frames = features.contact_frames(contacts, partners, state, world.mass, world.layout.body_stride)
            x = widen(self.embed(contact_features(contacts, partners, frames, state, world), mode))

        velocity_change = spin_change = jnp.zeros_like(state.velocity)
        blocks, radius = iter(range(len(self.contact_blocks.out.offset))), world.shapes.dimensions.radius
        x = self.contact_blocks(x, next(blocks), mode)
        for number in range(self.config.rounds):
            if self.feedback is not None and number > 0:
                change = features.slip_of(velocity_change, spin_change, contacts, partners)
                x = x + self.feedback[number - 1](features.feedback_features(frames, change), mode)
            x = self.contact_blocks(x, next(blocks), mode)
            x = self.contact_blocks(x + self._from_bodies(x, frames.gate, partners, number, mode), next(blocks), mode)
            linear, angular = _impulses(self.push[number](_normalised(x), mode), contacts, partners, frames, radius)
            velocity_change += linear
            spin_change += state.in_world(state.along_axes(angular) / inertia)

        spin = state.in_world(tumble(state.along_axes(state.spin), inertia))
        return spin + spin_change, state.next_velocity + velocity_change

    def _from_bodies(self, x: Float[Array, "O C W"], gate: Array, partners: Partners, number: int, mode: Mode) -> Array:
        """Pools each body's contacts into a token, and gives each contact those of its two bodies."""
        gated = _normalised(x) * gate
        pooled = jnp.concatenate([nnx.relu(amax(gated, 1)), gated.sum(axis=1) / 4], axis=-1)
        token = self.body_blocks(widen(self.pool[number](pooled, mode)), number, mode)
        own, other = jnp.split(self.tell[number](_normalised(token), mode), 2, axis=-1)
        return own[:, None] + partners.of(other)


def _impulses(
    output: Float[Array, "O C 7"],
    contacts: Contacts,
    partners: Partners,
    frames: ContactFrames,
    radius: Float[Array, " O"],
) -> tuple[Float[Array, "O 3"], Float[Array, "O 3"]]:
    """Each body's change of momentum and of angular momentum, per unit of its mass."""
    # A body's contacts compete, so that four corners on the floor push no harder than one would.
    bid = frames.gate * jnp.exp(jnp.clip(3 * output[..., 6:], -20, 20))
    weight = frames.speed * bid / (1 + bid.sum(axis=1, keepdims=True))
    linear = frames.in_world(weight * output[..., :3])
    smaller = jnp.minimum(radius[:, None, None], partners.of(radius[:, None], jnp.inf))
    angular = frames.in_world(0.15 * smaller * weight * output[..., 3:6])
    own, other = (
        jnp.concatenate([linear, jnp.cross(arm, linear) + angular], axis=-1)
        for arm in (contacts.arm, contacts.partner_arm)
    )
    total = (frames.mass_ratio * own).sum(axis=1) + partners.received((frames.mass_ratio - 1) * other)
    return total[:, :3], total[:, 3:]
