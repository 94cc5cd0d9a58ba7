"""The author's padded batch fields, read into scenes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.quaternions import IDENTITY, rotation_matrix
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.body import make_body, point_order
from rigidformer_jax.scene.checks import ANCHORS, Properties, as_array, check_finite, shaped
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.scene.scene import Scene, check_size, check_timing

FORMAT_VERSION = 1

# The letters are scenes, frames, body slots and point slots.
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
}


class Batch(NamedTuple):
    """Scenes, and the slots that their points have in the caller's padded arrays."""

    scenes: Sequence[Scene]
    point_mask: Bool[np.ndarray, "scenes bodies points"]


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
    if frames < 2:
        raise InputError(f"a velocity needs at least 2 frames, but obj_positions has {frames}.")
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
            check_size(mask[index].sum(axis=-1)[real[index]].tolist(), frames)
    for index, name in enumerate(names):
        with naming(name):
            read.append(_scene({key: field[index] for key, field in fields.items()}, real[index], mask[index]))
    return Batch(read, mask & real[..., None])


def _fields(batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The fields that are present, each with its full shape."""
    checks.check_version_field(batch, FORMAT_VERSION)
    checks.refuse_near_misses(batch, [*_REQUIRED, *_OPTIONAL, "format_version"])
    if missing := [name for name in _REQUIRED if name not in batch]:
        raise InputError(f"{', '.join(missing)} missing. A scene needs {', '.join(_REQUIRED)}.")
    if ("positions" in batch) != ("quaternions" in batch):
        raise InputError("a pose needs both positions and quaternions. Give the other too, or neither.")
    positions = as_array(batch["obj_positions"], "obj_positions")
    if positions.ndim not in (4, 5) or positions.shape[-1] != 3 or 0 in positions.shape[:-4]:
        raise InputError(
            f"obj_positions has shape {list(positions.shape)}, but [scenes, frames, bodies, points, 3] is needed."
        )
    lengths = dict(zip("BTOP", (1, *positions.shape)[-5:], strict=False)) | {"3": 3, "4": 4}
    fields = {}
    for name, axes in (_REQUIRED | _OPTIONAL).items():
        if name in batch:
            field = as_array(batch[name], name)
            if axes == "B" and field.size == 1:
                field = np.full(lengths["B"], field.item())
            elif positions.ndim == 4:  # one scene may leave out the scene axis
                field = field[None]
            fields[name] = shaped(field, tuple(lengths[axis] for axis in axes), name)
    return fields


def _timing(fields: Mapping[str, Any]) -> tuple[float, float]:
    return float(fields["skip_step_size"]), float(fields.get("frame_rate", FRAME_RATE))


def _scene(fields: Mapping[str, Any], real: Bool[np.ndarray, " O"], mask: Bool[np.ndarray, "O P"]) -> Scene:
    stride, frame_rate = _timing(fields)
    rotations = None
    if "quaternions" in fields:
        rotations = rotation_matrix(checks.unit_quaternions(np.where(real[:, None], fields["quaternions"], IDENTITY)))
    bodies = []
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
            bodies.append(make_body(points, properties, reference=reference, order=order, poses=poses, parts=parts))
    return Scene(tuple(bodies), int(stride), frame_rate)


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
