"""What acts on a scene's bodies from outside. The defaults are the benchmark's. Units are SI, and z is up."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import ArrayLike, Float


class Floor(NamedTuple):
    """A level plane without end. Its friction and restitution multiply those of a body that touches it."""

    height: float = 0.0
    friction: float = 0.3
    restitution: float = 0.5


class Control(NamedTuple):
    """What acts on the bodies for the whole of a step, in the world frame.

    Attributes:
        forces: [bodies, 3] in N, at each centre of mass.
        torques: [bodies, 3] in N m.
    """

    forces: Float[ArrayLike, "bodies 3"] | None = None
    torques: Float[ArrayLike, "bodies 3"] | None = None


class Drive(NamedTuple):
    """What is done to one scene over a rollout of `steps`."""

    steps: int
    controls: Control = Control()  # with a leading axis of steps
    # The linear and angular velocity that a kinematic body is given for each step. NaN leaves a body's own.
    steering: Float[np.ndarray, "steps bodies 2 3"] | None = None


FLOOR = Floor()
NO_CONTROL = Control()
GRAVITY = (0.0, 0.0, -10.0)
GRAVITY_TOLERANCE = 0.5  # m/s² by which a scene's gravity may differ from a network's; admits the Earth's 9.81
FRAME_RATE = 240
ALLOWED_DEPTH = 0.01  # metres that a body may sink into the floor
