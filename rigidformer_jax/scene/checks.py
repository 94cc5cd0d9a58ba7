"""Checks on users' arrays, their names and their sizes. Messages leave the file's and the body's name to the caller."""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.quaternions import AnyArray

# Larger inputs are refused before anything is allocated for them.
MAX_BODIES = 4096
MAX_BODY_POINTS = 32768
MAX_SCENE_POINTS = 262144
MAX_FRAMES = 100000
# Bounds one file's arrays, and one array of a result.
MAX_ARRAY_BYTES = 16 * 2**30


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} are past the limit of {limit:,}.")


ANCHORS = 4
# A body thinner than this fraction of its length leaves the rotation about its axis to rounding.
_THINNEST = 1e-3


def as_array(value: Any, name: str) -> np.ndarray:
    """`value` as NumPy numbers, whether it is a list or a NumPy, JAX or torch array."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {'text' if array.dtype.kind in 'US' else array.dtype}.")
    return array


def shaped(value: Any, shape: tuple[int | None, ...], name: str) -> np.ndarray:
    """`value` as an array of this shape, in which None stands for any length."""
    check_array_shape(array := as_array(value, name), shape, name)
    return array


def check_array_shape(array: np.ndarray, shape: tuple[int | None, ...], name: str) -> None:
    if array.ndim != len(shape) or any(want not in (None, have) for want, have in zip(shape, array.shape, strict=True)):
        wanted = ", ".join("*" if length is None else str(length) for length in shape)
        raise InputError(f"{name} has shape {list(array.shape)}, but [{wanted}] is needed.")


def check_version_field(arrays: Mapping[str, Any], known: int) -> None:
    """For the arrays of a user's file, in which `format_version` is optional."""
    check_format_version(shaped(arrays.get("format_version", known), (), "format_version").item(), known)


def refuse_near_misses(keys: Iterable[str], known: Collection[str]) -> None:
    """Fails on a key that is a known one misspelt, whose value would be ignored. Unrelated keys pass."""
    given = [str(key) for key in keys]
    absent = set(known).difference(given)
    for key in (key for key in given if key not in known):
        for name in known:
            # Beside `mass`, `mask` is a key of its own.
            if _letters(key) == _letters(name) or (name in absent and _is_near(key, name)):
                raise InputError(f"the key {key!r} is unknown, but it is nearly {name!r}. Rename it.")


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _is_near(key: str, name: str) -> bool:
    """Whether `key` is `name` with one slip of the finger, or with its words spelt out, as `vertex` for `vtx`."""
    typed, meant = _letters(key), _letters(name)
    if abs(len(typed) - len(meant)) <= 1 and _less_one_letter(typed) & _less_one_letter(meant):
        return True
    words, short = re.split(r"[\W_]", key.lower()), name.split("_")
    return len(words) == len(short) and all(
        re.fullmatch(".{0,3}".join(abbreviation) + ".{0,3}", word)
        for word, abbreviation in zip(words, short, strict=True)
    )


def _less_one_letter(word: str) -> set[str]:
    return {word[:index] + word[index + 1 :] for index in range(len(word) + 1)}


def check_finite(array: np.ndarray, name: str, *axes: str) -> None:
    """Names the first NaN or infinity by its place along the leading `axes`."""
    if not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(array))[0]
        where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, first, strict=False))
        raise InputError(f"{name} holds {array[tuple(first)]}{f' at {where}' if where else ''}.")


def unit_quaternions(wxyz: Float[np.ndarray, "... bodies 4"]) -> Float[np.ndarray, "... bodies 4"]:
    wrong = ~(np.abs(np.linalg.norm(wxyz, axis=-1) - 1) < 1e-2)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise InputError(f"body {first[-1]}: its quaternion {wxyz[first].tolist()} does not have unit length.")
    return wxyz


def gravity_vector(gravity: Float[AnyArray, "*shape"]) -> Float[AnyArray, "... 3"]:
    """One number is downwards."""
    if gravity.shape[-1:] not in ((), (3,)):
        raise InputError(f"gravity has shape {list(gravity.shape)}, but one number or [3] is needed.")
    return gravity * (1.0 if gravity.ndim else np.array([0.0, 0.0, -1.0]))


def is_collinear(points: Float[np.ndarray, "points 3"]) -> bool:
    centred = points - points.mean(axis=0, dtype=np.float64)
    _, second, first = np.linalg.eigvalsh(centred.T @ centred)
    return bool(second <= _THINNEST**2 * first)


def check_shape(points: Float[np.ndarray, "points 3"]) -> None:
    """Fails unless the points are enough to fix a rotation."""
    if len(points) < ANCHORS:
        raise InputError(f"it has {len(points)} points, but at least {ANCHORS} are needed.")
    check_limit(len(points), MAX_BODY_POINTS, "points in one body")
    check_finite(points, "its shape", "point")
    if is_collinear(points):
        raise InputError("its points are collinear, which leaves its rotation undetermined.")


class Properties(NamedTuple):
    mass: float  # kg
    friction: float
    restitution: float


def check_properties(mass: float, friction: float, restitution: float) -> None:
    for name, value in Properties(mass, friction, restitution)._asdict().items():
        check_property(name, value)


def check_property(name: str, value: float) -> None:
    if name == "mass" and not 0 < value < np.inf:
        raise InputError(f"its mass is {value:g}, but it must be positive and finite.")
    if not 0 <= value < np.inf:
        raise InputError(f"its {name} is {value:g}, but it must be finite and not negative.")


def check_mass_distribution(
    points: Float[np.ndarray, "points 3"],
    centre: Float[np.ndarray, "3"] | None,
    inertia: Float[np.ndarray, "3 3"] | None,
) -> None:
    if centre is not None:
        check_finite(centre, "its centre of mass")
        low, high = points.min(axis=0), points.max(axis=0)
        if (abs(centre - (low + high) / 2) > 0.55 * (high - low)).any():
            raise InputError(f"its centre of mass {centre.tolist()} lies outside it. Give it in the body's own frame.")
    if inertia is not None:
        check_finite(inertia, "its inertia")
        least, middle, most = np.linalg.eigvalsh(inertia)
        if abs(inertia - inertia.T).max() > 1e-4 * abs(most) or least <= 0 or most > 1.001 * (least + middle):
            raise InputError(
                "no body has its inertia: that must be symmetric, with positive principal moments of which none is "
                "more than the sum of the others."
            )


def _declared_bytes(archive: zipfile.ZipFile, member: str) -> int:
    with archive.open(member) as file:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{member.removesuffix('.npy')} holds Python objects, which are never loaded. Save arrays of numbers or "
            "strings, with padding where lengths differ."
        )
    return math.prod(shape) * dtype.itemsize


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    """All arrays of the file. Their sizes are checked from the headers before any is read."""
    with naming(path):
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(_declared_bytes(archive, member) for member in archive.namelist())
            check_limit(size, MAX_ARRAY_BYTES, "bytes of arrays")
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError("no such file.") from None
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
            raise InputError(f"not a complete .npz file ({error}).") from None
