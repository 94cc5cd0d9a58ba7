"""Each body's state, read from its anchors, and where it would go if it touched nothing."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import amax
from rigidformer_jax.geometry.kabsch import kabsch
from rigidformer_jax.geometry.pose import UP, Pose, matmul_f32, rotated, rotation_from_vector, vector_from_rotation
from rigidformer_jax.scene.environment import FRAME_RATE, GRAVITY
from rigidformer_jax.world.solids import Shapes


class State(NamedTuple):
    rotation: Float[Array, "O 3 3"]  # of the principal axes
    centre: Float[Array, "O 3"]
    velocity: Float[Array, "O 3"]  # over the last step
    spin: Float[Array, "O 3"]  # over the last step, in the world frame
    fall: Float[Array, " O"]  # the speed that gravity adds in one step

    @classmethod
    def of(
        cls, shapes: Shapes, previous: Float[Array, "O 4 3"], current: Float[Array, "O 4 3"], stride: Float[Array, " O"]
    ) -> "State":
        # Measured from nearby, float32 keeps more of the difference between the two frames.
        origin = current[:, :1]
        (before, now), (then, centre) = kabsch(shapes.anchors, jnp.stack([previous - origin, current - origin]))
        spin = vector_from_rotation(matmul_f32(now, before.mT))
        return cls(now, origin[:, 0] + centre, centre - then, spin, -GRAVITY[2] * (stride / FRAME_RATE) ** 2)

    @property
    def next_velocity(self) -> Float[Array, "O 3"]:
        return self.velocity - self.fall[:, None] * UP

    def in_body(self, vector: Float[Array, "O 3"]) -> Float[Array, "O 3"]:
        return rotated(vector, self.rotation.mT)

    def in_world(self, vector: Float[Array, "O 3"]) -> Float[Array, "O 3"]:
        return rotated(vector, self.rotation)


def uniform_inertia(shapes: Shapes) -> Float[Array, "O 3"]:
    """The principal moments, per unit of mass, of a body of uniform density."""
    return shapes.spread.sum(axis=-1, keepdims=True) - shapes.spread + 1e-12


def tumble(spin: Float[Array, "O 3"], inertia: Float[Array, "O 3"]) -> Float[Array, "O 3"]:
    """A free body's spin one step later, both along its principal axes: Euler's equations by the midpoint rule."""
    later = spin
    for _ in range(2):
        middle = (spin + later) / 2
        later = spin + jnp.cross(inertia * middle, middle) / inertia
    # Keeping the angular momentum's length stops a fast spin from growing.
    weights = inertia / amax(inertia, -1)[:, None]
    before, after = (jnp.sum((weights * x) ** 2, axis=-1, keepdims=True) + 1e-12 for x in (spin, later))
    return later * jnp.sqrt(before / after)


def anchor_steps(shapes: Shapes, state: State, velocity: Float[Array, "O 3"], spin: Float[Array, "O 3"]) -> Array:
    """How far each anchor moves in a step at this velocity and spin."""
    arms = matmul_f32(shapes.anchors, state.rotation.mT)
    return Pose(rotation_from_vector(spin) - jnp.eye(3), velocity).apply(arms)
