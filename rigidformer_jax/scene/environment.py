"""The benchmark's conventions, which the bundled and the official weights assume. Lengths are metres, and z is up."""

FRAME_RATE = 240
GRAVITY = 10.0
ALLOWED_DEPTH = 0.01  # metres that a body may sink into the floor
FLOOR_FRICTION, FLOOR_RESTITUTION = 0.3, 0.5
