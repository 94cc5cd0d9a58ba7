"""Scenes as users give them, their checks, and the static-shape form that the device computes on."""
