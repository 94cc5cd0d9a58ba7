"""Reads users' `.npz` files."""

import math
import zipfile
import zlib

import numpy as np

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.scene.limits import MAX_ARRAY_BYTES, check_limit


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
