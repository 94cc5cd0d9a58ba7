"""Writes scenes as the scene file that `predict` reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, atomic, check_new_file
from rigidformer_jax.geometry.primitives import Primitive
from rigidformer_jax.scene.batch import FORMAT_VERSION, as_batch
from rigidformer_jax.scene.body import Body, SizedMesh
from rigidformer_jax.scene.checks import shaped
from rigidformer_jax.scene.environment import FLOOR, Control
from rigidformer_jax.scene.scene import Scene

_PADDING = {"mesh_faces": -1, "mesh_vertices": np.nan, "centres_of_mass": np.nan, "inertia": np.nan, "primitive": ""}
_OVER_TIME = (
    "obj_positions",
    "valid_vtx_mask",
    "positions",
    "quaternions",
    "velocities",
    "angular_velocities",
    *Control._fields,
)


def save_scene(scene: Scene | Sequence[Scene], path: PathLike, *, controls: Control | None = None) -> None:
    """Writes one scene, or several of the same length, as a new `.npz` file.

    Args:
        controls: as for `rollout`: [steps, bodies, 3], with the bodies scene after scene.

    Raises:
        InputError: if the file exists, or the scenes differ in their frames.
    """
    if Path(path).suffix != ".npz":
        raise InputError(f"{path} must end in .npz.")
    check_new_file(path)
    scenes = as_batch(scene).scenes
    bodies = [[_body_fields(body, own.quaternions[:, i]) for i, body in enumerate(own.bodies)] for own in scenes]
    everybody = [fields for own in bodies for fields in own]
    if len({(len(fields["positions"]), "velocities" in fields) for fields in everybody}) > 1:
        raise InputError("the scenes of one file must all be starting poses, or all have the same number of frames.")
    for name, values in (controls or Control())._asdict().items():
        if values is not None:
            for fields, own in zip(
                everybody, shaped(values, (None, len(everybody), 3), name).swapaxes(0, 1), strict=True
            ):
                fields[name] = own

    floors = np.array([own.floor or FLOOR._replace(height=-np.inf) for own in scenes]).T
    arrays: dict[str, Any] = {f"floor_{name}": values for name, values in zip(FLOOR._fields, floors, strict=True)}
    for name, key in (("skip_step_size", "stride"), ("frame_rate", "frame_rate"), ("gravity", "gravity")):
        arrays[name] = [getattr(own, key) for own in scenes]
    for name in {name: None for fields in everybody for name in fields}:
        padded = _padded([[fields.get(name) for fields in own] for own in bodies], _PADDING.get(name, 0))
        arrays[name] = padded.swapaxes(1, 2) if name in _OVER_TIME else padded
    with atomic(path) as scratch:
        np.savez_compressed(scratch, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)


def _body_fields(body: Body, quaternions: np.ndarray) -> dict[str, Any]:
    seen = body if body.velocities is None else body.cut(slice(len(body.velocities)))
    fields = {
        "obj_positions": seen.points,
        "valid_vtx_mask": np.ones(seen.points.shape[:2], bool),
        "ref_obj_positions": body.reference,
        "vtx_rank": np.argsort(body.order),
        "phys_params": body.properties,
        "positions": seen.positions,
        "quaternions": quaternions[: len(seen.points)],
        "kinematic": body.kinematic,
        "centres_of_mass": body.centre_of_mass,
        "inertia": body.inertia,
    }
    if body.velocities is not None:
        fields |= {"velocities": body.velocities[:, 0], "angular_velocities": body.velocities[:, 1]}
    if isinstance(body.form, Primitive):
        fields |= {"primitive": type(body.form).__name__.lower(), "primitive_bounds": body.form.bounds}
    elif isinstance(body.form, SizedMesh):
        fields |= {"mesh_vertices": body.form.size * body.form.mesh.vertices, "mesh_faces": body.form.mesh.faces}
    return {name: np.asarray(value) for name, value in fields.items() if value is not None}


def _padded(values: Sequence[Sequence[np.ndarray | None]], padding: Any) -> np.ndarray:
    """[scenes, bodies, ...], as long as the longest along each axis."""
    given = {(i, j): value for i, own in enumerate(values) for j, value in enumerate(own) if value is not None}
    shape = np.max([value.shape for value in given.values()], axis=0).astype(int)
    padded = np.full(
        (len(values), max(map(len, values)), *shape), padding, np.result_type(*{x.dtype for x in given.values()})
    )
    for index, value in given.items():
        place: Any = (*index, *map(slice, value.shape))
        padded[place] = value
    return padded
