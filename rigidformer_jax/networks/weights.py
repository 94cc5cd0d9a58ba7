"""The weights file: one `.safetensors` file whose metadata says what network it holds."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import PathLike, atomic
from rigidformer_jax.networks.model import VIEWS, Model, read_settings, settings_of

FORMAT_VERSION = 1
# One key, since the order of several would vary and with it the file's checksum.
_KEY = "rigidformer_jax"
_FOREIGN = "these are not weights of rigidformer-jax: its metadata is absent or damaged."


def save_weights(model: Model, path: PathLike) -> None:
    """Writes a new file."""
    about = {
        "format_version": FORMAT_VERSION,
        "model": settings_of(model.network),
        "strides": model.strides,
        "frame_rate": model.frame_rate,
        "source": model.source,
        "view": model.view,
    }
    tensors = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in model.network.tensors().items()}
    about["crc32"] = _checksum(about, tensors)
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, {_KEY: json.dumps(about)}))


def load_weights(path: PathLike) -> Model:
    with naming(path):
        about, tensors = _read_verified(path)
        try:
            check_format_version(about["format_version"], FORMAT_VERSION)
            kind, config = read_settings(about["model"])
            trained_for = tuple(about["strides"]), float(about["frame_rate"]), str(about["source"])
            if (view := about.get("view", "full")) not in VIEWS:
                raise InputError(f"its view is {view!r}, but it must be one of {', '.join(VIEWS)}.")
        except (KeyError, TypeError):
            raise InputError(_FOREIGN) from None

        check_tensors(tensors, {name: tensor.shape for name, tensor in kind(config).tensors().items()})
        return Model(kind.of(config, jax.device_put(tensors)), *trained_for, view=view)


def check_tensors(tensors: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for fault, names in (("missing", shapes.keys() - tensors.keys()), ("unknown", tensors.keys() - shapes.keys())):
        if names:
            others = f", and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(f"tensor {min(names)} is {fault}{others}.")
    for name, tensor in tensors.items():
        if (found := tensor.shape) != shapes[name]:
            raise InputError(f"tensor {name} has shape {list(found)}, but the config implies {list(shapes[name])}.")
        if not np.isfinite(tensor).all():
            raise InputError(f"tensor {name} is not finite.")


def _read_verified(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A file's metadata and tensors. They must match its checksum, if it has one."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            about, names = json.loads((file.metadata() or {}).get(_KEY, "null")), file.keys()
            if not isinstance(about, dict):
                raise InputError(_FOREIGN)
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) != "F32":
                    raise InputError(f"tensor {name} is {dtype}, not F32.")
            tensors = {name: file.get_tensor(name) for name in names}
    except FileNotFoundError:
        raise InputError("no such file.") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"not a complete .safetensors file ({error}).") from None
    except json.JSONDecodeError:
        raise InputError(_FOREIGN) from None
    if "crc32" in about and about.pop("crc32") != _checksum(about, tensors):
        raise InputError("it is damaged: its content does not match its checksum. Copy, export or convert it again.")
    return about, tensors


def _checksum(about: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> int:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([about, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return checksum
