"""Steps by the contact solver. Small networks correct what it is given, and they start at exactly zero.

They change each contact's friction, restitution and gap, and each body's acceleration and inertia. Their inputs are
pure numbers, in units of a body's size and of gravity, and do not depend on the heading.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.errors import InputError, check_model_size, naming
from rigidformer_jax.geometry.arrays import dot, length, unit
from rigidformer_jax.networks.hybrid.colliders import Colliders
from rigidformer_jax.networks.layers import Dense
from rigidformer_jax.networks.network import Mode, Network, Prediction
from rigidformer_jax.physics.impulses import Contacts, Materials
from rigidformer_jax.physics.simulation import simulate
from rigidformer_jax.physics.system import Bodies, Motion, Setting
from rigidformer_jax.scene.checks import check_limit
from rigidformer_jax.scene.environment import FLOOR
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld
from rigidformer_jax.world.world import Limits

MAX_PARTS = 512
_EXACT = Mode("highest")


@dataclasses.dataclass(frozen=True)
class HybridConfig:
    width: int = 32

    def __post_init__(self) -> None:
        check_model_size("width", self.width)


class Corrector(nnx.Module):
    """An MLP whose output starts at zero, and stays between -1 and 1."""

    def __init__(self, inputs: int, width: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = Dense.new(inputs, width, rngs), Dense.new(width, width, rngs)
        self.out = Dense.new(width, outputs, None)

    def __call__(self, *inputs: Array) -> Float[Array, "... outputs"]:
        x = jnp.arcsinh(jnp.stack(jnp.broadcast_arrays(*inputs), axis=-1))
        return jnp.tanh(self.out(nnx.silu(self.second(nnx.silu(self.first(x, _EXACT)), _EXACT)), _EXACT))


class Hybrid(Network[Colliders, None]):
    kind = "hybrid"
    config_type = HybridConfig
    shapes_type = Colliders
    limits = Limits(solver=True, restitution=1.0)

    def __init__(self, config: HybridConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.contact = Corrector(10, config.width, 3, rngs)
        self.body = Corrector(4, config.width, 3, rngs)
        self.inertia = Corrector(2, config.width, 1, rngs)

    def check(self, scene: Scene) -> None:
        for index, body in enumerate(scene.bodies):
            with naming(f"body {index}"):
                self.limits.check_value("restitution", body.properties.restitution)
                check_limit(len(body.solid.parts), MAX_PARTS, "convex parts")
        with naming("the floor"):
            self.limits.check_value("restitution", (scene.floor or FLOOR).restitution)
        if scene.overlap:
            raise InputError(scene.overlap)

    def context(self, layout: Layout, shapes: Colliders, mode: Mode) -> None:
        return None

    def __call__(self, world: PackedWorld[Colliders], context: None, state: PackedState, mode: Mode) -> Prediction:
        moved = jax.tree.map(
            lambda *x: jnp.stack(x), *(self._step(world, state.at(t)) for t in range(len(state.centres)))
        )
        return Prediction(moved, (world.anchor_steps(moved) - world.anchor_steps(state)) / world.stride**2)

    def _step(self, world: PackedWorld[Colliders], state: PackedState) -> PackedState:
        shapes, floor, gravity = world.shapes, world.floor, jnp.asarray(world.gravity, jnp.float32)
        # A spare slot has no mass.
        mass = jnp.where(shapes.scene < 0, 1, world.mass)
        moments, acceleration = self._of_bodies(shapes, state, gravity)
        own = shapes.scene, shapes.free, mass, moments, shapes.axes, shapes.size, shapes.reach
        forces, torques = (jnp.zeros_like(acceleration) if x is None else jnp.asarray(x) for x in world.control)
        acceleration += forces / mass[:, None]
        bodies = Bodies(*own, world.friction, world.restitution, acceleration, torques)
        setting = Setting(
            bodies, shapes.parts, shapes.hulls, gravity, jnp.isfinite(floor.height), *map(jnp.float32, floor[1:])
        )

        def correction(contacts: Contacts, velocity: Float[Array, "C 4 3"], materials: Materials) -> Materials:
            return self._of_contacts(contacts, velocity, materials, gravity, len(mass))

        motion = Motion._make(state)
        return PackedState(*simulate(setting, motion, world.time_step[:, 0], shapes.budget, correction))

    def _of_bodies(self, shapes: Colliders, state: PackedState, gravity: Float[Array, "3"]) -> tuple[Array, Array]:
        """Each body's moments of inertia, and its acceleration without forces."""
        g, moments = length(gravity), shapes.moments
        # One function of each moment serves all three, so equal moments stay equal.
        relative = moments / shapes.size[:, None] ** 2
        moments *= jnp.exp(self.inertia(6 * relative, 6 * relative.mean(axis=1, keepdims=True))[..., 0])
        pace = _pace(g, shapes.size)[:, None]
        velocity, spin = state.velocities / pace, state.angular_velocities * shapes.size[:, None] / pace
        down = unit(gravity)
        out = self.body(length(velocity), dot(velocity, down), length(spin), abs(dot(spin, down)))
        drag = velocity / (1 + length(velocity))[:, None]
        extra = (
            out[:, :1] * down + out[:, 1:2] * drag + out[:, 2:] * jnp.cross(spin, drag) / (1 + length(spin))[:, None]
        )
        return moments, gravity + 0.1 * g * extra

    def _of_contacts(
        self, contacts: Contacts, velocity: Array, materials: Materials, gravity: Array, floor: int
    ) -> Materials:
        size, normal = contacts.size[:, None], contacts.normal[:, None]
        velocity /= _pace(length(gravity), size)[..., None]
        arms, sliding = contacts.arms / size[..., None, None], jnp.cross(velocity, normal)
        on_floor = contacts.bodies[:, :1] == floor
        # Both arms count alike, so that it does not matter which body comes first. The floor has none.
        weight = jnp.where(on_floor[..., None], np.array([0, 1], np.float32), 0.5)
        levers = (weight * length(jnp.cross(arms, normal[:, :, None]))).sum(axis=-1)
        heights = (weight * abs(dot(arms, normal[:, :, None]))).sum(axis=-1)
        leading = on_floor * dot(arms[:, :, 1], jnp.cross(normal, sliding))
        motion = 3 * dot(velocity, normal), 3 * length(sliding), leading
        place = 20 * materials.gaps / size, levers, heights, 1.0 * on_floor, abs(dot(normal, unit(gravity)))
        out = self.contact(*motion, *place, materials.friction, materials.restitution)
        restitution = materials.restitution + 0.5 * out[..., 1]
        restitution = jnp.where(restitution < 0, 0, jnp.where(restitution > 1, 1, restitution))
        return Materials(
            materials.friction * jnp.exp(out[..., 0]), restitution, materials.gaps + 0.03 * size * out[..., 2]
        )


def _pace(gravity: Float[Array, ""], size: Array) -> Array:
    """The speed that a fall through about this size gives. It is held above zero where there is no gravity."""
    return jnp.sqrt(jnp.maximum(gravity, 1e-6) * size)
