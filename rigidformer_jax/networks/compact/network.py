"""Predicts a push and a twist for each contact, and adds what they do to free flight.

Lever arms, mass ratios and free flight are built in. How hard a contact pushes, and so bounce, friction and their
timing within the step, is learned. The pushes are refined over a few rounds. Between rounds a contact learns what all
pushes together do to it, and hears from the other contacts of both its bodies: that carries weight down a stack.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.arrays import amax
from rigidformer_jax.networks.compact.contacts import Contacts, find_contacts
from rigidformer_jax.networks.compact.features import (
    FEATURES,
    FEEDBACK,
    Situation,
    assess,
    contact_features,
    feedback_features,
    shape_numbers,
    slip_of,
)
from rigidformer_jax.networks.compact.flight import State, anchor_steps, tumble, uniform_inertia
from rigidformer_jax.networks.compact.partners import Partners
from rigidformer_jax.networks.compact.scope import check_scope
from rigidformer_jax.networks.layers import Dense, Readout, Rng
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.network import Network
from rigidformer_jax.networks.precision import widen
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.packed import Bodies
from rigidformer_jax.world.placement import Placement
from rigidformer_jax.world.solids import Solids, pack_solids

_OPENING_BLOCKS = 2


@dataclasses.dataclass(frozen=True)
class CompactConfig:
    width: int = 128
    rounds: int = 3
    # The sizes of body, in metres, that the training data covers. Scenes far outside are refused.
    least_size: float = 0.1
    greatest_size: float = 3.0

    def __post_init__(self) -> None:
        if not all(isinstance(count, int) and count > 0 for count in (self.width, self.rounds)):
            raise InputError("model.width and model.rounds must be positive whole numbers.")
        if not 0 < self.least_size <= self.greatest_size:
            raise InputError("model.least_size must be positive, and no more than model.greatest_size.")


def _normalised(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


class Blocks(nnx.Module):
    """Residual MLPs. Keeping their kernels in two stacks lets the optimizer treat them in one pass."""

    def __init__(self, count: int, width: int, rng: Rng) -> None:
        self.hidden = Dense.new(width, width, rng, (count,))
        self.out = Dense.new(width, width, rng, (count,))

    def __call__(self, x: Float[Array, "... width"], index: int, mode: Mode) -> Float[Array, "... width"]:
        return x + self.out[index](nnx.silu(self.hidden[index](_normalised(x), mode)), mode)


class Compact(Network):
    kind = "compact"
    config_type = CompactConfig
    searches_points = False

    def __init__(self, config: CompactConfig, rng: Rng = None) -> None:
        super().__init__(config)
        width, rounds = config.width, config.rounds
        self.embed = Dense.new(FEATURES, width, rng)
        self.contact_blocks = Blocks(_OPENING_BLOCKS + 2 * rounds - 1, width, rng)
        self.feedback = Dense.new(FEEDBACK, width, rng, (rounds - 1,)) if rounds > 1 else None
        self.pool = Dense.new(2 * width, width, rng, (rounds,))
        self.body_blocks = Blocks(rounds, width, rng)
        self.tell = Dense.new(width, 2 * width, rng, (rounds,))
        # Zeros, so that training starts from free flight.
        self.push = Readout.new(width, 7, None, (rounds,))
        self.inertia_hidden = Readout.new(6, 32, rng)
        self.inertia_out = Readout.new(32, 1, None)

    def check(self, scene: Scene) -> None:
        check_scope(scene, least_size=self.config.least_size, greatest_size=self.config.greatest_size)

    def solids(self, scenes: Sequence[Scene], placement: Placement) -> Solids:
        return pack_solids(scenes, placement)

    def context(self, bodies: Bodies, mode: Mode) -> Float[Array, "O 3"]:
        """Each body's principal moments per unit of mass: those of uniform density, times a learned factor."""
        numbers = shape_numbers(bodies.solids.shapes)
        # One function of each axis's own spread serves all three, so equal axes get equal moments.
        inputs = jnp.concatenate([numbers[:, :3, None], jnp.repeat(numbers[:, None], 3, axis=1)], axis=-1)
        factor = jnp.exp(self.inertia_out(nnx.silu(self.inertia_hidden(inputs, mode)), mode))[..., 0]
        return uniform_inertia(bodies.solids.shapes) * factor

    def __call__(
        self,
        bodies: Bodies,
        context: Float[Array, "O 3"],
        previous: Float[Array, "T K P 3"],
        current: Float[Array, "T K P 3"],
        mode: Mode,
    ) -> Float[Array, "T O 4 3"]:
        pairs = zip(bodies.layout.at_anchors(previous), bodies.layout.at_anchors(current), strict=True)
        return jnp.stack([self._acceleration(bodies, context, *pair, mode) for pair in pairs])

    def _acceleration(
        self,
        bodies: Bodies,
        inertia: Array,
        previous: Float[Array, "O 4 3"],
        current: Float[Array, "O 4 3"],
        mode: Mode,
    ) -> Float[Array, "O 4 3"]:
        layout, shapes, stride = bodies.layout, bodies.solids.shapes, bodies.layout.body_stride
        state = State.of(shapes, previous, current, stride)
        contacts, partner = find_contacts(bodies.solids, state, layout)
        partners = Partners(partner, layout.scene.shape[1])
        situation = assess(contacts, partners, state, bodies.properties[:, 0], stride)
        x = widen(
            self.embed(contact_features(contacts, partners, situation, state, shapes, bodies.properties, stride), mode)
        )

        velocity_change = spin_change = jnp.zeros_like(state.velocity)
        blocks = iter(range(len(self.contact_blocks.out.offset)))
        x = self.contact_blocks(x, next(blocks), mode)
        for number in range(self.config.rounds):
            if self.feedback is not None and number > 0:
                change = slip_of(velocity_change, spin_change, contacts, partners)
                x = x + self.feedback[number - 1](feedback_features(situation, change), mode)
            x = self.contact_blocks(x, next(blocks), mode)
            x = self.contact_blocks(
                x + self._from_bodies(x, situation.gate, partners, number, mode), next(blocks), mode
            )
            push, torque = _effect(
                self.push[number](_normalised(x), mode), contacts, partners, situation, shapes.radius
            )
            velocity_change += push
            spin_change += state.in_world(state.in_body(torque) / inertia)

        spin = state.in_world(tumble(state.in_body(state.spin), inertia)) + spin_change
        steps = anchor_steps(shapes, state, state.next_velocity + velocity_change, spin)
        return jnp.where(layout.real[:, None, None], steps - (current - previous), 0) / stride[:, None, None] ** 2

    def _from_bodies(self, x: Float[Array, "O C W"], gate: Array, partners: Partners, number: int, mode: Mode) -> Array:
        """Pools each body's contacts into a token, and gives each contact those of its two bodies."""
        gated = _normalised(x) * gate
        pooled = jnp.concatenate([nnx.relu(amax(gated, 1)), gated.sum(axis=1) / 4], axis=-1)
        token = self.body_blocks(widen(self.pool[number](pooled, mode)), number, mode)
        own, other = jnp.split(self.tell[number](_normalised(token), mode), 2, axis=-1)
        return own[:, None] + partners.of(other)


def _effect(
    output: Float[Array, "O C 7"],
    contacts: Contacts,
    partners: Partners,
    situation: Situation,
    radius: Float[Array, " O"],
) -> tuple[Float[Array, "O 3"], Float[Array, "O 3"]]:
    """Each body's change of momentum and of angular momentum, per unit of its mass."""
    # A body's contacts compete, so that four corners on the floor push no harder than one would.
    bid = situation.gate * jnp.exp(jnp.clip(3 * output[..., 6:], -20, 20))
    weight = situation.speed * bid / (1 + bid.sum(axis=1, keepdims=True))
    push = situation.in_world(weight * output[..., :3])
    smaller = jnp.minimum(radius[:, None, None], partners.of(radius[:, None], jnp.inf))
    twist = situation.in_world(0.15 * smaller * weight * output[..., 3:6])
    own, other = (
        jnp.concatenate([push, jnp.cross(arm, push) + twist], axis=-1) for arm in (contacts.arm, contacts.partner_arm)
    )
    total = (situation.share * own).sum(axis=1) + partners.received((situation.share - 1) * other)
    return total[:, :3], total[:, 3:]
