"""The weights file: one `.safetensors` file whose metadata says what network it holds."""

import json

import jax
import numpy as np
import safetensors
import safetensors.numpy

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import PathLike, atomic
from rigidformer_jax.model.trained import Model, read_settings, settings_of

FORMAT_VERSION = 1
# One key, since the order of several would vary and with it the file's checksum.
_KEY = "rigidformer_jax"


def save_weights(model: Model, path: PathLike) -> None:
    """Writes a new file."""
    about = {
        "format_version": FORMAT_VERSION,
        "model": settings_of(model.network),
        "strides": model.strides,
        "frame_rate": model.frame_rate,
        "source": model.source,
    }
    tensors = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in model.network.tensors().items()}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, {_KEY: json.dumps(about)}))


def load_weights(path: PathLike) -> Model:
    with naming(path):
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                return _read(file)
        except FileNotFoundError:
            raise InputError("no such file.") from None
        except safetensors.SafetensorError as error:
            raise InputError(f"not a complete .safetensors file ({error}).") from None


def _read(file: safetensors.safe_open) -> Model:
    try:
        about = json.loads((file.metadata() or {})[_KEY])
        check_format_version(about["format_version"], FORMAT_VERSION)
        kind, config = read_settings(about["model"])
        trained_for = tuple(about["strides"]), float(about["frame_rate"]), str(about["source"])
    except (KeyError, TypeError, json.JSONDecodeError):
        raise InputError("these are not weights of rigidformer-jax: its metadata is absent or damaged.") from None

    shapes = {name: tensor.shape for name, tensor in kind(config).tensors().items()}
    if different := sorted(shapes.keys() ^ set(file.keys())):
        raise InputError(f"tensor {different[0]} is {'missing' if different[0] in shapes else 'unknown'}.")
    tensors = {}
    for name, shape in shapes.items():
        stored = file.get_slice(name)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() != "F32":
            raise InputError(f"tensor {name} is {stored.get_dtype()} {stored.get_shape()}, not F32 {list(shape)}.")
        tensors[name] = file.get_tensor(name)
        if not np.isfinite(tensors[name]).all():
            raise InputError(f"tensor {name} is not finite.")
    return Model(kind.of(config, jax.device_put(tensors)), *trained_for)
