"""Free flight, for NumPy or JAX arrays. Vectors are in the world frame, and any consistent units will do."""

from __future__ import annotations

from jaxtyping import Float

from rigidformer_jax.geometry.quaternions import AnyArray, conjugate, from_rotation_vector, product, to_rotation_vector


def mean_velocities(
    positions: Float[AnyArray, "frames ... 3"], quaternions: Float[AnyArray, "frames ... 4"], seconds: AnyArray | float
) -> tuple[Float[AnyArray, "frames-1 ... 3"], Float[AnyArray, "frames-1 ... 3"]]:
    """The linear and angular velocities that lead from each pose to the next."""
    rotations = product(quaternions[1:], conjugate(quaternions[:-1]))
    return (positions[1:] - positions[:-1]) / seconds, to_rotation_vector(rotations) / seconds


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
