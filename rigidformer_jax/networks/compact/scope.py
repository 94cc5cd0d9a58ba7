"""Refuses scenes about which the compact network knows nothing."""

import numpy as np
from jaxtyping import Float

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.scene.body import Body
from rigidformer_jax.scene.checks import check_limit
from rigidformer_jax.scene.scene import Scene

MAX_PARTS = 128
_FAR = 3  # times outside the trained sizes
_FASTEST = 150.0  # m/s
_GREATEST = {"friction": 3.0, "restitution": 1.0}


def check_scope(scene: Scene, *, least_size: float, greatest_size: float) -> None:
    """For a rollout from the scene's last two frames."""
    for index, body in enumerate(scene.bodies):
        with naming(f"body {index}"):
            _check_body(body, least_size, greatest_size, seconds=scene.stride / scene.frame_rate)
    if scene.overlap:
        raise InputError(scene.overlap)


def check_values(name: str, values: Float[np.ndarray, "..."]) -> None:
    """Fails for `velocities`, `friction` or `restitution` that are too great."""
    if name == "velocities" and (speed := np.linalg.norm(np.atleast_1d(values), axis=-1).max()) > _FASTEST:
        raise InputError(f"it moves at {speed:.0f} m/s, far faster than anything that the weights were trained on.")
    if name in _GREATEST and (value := np.max(values)) > _GREATEST[name]:
        raise InputError(f"its {name} is {value:g}, but the compact network takes at most {_GREATEST[name]:g}.")


def _check_body(body: Body, least_size: float, greatest_size: float, *, seconds: float) -> None:
    solid = body.solid
    size = np.ptp(solid.parts.reshape(-1, 3), axis=0).max()
    if not least_size / _FAR <= size <= greatest_size * _FAR:
        raise InputError(
            f"it is {size:.3g} m across, but the weights were trained on {least_size:g} to {greatest_size:g} m. "
            "Lengths must be in metres."
        )
    if solid.volume < 1e-5 * size**3:
        raise InputError("it has no volume, and the compact network needs one. Give a flat body some thickness.")
    check_limit(len(solid.parts), MAX_PARTS, "convex parts")
    before, last = body.positions[-2:] + body.rotations[-2:] @ solid.centre
    check_values("velocities", (last - before) / seconds)
    for name, value in zip(_GREATEST, body.properties[1:], strict=True):
        check_values(name, value)
