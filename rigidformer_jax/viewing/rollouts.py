"""The viewer page for a rollout."""

import numbers
from collections.abc import Sequence

import numpy as np

from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import Mesh, read_mesh
from rigidformer_jax.scene.body import Body
from rigidformer_jax.viewing.clip import MODEL, TRUTH, Clip, Track
from rigidformer_jax.viewing.page import TruthLayout, write_page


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
        meshes: for each body, the mesh or mesh file whose vertices are its points, or None to show the points.
        layout: where the scene has frames after the warm-up, that truth is shown `beside` the prediction or `over` it.

    Raises:
        InputError: if `path` exists, or a mesh does not fit its body.
    """
    if not isinstance(trajectory, Trajectory):
        raise InputError(f"expected what `rollout` returns, not a {type(trajectory).__name__}.")
    check_scene_number(scene, len(trajectory.batch.scenes))
    given, real = trajectory.batch.scenes[scene], trajectory.valid_obj_mask[scene]
    if meshes is not None and (not isinstance(meshes, Sequence) or len(meshes) != len(given.bodies)):
        raise InputError(f"meshes must be a list with one entry for each of the {len(given.bodies)} bodies.")
    shapes = []
    for index, body in enumerate(given.bodies):
        with naming(f"body {index}"):
            shapes.append(_shape(body, None if meshes is None else meshes[index]))

    # The page draws the floor at z = 0.
    floor, truth = np.array([0, 0, given.floor.height if given.floor else 0]), None
    if given.num_frames > trajectory.warmup_frames:
        shown = slice(trajectory.num_frames)
        truth = Track(TRUTH, given.positions[shown] - floor, given.quaternions[shown])
    clip = Clip(
        title=str(title),
        shapes=tuple(shapes),
        prediction=Track(MODEL, trajectory.positions[scene][:, real] - floor, trajectory.quaternions[scene][:, real]),
        truth=truth,
        warmup_frames=trajectory.warmup_frames,
        seconds_per_frame=given.time_step,
    )
    write_page(path, clip, layout)


def check_scene_number(scene: int, count: int) -> None:
    if not (isinstance(scene, numbers.Integral) and 0 <= scene < count):
        raise InputError(f"there is no scene {scene!r} to show. The scenes are numbered 0 to {count - 1}.")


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
