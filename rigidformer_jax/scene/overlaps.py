"""Finds bodies that start deep in the floor or in each other, which is a mistake and has no physical outcome."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rigidformer_jax.geometry.overlap import depth_beyond, pairs_that_meet
from rigidformer_jax.scene.body import Body
from rigidformer_jax.scene.environment import ALLOWED_DEPTH, Floor

# A step lifts a body to `ALLOWED_DEPTH`, and the lift becomes speed: these 2 mm more are 0.5 m/s at stride 1.
_DEEPEST_IN_FLOOR = ALLOWED_DEPTH + 0.002
# The overlap that an impact can explain is the lesser of these fractions of a body's length and of its thickness.
_OF_LENGTH, _OF_THICKNESS = 0.1, 0.5
_ROUNDING = 1e-3  # metres


def find_overlap(bodies: Sequence[Body], floor: Floor | None, *, exact: bool = False) -> str | None:
    """Describes the first such body, in the last two frames or, for the solver of `exact` bodies, in the last."""

    @functools.cache
    def tolerance(index: int) -> float:
        thickness, _, length = bodies[index].solid.sides
        return max(0 if exact else _ROUNDING, min(_OF_LENGTH * length, _OF_THICKNESS * thickness))

    # Coordinates come first, since NumPy reduces along the last axis many times faster.
    points = [body.rotations[-1] @ body.shape.T + body.positions[-1, :, None] for body in bodies]
    boxes = np.array([(own.min(axis=1), own.max(axis=1)) for own in points])
    height = floor.height if floor else -np.inf
    for index, body in enumerate(bodies):
        last = height - boxes[index, 0, 2]
        before = last if exact else height - (body.shape @ body.rotations[-2, 2]).min() - body.positions[-2, 2]
        if before > 0 and not body.kinematic and before > (tolerance(index) if exact else _DEEPEST_IN_FLOOR):
            frame, depth = (-1, last) if exact or last > before + _ROUNDING else (-2, before)
            own = body.positions[frame, 2]
            return (
                f"body {index}: it reaches {depth:.3g} m under the floor, which is z = {height:g} with z up. Its "
                f"position is at z = {own:.4g}, and it would rest at z = {own + depth:.4g}."
            )
        if not exact and last > _DEEPEST_IN_FLOOR and last > tolerance(index):
            return (
                f"body {index}: its last step takes it {last:.3g} m under the floor. It would rest at z = "
                f"{body.positions[-1, 2] + last:.4g}. Start it higher or slower, or use a smaller stride."
            )
    for first, second in pairs_that_meet(boxes):
        if bodies[first].kinematic and bodies[second].kinematic:
            continue
        # Most pairs are told apart by their points, and need no solids.
        apart = (boxes[first] - boxes[second]).sum(axis=0)
        if (apart @ points[first]).min() > (apart @ points[second]).max():
            continue
        if depth := depth_beyond(_parts(bodies[first]), _parts(bodies[second]), min(map(tolerance, (first, second)))):
            hollow = ", or split a hollow body into closed parts: each part counts as its convex hull"
            return f"bodies {first} and {second} overlap by {depth:.3g} m. Move them apart{'' if exact else hollow}."
    return None


def _parts(body: Body) -> Float[np.ndarray, "parts 64 3"]:
    return body.solid.parts @ body.rotations[-1].T + body.positions[-1]
