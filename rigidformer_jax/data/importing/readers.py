"""Reads a user's recording of one scene: an `.npz` with the dataset's column names, or Kubric's `metadata.json`."""

import gzip
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.movi import NUM_FRAMES, VARIANTS
from rigidformer_jax.engines.recording import (
    BODY_DETAILS,
    DETAILS,
    LOADS,
    PROPERTIES,
    VELOCITIES,
    Environment,
    Recording,
)
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.checks import shaped
from rigidformer_jax.scene.environment import FRAME_RATE, GRAVITY

SUFFIXES = (".npz", ".json", ".json.gz")
FORMAT_VERSION = 1
MIN_FRAMES = 3
QUATERNION_TOLERANCE = 0.02  # of its length; admits quaternions written with two decimals
FLOOR_KEYS = ("floor_friction", "floor_restitution")
_NPZ_KEYS = ("positions", "quaternions", "shape", *PROPERTIES, "frame_rate")
MAX_JSON_BYTES = 256 * 2**20
_BODY_KEYS = ("asset_id", "shape", "positions", "quaternions", *PROPERTIES, "scale", "bboxes_3d")
# As a fraction of the longest side. Kubric's boxes are those of the rendered meshes, which KuBasic's are 1% from.
_BOX_TOLERANCE = 0.1


def read_recording(path: Path) -> Recording:
    """A recording whose arrays fit together. Whether its values make sense is checked separately."""
    arrays = checks.read_npz(path)
    with naming(path):
        return from_arrays(arrays, without_suffix(path).name)


def without_suffix(path: Path) -> Path:
    """The part of a path that tells scenes apart: `runs/7` for both `runs/7.npz` and `runs/7/metadata.json`."""
    path = path.absolute()
    path = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("")
    return path.parent if path.name == "metadata" else path


def from_arrays(arrays: Mapping[str, Any], name: str, seed: int | None = None) -> Recording:
    checks.check_version_field(arrays, FORMAT_VERSION)
    checks.refuse_near_misses(arrays, [*_NPZ_KEYS, *Environment._fields, *DETAILS, "format_version"])
    if missing := [key for key in _NPZ_KEYS if key not in arrays]:
        raise InputError(f"it lacks {', '.join(missing)}. A recording has {', '.join(_NPZ_KEYS)}.")

    positions = shaped(arrays["positions"], (None, None, 3), "positions [frames, bodies, 3]")
    frames, bodies, _ = positions.shape
    checks.check_limit(frames, checks.MAX_FRAMES, "frames")
    checks.check_limit(bodies, checks.MAX_BODIES, "bodies")
    if not bodies:
        raise InputError("it has no bodies.")
    quaternions = shaped(arrays["quaternions"], (frames, bodies, 4), "quaternions")
    shape = np.asarray(arrays["shape"])
    if shape.dtype.kind not in "US" or shape.shape != (bodies,):
        raise InputError(f"shape must hold one string for each of the {bodies} bodies: the name of its mesh.")
    fields: dict[str, Any] = {key: shaped(arrays[key], (bodies,), key).astype(np.float64) for key in PROPERTIES}
    scalars = [key for key in (*FLOOR_KEYS, "floor_height", "frame_rate") if key in arrays]
    fields |= {key: float(shaped(np.squeeze(arrays[key]), (), key)) for key in scalars}
    fields["gravity"] = _gravity(arrays.get("gravity", GRAVITY))
    with np.errstate(over="ignore"):  # What float32 cannot hold becomes infinite, and is reported as that.
        positions, quaternions = positions.astype(np.float32), quaternions.astype(np.float32)
        fields |= {key: _detail(key, arrays[key], frames, bodies) for key in DETAILS if key in arrays}
    names = tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in shape.tolist())
    return Recording(name=name, seed=seed, positions=positions, quaternions=quaternions, shape=names, **fields)


def _gravity(value: Any) -> tuple[float, ...]:
    given = np.squeeze(checks.as_array(value, "gravity")).astype(np.float64)
    if given.ndim == 0 and given < 0:
        raise InputError(f"its gravity is {given:g}, but one number points downwards. Give {-given:g}, or a vector.")
    return tuple((shaped(checks.gravity_vector(given), (3,), "gravity") + 0.0).tolist())


def _detail(key: str, value: Any, frames: int, bodies: int) -> np.ndarray:
    if key in VELOCITIES:
        return shaped(value, (frames, bodies, 3), key).astype(np.float32)
    if key in LOADS:
        track = shaped(value, (None, bodies, 3), key).astype(np.float32)
        if len(track) not in (frames - 1, frames):
            raise InputError(f"{key} has {len(track)} rows, but {frames} frames need {frames - 1} or {frames}.")
        return np.pad(track, ((0, frames - len(track)), (0, 0), (0, 0)))
    array = shaped(value, (bodies, *BODY_DETAILS[key]), key)
    if key == "kinematic" and not np.isin(array, (0, 1)).all():
        raise InputError("kinematic must be True or False for each body.")
    return array.astype(bool if key == "kinematic" else np.float64)


def read_kubric(path: Path, mesh_of: Callable[[str], Mesh]) -> Recording:
    """As `read_recording`. It needs the shapes' meshes, since Kubric may give a body's length in place of a factor."""
    with naming(path):
        content = _section(read_json(path), "instances", "metadata", "flags")
        instances = _field(content, "instances")
        settings = _section(_field(content, "metadata"), "frame_rate", "gravity")
        flags = _section(content.get("flags"), *FLOOR_KEYS)
        if not isinstance(instances, list) or not instances:
            raise InputError("it has no bodies: `instances` must be a list of them.")
        checks.check_limit(len(instances), checks.MAX_BODIES, "bodies")

        bodies: list[dict[str, Any]] = []
        for index, instance in enumerate(instances):
            with naming(f"body {index}"):
                frames = len(bodies[0]["positions"]) if bodies else None
                bodies.append(_body(_section(instance, *_BODY_KEYS), mesh_of, frames=frames))
        arrays: dict[str, Any] = {key: np.array([body[key] for body in bodies]) for key in ("shape", *PROPERTIES)}
        arrays |= {key: np.stack([body[key] for body in bodies], axis=1) for key in ("positions", "quaternions")}
        arrays["frame_rate"] = shaped(_field(settings, "frame_rate"), (), "frame_rate")
        arrays |= {key: shaped(flags[key], (), key) for key in FLOOR_KEYS if key in flags}
        if "gravity" in settings:
            arrays["gravity"] = settings["gravity"]

        is_movi = (
            flags.get("objects_set") in [variant.objects_set for variant in VARIANTS.values()]
            and (len(arrays["positions"]), arrays["frame_rate"]) == (NUM_FRAMES, FRAME_RATE)
            and settings.get("seed") in range(2**31)
        )
        if is_movi:
            return from_arrays(arrays, f"movi_{int(settings['seed'])}", seed=int(settings["seed"]))
        return from_arrays(arrays, without_suffix(path).name)


def read_json(path: Path) -> Any:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) <= MAX_JSON_BYTES:
            return json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"not a complete and valid JSON file ({error}).") from None
    raise InputError(f"it is past the limit of {MAX_JSON_BYTES // 2**20} MiB of JSON. Save the poses as .npz.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) is not value and entries[key] != value:
            raise ValueError(f"the key {key!r} is given twice")
    return entries


def _section(value: Any, *known: str) -> dict[str, Any]:
    """The entries of a JSON object that are not null. Anything else has none."""
    entries = value if isinstance(value, dict) else {}
    checks.refuse_near_misses(entries, known)
    return {key: entry for key, entry in entries.items() if entry is not None}


def _field(section: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in section:
            return section[name]
    raise InputError(f"it lacks `{'` or `'.join(names)}`, which Kubric's metadata.json has.")


def _body(instance: dict[str, Any], mesh_of: Callable[[str], Mesh], *, frames: int | None) -> dict[str, Any]:
    positions = shaped(_field(instance, "positions"), (frames, 3), "positions")
    shape = _field(instance, "asset_id", "shape")
    if not isinstance(shape, str):
        raise InputError(f"its shape is {shape!r}, but it must be the name of a mesh.")
    return {
        "shape": shape,
        "positions": positions,
        "quaternions": shaped(_field(instance, "quaternions"), (len(positions), 4), "quaternions"),
        "size": _size(instance, np.ptp(mesh_of(shape).vertices, axis=0)),
        **{key: shaped(_field(instance, key), (), key) for key in ("mass", "friction", "restitution")},
    }


def _size(instance: dict[str, Any], sides: Float[np.ndarray, " 3"]) -> float:
    """The factor on a mesh with these `sides`. MOVi-A and B give it as `size`; C to F give the length as `scale`."""
    _field(instance, "size", "scale")
    given = {key: float(shaped(instance[key], (), key)) for key in ("size", "scale") if key in instance}
    stated = " and ".join(f"`{key}` {value:g}" for key, value in given.items())
    # Some scripts write the factor itself as `scale`, but only other evidence can tell that.
    readings = [given["scale"] / sides.max(), given["scale"]] if "scale" in given else []
    if "size" in given:
        if readings and not np.isclose(readings, given["size"], rtol=_BOX_TOLERANCE, atol=0).any():
            raise InputError(f"its {stated} disagree, for a mesh that is {sides.max():.3g} long. Give one of them.")
        readings = [given["size"]]

    box = _box_sides(instance.get("bboxes_3d"))
    if not box.any():  # Kubric's box is a point for an asset that states no bounds.
        return readings[0]
    for size in readings:
        if np.abs(size * sides - box).max() <= _BOX_TOLERANCE * box.max():
            return size
    raise InputError(
        f"with {stated} it measures {_metres(readings[0] * sides)}, but its `bboxes_3d` measures {_metres(box)}. "
        "Its mesh must be the one that Kubric simulated, in the same units and axes."
    )


def _box_sides(boxes: Any) -> Float[np.ndarray, " 3"]:
    """Of the first frame's box, if there is one. From corner to corner, z changes fastest and x slowest."""
    if not boxes:
        return np.zeros(3)
    corners = shaped(boxes[:1] if isinstance(boxes, list) else boxes, (None, 8, 3), "bboxes_3d")[0].astype(np.float64)
    return np.linalg.norm(corners[[4, 2, 1]] - corners[0], axis=1)


def _metres(sides: Float[np.ndarray, " 3"]) -> str:
    return " x ".join(f"{side:.3g}" for side in sides) + " m"
