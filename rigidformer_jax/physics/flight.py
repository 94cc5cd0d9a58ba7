"""Free flight, for NumPy or JAX arrays. Vectors are in the world frame, and any consistent units will do."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from rigidformer_jax.geometry.quaternions import (
    AnyArray,
    conjugate,
    from_rotation_vector,
    product,
    rotate,
    to_rotation_vector,
)


def mean_velocities(
    positions: Float[AnyArray, "frames ... 3"], quaternions: Float[AnyArray, "frames ... 4"], seconds: AnyArray | float
) -> tuple[Float[AnyArray, "frames-1 ... 3"], Float[AnyArray, "frames-1 ... 3"]]:
    """The linear and angular velocities that lead from each pose to the next."""
    rotations = product(quaternions[1:], conjugate(quaternions[:-1]))
    return (positions[1:] - positions[:-1]) / seconds, to_rotation_vector(rotations) / seconds


def instant_velocities(
    positions: Float[np.ndarray, "frames bodies 3"],
    quaternions: Float[np.ndarray, "frames bodies 4"],
    inertia: Float[np.ndarray, "bodies 3 3"],
    gravity: Float[np.ndarray, "bodies 3"],
    seconds: float,
) -> tuple[Float[np.ndarray, "frames bodies 3"], Float[np.ndarray, "frames bodies 3"]]:
    """Estimates the linear and angular velocities at each frame, from that frame and those before it.

    A body keeps its last acceleration. If that is unknown or was an impact's, the body is in flight, unless it has
    kept its height. Frame 0 is estimated from the step after it.
    """
    mean, spin = mean_velocities(positions, quaternions, seconds)
    acceleration = np.diff(mean, axis=0, prepend=np.nan) / seconds
    g = np.linalg.norm(gravity, axis=-1, keepdims=True)
    is_level = abs(np.sum(mean * gravity, axis=-1, keepdims=True)) < 0.01 * g**2 * seconds
    is_steady = np.linalg.norm(acceleration, axis=-1, keepdims=True) <= 1.25 * g
    acceleration = np.where(is_steady, acceleration, gravity * ~is_level)
    first = velocity_after(mean[:1], acceleration[:1], -seconds / 2)

    # The mean spin is that of the step's middle, and the angular momentum stays.
    middle = orientation_after(quaternions[1:], spin, -seconds / 2)
    momentum = rotate((inertia @ rotate(spin, conjugate(middle))[..., None])[..., 0], middle)
    own = rotate(np.concatenate([momentum[:1], momentum]), conjugate(quaternions))
    spin = rotate(np.linalg.solve(inertia, own[..., None])[..., 0], quaternions)
    return np.concatenate([first, velocity_after(mean, acceleration, seconds / 2)]), spin


def velocity_after(
    velocity: Float[AnyArray, "... 3"], gravity: Float[AnyArray, "... 3"], seconds: AnyArray | float
) -> Float[AnyArray, "... 3"]:
    """The mean velocity over a step is the one at its middle, so half a step leads from it to either end."""
    return velocity + gravity * seconds


def displacement(
    velocity: Float[AnyArray, "... 3"], gravity: Float[AnyArray, "... 3"], seconds: AnyArray | float
) -> Float[AnyArray, "... 3"]:
    """Along the parabola, from an instant at which the body has this velocity."""
    return seconds * velocity_after(velocity, gravity, seconds / 2)


def orientation_after(
    quaternion: Float[AnyArray, "... 4"], angular_velocity: Float[AnyArray, "... 3"], seconds: AnyArray | float
) -> Float[AnyArray, "... 4"]:
    """At a constant angular velocity."""
    return product(from_rotation_vector(angular_velocity * seconds), quaternion)


def tumble(spin: Float[AnyArray, "... 3"], inertia: Float[AnyArray, "... 3"]) -> Float[AnyArray, "... 3"]:
    """A rotation per step, along the principal axes, one step later: Euler's equations by the midpoint rule."""
    xp, later = spin.__array_namespace__(), spin
    for _ in range(2):
        middle = (spin + later) / 2
        later = spin + xp.cross(inertia * middle, middle) / inertia
    # Keeping the angular momentum's length stops a fast spin from growing.
    weights = inertia / inertia.mean(axis=-1, keepdims=True)
    before, after = (((weights * x) ** 2).sum(axis=-1, keepdims=True) + 1e-12 for x in (spin, later))
    return later * xp.sqrt(before / after)


def spun(
    axes: Float[AnyArray, "... 4"],
    momentum: Float[AnyArray, "... 3"],
    moments: Float[AnyArray, "... 3"],
    seconds: AnyArray,
) -> Float[AnyArray, "... 4"]:
    """The orientation of a free body's principal axes, after it has turned with this angular momentum.

    The energy splits into that of a round body, and what the first and the last axis add to it. Each part turns the
    body in closed form, so momentum is kept exactly and energy does not drift (McLachlan 1993). It is exact if two
    moments are equal.
    """
    for axis, part in ((0, 0.5), (2, 1.0), (0, 0.5)):
        along = rotate(momentum, conjugate(axes)) * (1 / moments - 1 / moments[..., 1:2])
        axes = product(axes, from_rotation_vector(along * np.eye(3, dtype=np.float32)[axis] * (part * seconds)))
    return orientation_after(axes, momentum / moments[..., 1:2], seconds)


def compensated_sum(total: AnyArray, remainder: AnyArray, term: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Adds `term`, and keeps what rounding takes in the remainder (Knuth's two-sum), so that small terms add up."""
    term = term + remainder
    rounded = total + term
    taken = rounded - total
    return rounded, (total - (rounded - taken)) + (term - taken)
