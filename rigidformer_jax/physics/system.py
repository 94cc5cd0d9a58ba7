"""What the solver is given, what it changes, and the limits that it can pass. O counts the bodies of all scenes."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.errors import InputError
from rigidformer_jax.physics.convex import Hulls, Parts
from rigidformer_jax.physics.islands import BatchShape

MAX_SUBSTEPS = 1024


class Excess(enum.IntEnum):
    """The limits that a scene can pass. It stops at the first."""

    SPEED = 1
    CONTACTS = 2
    ISLAND = 3
    LOAD = 4
    NOT_FINITE = 5


_CAUSES = {
    Excess.SPEED: f"it moves too fast for {MAX_SUBSTEPS:,} substeps. Take a shorter time step",
    Excess.CONTACTS: "more of its parts are near each other than the solver has room for",
    Excess.ISLAND: "one pile in it has more bodies or contacts than the solver has room for",
    Excess.LOAD: "a body in it is crushed, by a kinematic body or by one of over a thousand times its mass",
    Excess.NOT_FINITE: "a value in it is not finite, or a mass is not positive",
}


def cause_of(excess: float) -> str:
    return f"has passed a limit of the solver: {_CAUSES[Excess(int(excess))]}."


def check_excess(excess: Float[np.ndarray, "... bodies"]) -> None:
    if excess.any():
        first = tuple(np.argwhere(excess)[0])
        raise InputError(f"the scene of body {first[-1]} {cause_of(excess[first])}")


class Budget(NamedTuple):
    """The static sizes of a step."""

    pairs: int  # of parts that are near each other
    chunk: int  # how many of them are examined together
    batches: tuple[BatchShape, ...]
    substeps: int = MAX_SUBSTEPS  # Training allows fewer.


class Bodies(NamedTuple):
    """What stays the same for a step."""

    scene: Int[Array, " O"]  # any number under O that a scene's bodies share, and -1 for a spare body
    free: Bool[Array, " O"]  # the others keep their velocities
    mass: Float[Array, " O"]
    moments: Float[Array, "O 3"]  # the principal moments of inertia over the mass, from the least up
    axes: Float[Array, "O 4"]  # the rotation from those axes to the body's frame
    size: Float[Array, " O"]
    reach: Float[Array, " O"]  # how far a rotation of one radian moves its surface, which is 0 for a ball
    friction: Float[Array, " O"]
    restitution: Float[Array, " O"]
    acceleration: Float[Array, "O 3"]  # by gravity and forces
    torque: Float[Array, "O 3"]


class Setting(NamedTuple):
    bodies: Bodies
    parts: Parts
    hulls: Hulls
    gravity: Float[Array, "3"]
    has_floor: Bool[Array, ""]  # at z = 0
    floor_friction: Float[Array, ""]
    floor_restitution: Float[Array, ""]


class Motion(NamedTuple):
    """The state of an instant, in the world frame."""

    centres: Float[Array, "O 3"]  # of mass
    quaternions: Float[Array, "O 4"]
    velocities: Float[Array, "O 3"]
    angular_velocities: Float[Array, "O 3"]
    remainder: Float[Array, "O 6"]  # what rounding has taken from the centres and the velocities
    excess: Float[Array, "O 1"]  # its scene's `Excess`, or 0


def group_max(
    values: Float[Array, " n"], groups: Int[Array, " O"], owners: Int[Array, " n"] | slice = slice(None)
) -> Float[Array, " O"]:
    """For each body, the largest of 0 and of the values that belong to bodies of its group. Group -1 is none."""
    own = groups[owners]
    return jnp.zeros(len(groups)).at[own].max(jnp.where(own >= 0, values, 0.0))[groups] * (groups >= 0)
