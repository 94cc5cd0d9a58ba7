"""The benchmark's conventions, which the bundled and the official weights assume. Lengths are metres, and z is up."""

FRAME_RATE = 240
GRAVITY = 10.0
