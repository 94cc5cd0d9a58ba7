"""One rigid body: its points in each frame, and what is derived from them."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.decomposition import MOST_CORNERS, exact_solid
from rigidformer_jax.geometry.farthest import farthest_point_order
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.primitives import Primitive
from rigidformer_jax.geometry.solid import CORNERS, Solid, solid_of
from rigidformer_jax.scene.checks import ANCHORS, Properties, check_finite, check_properties, check_shape, is_collinear

# In metres. Below the first, a misfit is float32 rounding. Up to the second it is sensor noise.
ROUNDING = 1e-5
_NOISE = 0.03


class SizedMesh(NamedTuple):
    mesh: Mesh
    size: float


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A checked body. Points are in world coordinates and in the caller's order."""

    points: Float[np.ndarray, "frames points 3"]  # as they were given
    shape: Float[np.ndarray, "points 3"]  # the points in the body's own frame, with any noise taken out
    reference: Float[np.ndarray, "points 3"]  # the points when the scene began
    order: Int[np.ndarray, " points"]  # farthest points first; the first four are the anchors
    positions: Float[np.ndarray, "frames 3"]  # of its own frame
    rotations: Float[np.ndarray, "frames 3 3"]
    properties: Properties
    solid: Solid  # in its own frame: its mesh's convex parts, or else the convex hull of its points
    # The rest is for a solver.
    form: Primitive | SizedMesh | None = None  # what the points stand for
    kinematic: bool = False
    centre_of_mass: Float[np.ndarray, "3"] | None = None  # in its own frame, if it is not that of uniform density
    inertia: Float[np.ndarray, "3 3"] | None = None  # likewise, in kg m² about the centre of mass
    # Linear, of the centre of mass, and angular, at the instants of its first frames. Any later ones were not seen.
    velocities: Float[np.ndarray, "seen 2 3"] | None = None

    def cut(self, frames: slice) -> "Body":
        paths = {name: getattr(self, name)[frames] for name in ("points", "positions", "rotations")}
        if self.velocities is not None:
            seen = self.velocities[slice(*frames.indices(len(self.points)))]
            paths["velocities"] = seen if len(seen) else None
        return dataclasses.replace(self, **paths)

    def exact(self) -> "Body":
        """With its hollows, its true mass distribution, and only the frames that were seen."""
        solid = self.solid
        if isinstance(self.form, SizedMesh):
            solid = exact_solid(self.form.mesh).scaled(self.form.size)
        elif (
            self.form is None
            and len(solid.parts) == 1
            and len(np.unique(solid.parts[0], axis=0)) == CORNERS < len(self.shape)
        ):
            solid = solid_of(self.shape, most=MOST_CORNERS)
        if not solid.volume > 1e-7 * solid.radius**3:
            raise InputError("it has no volume, and the solver needs one. Give a flat body some thickness.")
        if self.centre_of_mass is not None:
            solid = solid._replace(centre=self.centre_of_mass)
        if self.inertia is not None:
            solid = solid._replace(
                spread=(np.trace(self.inertia) / 2 * np.eye(3) - self.inertia) / self.properties.mass
            )
        seen = self if self.velocities is None else self.cut(slice(len(self.velocities)))
        return dataclasses.replace(seen, solid=solid)


def make_body(
    points: Float[np.ndarray, "frames points 3"],
    properties: Properties,
    *,
    reference: Float[np.ndarray, "points 3"] | None = None,
    order: Int[np.ndarray, " points"] | None = None,
    poses: tuple[Float[np.ndarray, "frames 3"], Float[np.ndarray, "frames 3 3"]] | None = None,
    solid: Solid | None = None,
    parts: Int[np.ndarray, " points"] | None = None,
) -> Body:
    """Checks a body and derives what is absent. Without `poses`, its own frame is its centroid in the first frame."""
    check_properties(*properties)
    check_finite(points, "its path", "frame", "point")
    check_shape(points[0])
    points = np.array(points, dtype=np.float64 if points.dtype == np.float64 else np.float32)
    centres, rotations, misfit = fit_frames(points[0], points)
    tolerance = min(_NOISE, 0.5 * float(np.linalg.norm(points[0] - centres[0], axis=-1).max()))
    if misfit.max() > tolerance:
        frame = int(np.argmax(misfit > tolerance))
        raise _not_rigid(f"frames 0 and {frame}", misfit[frame])
    first = points[0]
    if misfit.max() > ROUNDING:
        first = ((points - centres[:, None]) @ rotations).mean(axis=0) + centres[0]

    if reference is None:
        reference = first
    else:
        check_finite(reference, "its reference", "point")
        reference_misfit = fit_frames(points[0], reference[None])[2][0]
        if reference_misfit > tolerance:
            raise _not_rigid("its reference and frame 0", reference_misfit)

    if order is None:
        order = point_order(reference)
    if is_collinear(reference[order[:ANCHORS]]):
        raise InputError("its four anchors are collinear, which leaves its rotation undetermined.")
    positions, orientations = poses or (centres, rotations)
    shape = (first - positions[0]) @ orientations[0]
    if poses:
        fitted = centres + rotations @ (positions[0] - centres[0]), rotations @ orientations[0]
        offsets = shape @ (orientations - fitted[1]).mT + (positions - fitted[0])[:, None]
        apart = np.linalg.norm(offsets, axis=-1).max(axis=1)
        if apart.max() > tolerance:
            raise InputError(
                f"its positions and quaternions do not move with its points: in frame {apart.argmax()} they are "
                f"{apart.max():.2g} m apart. Quaternions must have w first."
            )
        # A velocity is the difference of two poses, so their noise would become motion.
        if apart.max() > ROUNDING:
            positions, orientations = fitted
    return Body(points, shape, reference, order, positions, orientations, properties, solid or solid_of(shape, parts))


def point_order(points: Float[np.ndarray, "points 3"], count: int | None = None) -> Int[np.ndarray, " count"]:
    """The farthest-point order, made independent of where the body is, with anchors that span a plane."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    # Rounding to a grid lets the ties of a symmetric body fall the same way wherever it stands.
    grid = np.round(centred / np.abs(centred).max() * 2**22) / 2**22
    order = farthest_point_order(grid, count)
    if is_collinear(grid[order[:ANCHORS]]):
        offsets = grid[order] - grid[order[0]]
        aside = int(np.argmax(np.linalg.norm(np.cross(offsets, offsets[1]), axis=-1)))
        order[[ANCHORS - 1, aside]] = order[[aside, ANCHORS - 1]]
    return order


def fit_frames(
    source: Float[np.ndarray, "points 3"], frames: Float[np.ndarray, "frames points 3"]
) -> tuple[Float[np.ndarray, "frames 3"], Float[np.ndarray, "frames 3 3"], Float[np.ndarray, " frames"]]:
    """Each frame's centroid, its best rotation from `source`, and how far its worst point is from that fit."""
    source = source - source.mean(axis=0, dtype=np.float64)
    centres = frames.mean(axis=1, dtype=np.float64)
    centred = frames - centres[:, None]
    left, _, right = np.linalg.svd(centred.mT @ source)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[:, None]
    rotations = left @ right
    return centres, rotations, np.linalg.norm(centred - source @ rotations.mT, axis=-1).max(axis=1)


def _not_rigid(between: str, misfit: float) -> InputError:
    return InputError(
        f"it is not rigid between {between} (a point is {misfit:.2g} m from the best rigid fit).\n"
        "Point i must be the same material point in every frame."
    )
