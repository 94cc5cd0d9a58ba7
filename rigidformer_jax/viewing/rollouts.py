"""One scene of a rollout, as a viewer page or as a clip for pictures."""

import numbers
from collections.abc import Sequence

import numpy as np
from scipy.spatial import ConvexHull, QhullError

from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import Mesh, joined, read_mesh
from rigidformer_jax.scene.body import Body, SizedMesh
from rigidformer_jax.viewing.clip import MODEL, TRUTH, Clip, Track
from rigidformer_jax.viewing.page import TruthLayout, write_page

# Points count as a convex body's if none is deeper inside their hull than this fraction of its width.
_CONVEX_DEPTH = 0.02


def write_viewer(
    path: PathLike,
    trajectory: Trajectory,
    *,
    scene: int = 0,
    meshes: Sequence[PathLike | Mesh | None] | None = None,
    layout: TruthLayout = "beside",
    title: str = "Rollout",
) -> None:
    """Writes one scene of what `rollout` returned as a new HTML file, which plays offline.

    Args:
        scene: its number in the rollout's batch.
        meshes: for each body, the mesh or mesh file whose vertices are its points, or None to show the points. By
            default, bodies are the meshes or primitives that they were made from.
        layout: where the scene has frames after the warm-up, that truth is shown `beside` the prediction or `over` it.

    Raises:
        InputError: if `path` exists, or a mesh does not fit its body.
    """
    if not isinstance(trajectory, Trajectory):
        raise InputError(f"expected what `rollout` returns, not a {type(trajectory).__name__}.")
    check_scene_number(scene, len(trajectory.batch.scenes))
    given = trajectory.batch.scenes[scene]
    if meshes is not None and (not isinstance(meshes, Sequence) or len(meshes) != len(given.bodies)):
        raise InputError(f"meshes must be a list with one entry for each of the {len(given.bodies)} bodies.")
    shapes = []
    for index, body in enumerate(given.bodies):
        with naming(f"body {index}"):
            shapes.append(_as_made(body) if meshes is None else _shape(body, meshes[index]))
    write_page(path, _clip(trajectory, scene, shapes, str(title)), layout)


def solid_clip(trajectory: Trajectory, scene: int) -> Clip:
    """With a surface for each body whose points imply one, since in a picture a cube's corners are no cube."""
    return _clip(trajectory, scene, [_surface(body) for body in trajectory.batch.scenes[scene].bodies], "Rollout")


def _clip(trajectory: Trajectory, scene: int, shapes: Sequence[Mesh], title: str) -> Clip:
    given, real = trajectory.batch.scenes[scene], trajectory.valid_obj_mask[scene]
    # A scene that has no floor is shown above one.
    radii = [np.linalg.norm(shape.vertices, axis=1).max() for shape in shapes]
    lowest = (trajectory.positions[scene][:, real, 2] - radii).min()
    floor, truth = given.floor.height if given.floor else lowest, None
    if given.num_frames > trajectory.warmup_frames:
        shown = slice(trajectory.num_frames)
        truth = Track(TRUTH, given.positions[shown], given.quaternions[shown]).above(floor)
    prediction = Track(MODEL, trajectory.positions[scene][:, real], trajectory.quaternions[scene][:, real])
    return Clip(
        title=title,
        shapes=tuple(shapes),
        prediction=prediction.above(floor),
        truth=truth,
        warmup_frames=trajectory.warmup_frames,
        seconds_per_frame=given.time_step,
    )


def check_scene_number(scene: int, count: int) -> None:
    if not (isinstance(scene, numbers.Integral) and 0 <= scene < count):
        raise InputError(f"there is no scene {scene!r} to show. The scenes are numbered 0 to {count - 1}.")


def _surface(body: Body) -> Mesh:
    """Its own faces, or else the hulls of its convex parts or of convex points. A hull would hide any other shape."""
    if len((own := _as_made(body)).faces):
        return own
    try:
        if len(body.solid.parts) > 1:
            return joined([Mesh(part, ConvexHull(part, qhull_options="QJ").simplices) for part in body.solid.parts])
        hull = ConvexHull(body.shape)
    except QhullError:  # It is flat.
        return Mesh(body.shape)
    inner = np.delete(body.shape, hull.vertices, axis=0)
    tolerance = _CONVEX_DEPTH * np.ptp(body.shape, axis=0).max()
    sample = inner[:: 1 + len(inner) // 256]
    depths = -(sample @ hull.equations[:, :3].T + hull.equations[:, 3]).max(axis=1)
    return Mesh(body.shape, hull.simplices) if (depths <= tolerance).all() else Mesh(body.shape)


def _as_made(body: Body) -> Mesh:
    """Its mesh or primitive. One that was thinned may be too large to draw, and is left as points."""
    if body.form is None or len((mesh := body.form.mesh).vertices) != len(body.shape):
        return Mesh(body.shape)
    return Mesh(body.form.size * mesh.vertices, mesh.faces) if isinstance(body.form, SizedMesh) else mesh


def _shape(body: Body, mesh: PathLike | Mesh | None) -> Mesh:
    """The body's points in its own frame. A mesh only lends its faces, so its scale and origin do not matter."""
    if mesh is None:
        return Mesh(body.shape)
    mesh = mesh if isinstance(mesh, Mesh) else read_mesh(mesh)
    if len(mesh.vertices) != len(points := body.shape):
        raise InputError(
            f"it has {len(points)} points, but its mesh has {len(mesh.vertices)} vertices. Give None to show points."
        )
    return Mesh(points, mesh.faces)
