"""Reads a user's recording of one scene: Kubric's `metadata.json`, or an `.npz` with the dataset's column names."""

import gzip
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rigidformer_jax.data.tables import PROPERTIES
from rigidformer_jax.engines.movi import NUM_FRAMES, VARIANTS
from rigidformer_jax.engines.recording import GRAVITY, Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.scene.archive import read_npz
from rigidformer_jax.scene.checks import check_version_field, shaped
from rigidformer_jax.scene.limits import MAX_BODIES, MAX_FRAMES, check_limit
from rigidformer_jax.scene.units import FRAME_RATE

FORMAT_VERSION = 1
SUFFIXES = (".npz", ".json", ".json.gz")
MAX_JSON_BYTES = 256 * 2**20
_NPZ_KEYS = ("positions", "quaternions", "shape", *PROPERTIES, "frame_rate")


def read_recording(path: Path) -> Recording:
    """A recording whose arrays fit together. Whether its values make sense is checked apart."""
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{path}: a recording's name must end in one of {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".npz":
        arrays = read_npz(path)
        with naming(path):
            return _from_arrays(arrays, without_suffix(path).name)
    with naming(path):
        return _from_kubric(_read_json(path), without_suffix(path).name)


def without_suffix(path: Path) -> Path:
    """The part of a path that tells scenes apart: `runs/7` for both `runs/7.npz` and `runs/7/metadata.json`."""
    path = path.absolute()
    path = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("")
    return path.parent if path.name == "metadata" else path


def _from_arrays(arrays: Mapping[str, Any], name: str, **known: Any) -> Recording:
    check_version_field(arrays, FORMAT_VERSION)
    if missing := [key for key in _NPZ_KEYS if key not in arrays]:
        raise InputError(f"it lacks {', '.join(missing)}. A recording has {', '.join(_NPZ_KEYS)}.")

    positions = shaped(arrays["positions"], (None, None, 3), "positions [frames, bodies, 3]")
    frames, bodies, _ = positions.shape
    check_limit(frames, MAX_FRAMES, "frames")
    check_limit(bodies, MAX_BODIES, "bodies")
    if not bodies:
        raise InputError("it has no bodies.")
    quaternions = shaped(arrays["quaternions"], (frames, bodies, 4), "quaternions")
    shape = np.asarray(arrays["shape"])
    if shape.dtype.kind not in "US" or shape.shape != (bodies,):
        raise InputError(f"shape must hold one string for each of the {bodies} bodies: the name of its mesh.")
    size, mass, friction, restitution = (shaped(arrays[key], (bodies,), key).astype(np.float64) for key in PROPERTIES)
    with np.errstate(over="ignore"):  # What float32 cannot hold becomes infinite, and is reported as that.
        positions, quaternions = positions.astype(np.float32), quaternions.astype(np.float32)
    return Recording(
        name=name,
        positions=positions,
        quaternions=quaternions,
        shape=tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in shape.tolist()),
        size=size,
        mass=mass,
        friction=friction,
        restitution=restitution,
        frame_rate=float(shaped(np.squeeze(arrays["frame_rate"]), (), "frame_rate")),
        gravity=tuple(shaped(arrays.get("gravity", GRAVITY), (3,), "gravity").astype(np.float64).tolist()),
        **known,
    )


def _read_json(path: Path) -> Any:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) <= MAX_JSON_BYTES:
            return json.loads(content)
    except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"not a complete JSON file ({error}).") from None
    raise InputError(f"it is past the limit of {MAX_JSON_BYTES // 2**20} MiB of JSON. Save the poses as .npz.")


def _from_kubric(content: Any, name: str) -> Recording:
    instances, settings = _field(content, "instances"), _field(content, "metadata")
    if not isinstance(instances, list) or not instances:
        raise InputError("it has no bodies: `instances` must be a list of them.")
    check_limit(len(instances), MAX_BODIES, "bodies")

    bodies: list[dict[str, Any]] = []
    for index, instance in enumerate(instances):
        with naming(f"body {index}"):
            bodies.append(_kubric_body(instance, frames=len(bodies[0]["positions"]) if bodies else None))
    arrays: dict[str, Any] = {key: np.array([body[key] for body in bodies]) for key in ("shape", *PROPERTIES)}
    arrays |= {key: np.stack([body[key] for body in bodies], axis=1) for key in ("positions", "quaternions")}
    arrays["frame_rate"] = shaped(_field(settings, "frame_rate"), (), "frame_rate")
    arrays["gravity"] = settings.get("gravity", GRAVITY)

    flags = content["flags"] if isinstance(content.get("flags"), dict) else {}
    is_movi = (
        flags.get("objects_set") in [variant.objects_set for variant in VARIANTS.values()]
        and (len(arrays["positions"]), arrays["frame_rate"]) == (NUM_FRAMES, FRAME_RATE)
        and settings.get("seed") in range(2**31)
    )
    if is_movi:
        return _from_arrays(arrays, f"movi_{int(settings['seed'])}", seed=int(settings["seed"]))
    return _from_arrays(arrays, name)


def _kubric_body(instance: Any, *, frames: int | None) -> dict[str, Any]:
    positions = shaped(_field(instance, "positions"), (frames, 3), "positions")
    shape = _field(instance, "asset_id", "shape")
    if not isinstance(shape, str):
        raise InputError(f"its shape is {shape!r}, but it must be the name of a mesh.")
    return {
        "shape": shape,
        "positions": positions,
        "quaternions": shaped(_field(instance, "quaternions"), (len(positions), 4), "quaternions"),
        # Kubric's scripts for scanned objects call it `scale`.
        "size": shaped(_field(instance, "size", "scale"), (), "size"),
        **{key: shaped(_field(instance, key), (), key) for key in ("mass", "friction", "restitution")},
    }


def _field(mapping: Any, *names: str) -> Any:
    for name in names:
        if isinstance(mapping, dict) and mapping.get(name) is not None:
            return mapping[name]
    raise InputError(f"it lacks `{names[0]}`, which Kubric's metadata.json has.")
