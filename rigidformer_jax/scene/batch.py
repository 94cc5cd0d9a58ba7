"""The fields of a scene file, which extend the author's padded batch, read into scenes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import checked_mesh
from rigidformer_jax.geometry.primitives import PRIMITIVES, Primitive
from rigidformer_jax.geometry.quaternions import IDENTITY, rotation_matrix
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.body import Body, SizedMesh, make_body, point_order
from rigidformer_jax.scene.checks import ANCHORS, Properties, as_array, check_finite
from rigidformer_jax.scene.environment import FLOOR, FRAME_RATE, GRAVITY, Control, Floor
from rigidformer_jax.scene.meshes import first_two_frames
from rigidformer_jax.scene.scene import Scene, check_size, check_timing, checked_environment, with_details

FORMAT_VERSION = 2

_FLOOR = tuple(f"floor_{name}" for name in Floor._fields)
_VELOCITIES = ("velocities", "angular_velocities")
# Each of these means nothing without those.
_NEEDS = {
    "primitive": ("primitive_bounds", "positions"),
    "primitive_bounds": ("primitive",),
    "mesh_vertices": ("mesh_faces", "positions"),
    "mesh_faces": ("mesh_vertices",),
}
# The letters are scenes, frames, body slots, point slots, a mesh's vertices and faces, and steps.
_REQUIRED = {"obj_positions": "BTOP3", "phys_params": "BO3", "skip_step_size": "B"}
_OPTIONAL = {
    "ref_obj_positions": "BOP3",
    "valid_obj_mask": "BO",
    "valid_vtx_mask": "BTOP",
    "vtx_rank": "BOP",
    "anchor_idx": "BO4",
    "vtx_part": "BOP",
    "positions": "BTO3",
    "quaternions": "BTO4",
    "frame_rate": "B",
    "gravity": "B3",
    **dict.fromkeys(_FLOOR, "B"),
    **dict.fromkeys(_VELOCITIES, "BTO3"),
    "kinematic": "BO",
    "centres_of_mass": "BO3",
    "inertia": "BO33",
    "primitive": "BO",
    "primitive_bounds": "BO3",
    "mesh_vertices": "BOV3",
    "mesh_faces": "BOF3",
    **dict.fromkeys(Control._fields, "BSO3"),
}


class Batch(NamedTuple):
    """Scenes, and the slots that their points have in the caller's padded arrays."""

    scenes: Sequence[Scene]
    point_mask: Bool[np.ndarray, "scenes bodies points"]
    controls: Control | None = None  # a file's own, as `rollout` takes them


def as_batch(batch: Mapping[str, Any] | Scene | Sequence[Scene] | Batch) -> Batch:
    """Checks the author's fields, or lays scenes out with their bodies and points first."""
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, Mapping):
        return _read(batch)
    scenes = [batch] if isinstance(batch, Scene) else batch
    if not isinstance(scenes, Sequence) or not scenes or not all(isinstance(scene, Scene) for scene in scenes):
        raise InputError("expected a Scene, a list of them, or a dict with obj_positions and the other batch fields.")
    counts = np.zeros((len(scenes), max(len(scene.bodies) for scene in scenes)), int)
    for row, scene in zip(counts, scenes, strict=True):
        row[: len(scene.bodies)] = [len(body.order) for body in scene.bodies]
    return Batch(scenes, np.arange(counts.max()) < counts[..., None])


def _read(batch: Mapping[str, Any]) -> Batch:
    fields = _fields(batch)
    scenes, frames, bodies, points, _ = fields["obj_positions"].shape
    if frames < 2 - any(name in fields for name in _VELOCITIES):
        raise InputError(f"a velocity needs at least 2 frames, but obj_positions has {frames}. Or give velocities.")
    mask = np.broadcast_to(True, (scenes, bodies, points))
    if "valid_vtx_mask" in fields:
        mask = fields["valid_vtx_mask"][:, 0].astype(bool)
        if (fields["valid_vtx_mask"].astype(bool) != mask[:, None]).any():
            raise InputError("valid_vtx_mask changes over time. Every point must be present in every frame.")
    real: Any = fields["valid_obj_mask"].astype(bool) if "valid_obj_mask" in fields else mask.any(axis=-1)

    read, names = [], [f"scene {index}" if scenes > 1 else "" for index in range(scenes)]
    for index, name in enumerate(names):
        with naming(name):
            check_timing(*_timing({key: field[index] for key, field in fields.items()}))
            check_size(mask[index].sum(axis=-1)[real[index]].tolist(), max(2, frames))
    for index, name in enumerate(names):
        with naming(name):
            read.append(_scene({key: field[index] for key, field in fields.items()}, real[index], mask[index]))
    controls = Control(*(fields[name].swapaxes(0, 1)[:, real] if name in fields else None for name in Control._fields))
    return Batch(read, mask & real[..., None], controls)


def _fields(batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The fields that are present, each with its full shape."""
    checks.check_version_field(batch, FORMAT_VERSION)
    checks.refuse_near_misses(batch, [*_REQUIRED, *_OPTIONAL, "format_version"])
    if missing := [name for name in _REQUIRED if name not in batch]:
        raise InputError(f"{', '.join(missing)} missing. A scene needs {', '.join(_REQUIRED)}.")
    if ("positions" in batch) != ("quaternions" in batch):
        raise InputError("a pose needs both positions and quaternions. Give the other too, or neither.")
    for name, needed in _NEEDS.items():
        if name in batch and (missing := [other for other in needed if other not in batch]):
            raise InputError(f"{name} needs {' and '.join(missing)} too.")
    positions = as_array(batch["obj_positions"], "obj_positions")
    if positions.ndim not in (4, 5) or positions.shape[-1] != 3 or 0 in positions.shape[:-4]:
        raise InputError(
            f"obj_positions has shape {list(positions.shape)}, but [scenes, frames, bodies, points, 3] is needed."
        )
    lengths = dict(zip("BTOP", (1, *positions.shape)[-5:], strict=False)) | {"3": 3, "4": 4}
    fields = {}
    for name, axes in (_REQUIRED | _OPTIONAL).items():
        if name in batch:
            field = np.asarray(batch[name]).astype(str) if name == "primitive" else as_array(batch[name], name)
            if name == "gravity" and field.ndim < 2:  # one for all scenes
                field = np.tile(checks.gravity_vector(field), (lengths["B"], 1))
            elif axes == "B" and field.size == 1:
                field = np.full(lengths["B"], field.item())
            elif positions.ndim == 4:  # one scene may leave out the scene axis
                field = field[None]
            checks.check_array_shape(field, tuple(lengths.get(axis) for axis in axes), name)
            fields[name] = field
    return fields


def _timing(fields: Mapping[str, Any]) -> tuple[float, float]:
    return float(fields["skip_step_size"]), float(fields.get("frame_rate", FRAME_RATE))


def _scene(fields: Mapping[str, Any], real: Bool[np.ndarray, " O"], mask: Bool[np.ndarray, "O P"]) -> Scene:
    stride, frame_rate = _timing(fields)
    rotations = None
    if "quaternions" in fields:
        rotations = rotation_matrix(checks.unit_quaternions(np.where(real[:, None], fields["quaternions"], IDENTITY)))
    bodies, forms = [], []
    for slot in np.flatnonzero(real):
        with naming(f"body {slot}"):
            points = fields["obj_positions"][:, slot, mask[slot]]
            reference = fields["ref_obj_positions"][slot, mask[slot]] if "ref_obj_positions" in fields else None
            poses = None if rotations is None else (fields["positions"][:, slot].astype(float), rotations[:, slot])
            if poses:
                check_finite(poses[0], "positions", "frame")
            order = _order(fields, slot, mask[slot], points[0] if reference is None else reference)
            parts = fields["vtx_part"][slot, mask[slot]] if "vtx_part" in fields else None
            properties = Properties(*fields["phys_params"][slot].astype(float))
            body = make_body(points, properties, reference=reference, order=order, poses=poses, parts=parts)
            forms.append(form := _form(fields, slot, body))
            solid = solid_of_mesh(form.mesh) if isinstance(form, SizedMesh) else form.solid if form else body.solid
            bodies.append(dataclasses.replace(body, solid=solid))
    floor = Floor(*(fields.get(key, default) for key, default in zip(_FLOOR, FLOOR, strict=True)))
    environment = checked_environment(fields.get("gravity", GRAVITY), None if floor.height == -np.inf else floor)
    velocities = None
    if given := [name for name in _VELOCITIES if name in fields]:
        if len(given) == 1 and len(bodies[0].points) > 1:
            raise InputError("poses over time need both velocities and angular_velocities, or neither.")
        none = np.zeros((len(bodies[0].points), len(real), 3))
        velocities = np.stack([fields.get(name, none)[:, real] for name in _VELOCITIES], axis=2).astype(float)
        check_finite(velocities, "a velocity", "frame", "body")
    details = {name: fields[name][real] for name in ("kinematic", "centres_of_mass", "inertia") if name in fields}
    scene = Scene(with_details(bodies, forms, velocities, **details), int(stride), frame_rate, *environment)
    return scene if scene.num_frames > 1 else _with_second_frame(scene)


def _form(fields: Mapping[str, Any], slot: np.intp, body: Body) -> Primitive | SizedMesh | None:
    """What the body's points stand for."""
    form: Primitive | SizedMesh
    if kind := "primitive" in fields and str(fields["primitive"][slot]):
        if kind not in PRIMITIVES:
            raise InputError(f"its primitive is {kind!r}, but it must be empty or one of {', '.join(PRIMITIVES)}.")
        bounds = fields["primitive_bounds"][slot].astype(float)
        form = PRIMITIVES[kind].within(bounds)
        if not np.allclose(form.bounds, bounds, rtol=1e-4, atol=0):
            raise InputError(f"no {kind} along z has the primitive_bounds {bounds.tolist()}.")
        box = np.outer((-0.5, 0.5), bounds)
    elif "mesh_vertices" in fields and not np.isnan(vertices := fields["mesh_vertices"][slot]).all():
        faces = fields["mesh_faces"][slot]
        form = SizedMesh(checked_mesh(vertices[~np.isnan(vertices).all(axis=1)], faces[(faces >= 0).any(axis=1)]), 1.0)
        box = np.array([form.mesh.vertices.min(axis=0), form.mesh.vertices.max(axis=0)])
    else:
        return None
    if (abs(body.shape - box.mean(axis=0)) > np.ptp(box, axis=0) / 2 + 0.1 * np.ptp(box, axis=0).max()).any():
        raise InputError("its points lie outside its primitive or mesh, which must be given in its own frame.")
    return form


def _with_second_frame(scene: Scene) -> Scene:
    """A starting pose, as `Scene.from_meshes` goes on from it."""
    shapes, solids = [body.shape for body in scene.bodies], [body.solid for body in scene.bodies]
    start = scene.positions[0], scene.quaternions[0], scene.velocities[0, :, 0], scene.velocities[0, :, 1]
    positions, quaternions = first_two_frames(shapes, solids, *start, scene.gravity, scene.floor, scene.time_step)
    bodies = []
    for body, path, rotations in zip(
        scene.bodies, positions.swapaxes(0, 1), rotation_matrix(quaternions.swapaxes(0, 1)), strict=True
    ):
        points = (body.shape @ rotations.mT + path[:, None]).astype(body.points.dtype)
        bodies.append(dataclasses.replace(body, points=points, positions=path, rotations=rotations))
    return dataclasses.replace(scene, bodies=tuple(bodies))


def _order(
    fields: Mapping[str, Any], slot: np.intp, mask: Bool[np.ndarray, " P"], reference: np.ndarray
) -> Int[np.ndarray, " points"] | None:
    """The order of a body's real points that `vtx_rank` and `anchor_idx` give, if either is there."""
    order = None
    if "vtx_rank" in fields:
        rank = fields["vtx_rank"][slot, mask]
        order = np.argsort(rank)
        if not np.array_equal(rank[order], np.arange(len(rank))):
            raise InputError(f"vtx_rank must hold each of 0 to {len(rank) - 1} once.")
    if "anchor_idx" not in fields or len(reference) < ANCHORS:
        return order
    anchors = np.flatnonzero(np.isin(np.flatnonzero(mask), fields["anchor_idx"][slot]))
    if len(anchors) != ANCHORS:
        raise InputError(f"anchor_idx must name {ANCHORS} different real points.")
    if order is None:
        checks.check_shape(reference)
        order = point_order(reference)
        return order[np.argsort(~np.isin(order, anchors), kind="stable")]
    if set(order[:ANCHORS]) != set(anchors):
        raise InputError("anchor_idx must name the points whose vtx_rank is 0 to 3.")
    return order
