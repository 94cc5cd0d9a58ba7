"""Steps by the contact solver. Small networks correct what it is given, and they start at exactly zero.

They change each contact's friction, restitution, gap and point of action, and each body's acceleration and inertia.
Their inputs are pure numbers, in units of a body's size and of gravity, and do not depend on the heading.
"""

import dataclasses
import functools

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
from rigidformer_jax.physics.impulses import Contacts, Materials, Sides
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
# A constant correction is learned so much sooner than one that varies, which few recordings would overfit.
_OFFSET_GAIN = 8


@dataclasses.dataclass(frozen=True)
class HybridConfig:
    width: int = 32

    def __post_init__(self) -> None:
        check_model_size("width", self.width)


class Corrector(nnx.Module):
    """An MLP whose output starts at zero, and stays between -1 and 1."""

    def __init__(self, inputs: int, width: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = Dense.new(inputs, width, rngs), Dense.new(width, width, rngs)
        self.out, self.offset = Dense.new(width, outputs, None, bias=False), nnx.Param(np.zeros(outputs, np.float32))

    def __call__(self, *inputs: Array) -> Float[Array, "... outputs"]:
        x = jnp.arcsinh(jnp.stack(jnp.broadcast_arrays(*inputs), axis=-1))
        hidden = nnx.silu(self.second(nnx.silu(self.first(x, _EXACT)), _EXACT))
        return jnp.tanh(self.out(hidden, _EXACT) + _OFFSET_GAIN * self.offset.get_value())


class Hybrid(Network[Colliders, None]):
    kind = "hybrid"
    config_type = HybridConfig
    shapes_type = Colliders
    limits = Limits(solver=True, restitution=1.0)

    def __init__(self, config: HybridConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.contact = Corrector(18, config.width, 7, rngs)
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

        correction = functools.partial(self._of_contacts, gravity=gravity)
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

    def _of_contacts(self, contacts: Contacts, sides: Sides, materials: Materials, gravity: Array) -> Materials:
        size, bodies = contacts.size[:, None], contacts.bodies
        pace = _pace(length(gravity), size)[..., None, None]
        # Each body has its own view of a contact, on the axis before a vector's. The lighter one's counts for more, so
        # it does not matter which comes first, and a fixed body's does not count.
        inverse_mass = sides.lightness[bodies][:, None] ** 2
        weight = inverse_mass / (inverse_mass.sum(axis=-1, keepdims=True) + 1e-15)

        def seen(of_second: Float[Array, "C 3"]) -> Float[Array, "C 1 2 3"]:
            return jnp.stack([-of_second, of_second], axis=-2).reshape(len(bodies), -1, 2, 3)

        def across(vector: Array) -> Array:
            return vector - dot(vector, normal)[..., None] * normal

        normal, arms = seen(contacts.normal), contacts.arms / size[..., None, None]
        velocity = seen(contacts.relative(sides.velocity, sides.spin)) / pace
        centre, spin = (seen(x[bodies[:, 1]] - x[bodies[:, 0]]) / pace for x in (sides.velocity, sides.spin))
        spin *= size[..., None, None]
        slip, lever, roll, glide = across(velocity), across(arms), jnp.cross(spin, normal), across(centre)
        slipping, rolling = (x * jax.lax.rsqrt(dot(x, x) + 0.01)[..., None] for x in (slip, roll))
        views = (
            *(3 * x for x in (dot(velocity, normal), length(slip), dot(centre, normal), abs(dot(spin, normal)))),
            *(2 * x for x in (length(roll), length(glide), dot(roll, slipping))),
            *(dot(lever, x) for x in (slip, 3 * slipping, 4 * roll, 3 * glide)),
            5 * (length(lever) - 0.5),
            8 * (abs(dot(arms, normal)) - 0.6),
        )
        on_floor, level = bodies[:, :1] == len(sides.lightness) - 1, abs(dot(contacts.normal, unit(gravity)))[:, None]
        setting = 20 * materials.gaps / size, 1.0 - on_floor, 1 - level, materials.friction, materials.restitution
        out = self.contact(*(dot(weight, x) for x in views), *setting)

        restitution = materials.restitution + 0.5 * out[..., 1]
        restitution = jnp.where(restitution < 0, 0, jnp.where(restitution > 1, 1, restitution))
        ways = 0.2 * lever, 0.05 * slipping, 0.05 * rolling, 0.1 * normal
        shift = sum(
            out[..., 3 + index, None] * (weight[..., None] * way).sum(axis=-2) for index, way in enumerate(ways)
        )
        friction, gaps = materials.friction * jnp.exp(out[..., 0]), materials.gaps + 0.03 * size * out[..., 2]
        return Materials(friction, restitution, gaps, size[..., None] * shift)


def _pace(gravity: Float[Array, ""], size: Array) -> Array:
    """The speed that a fall through about this size gives. It is held above zero where there is no gravity."""
    return jnp.sqrt(jnp.maximum(gravity, 1e-6) * size)
