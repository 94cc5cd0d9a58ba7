"""What acts on a scene's bodies from outside. The defaults are the benchmark's. Units are SI, and z is up."""

from typing import NamedTuple


class Floor(NamedTuple):
    """A level plane without end. Its friction and restitution multiply those of a body that touches it."""

    height: float = 0.0
    friction: float = 0.3
    restitution: float = 0.5


FLOOR = Floor()
GRAVITY = (0.0, 0.0, -10.0)
GRAVITY_TOLERANCE = 0.5  # m/s² by which a scene's gravity may differ from a network's; admits the Earth's 9.81
FRAME_RATE = 240
ALLOWED_DEPTH = 0.01  # metres that a body may sink into the floor
