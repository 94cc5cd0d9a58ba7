"""Reads a user's recording of one scene, from an `.npz` with the dataset's column names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rigidformer_jax.data.tables import PROPERTIES
from rigidformer_jax.engines.recording import GRAVITY, Environment, Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.scene.checks import (
    MAX_BODIES,
    MAX_FRAMES,
    check_limit,
    check_version_field,
    read_npz,
    refuse_near_misses,
    shaped,
)

FORMAT_VERSION = 1
FLOOR_KEYS = ("floor_friction", "floor_restitution")
_NPZ_KEYS = ("positions", "quaternions", "shape", *PROPERTIES, "frame_rate")


def read_recording(path: Path) -> Recording:
    """A recording whose arrays fit together. Whether its values make sense is checked apart."""
    arrays = read_npz(path)
    with naming(path):
        return from_arrays(arrays, without_suffix(path).name)


def without_suffix(path: Path) -> Path:
    """The part of a path that tells scenes apart: `runs/7` for both `runs/7.npz` and `runs/7/metadata.json`."""
    path = path.absolute()
    path = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("")
    return path.parent if path.name == "metadata" else path


def from_arrays(arrays: Mapping[str, Any], name: str, **known: Any) -> Recording:
    check_version_field(arrays, FORMAT_VERSION)
    refuse_near_misses(arrays, [*_NPZ_KEYS, *Environment._fields, "format_version"])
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
    known |= {key: float(shaped(np.squeeze(arrays[key]), (), key)) for key in FLOOR_KEYS if key in arrays}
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
