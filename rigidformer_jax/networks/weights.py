"""The weights file: one `.safetensors` file whose metadata says what network it holds."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Array

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import PathLike, atomic, check_new_file
from rigidformer_jax.networks.model import VIEWS, Checksum, Model, NetworkName, changed, read_settings, settings_of
from rigidformer_jax.world.packed import Scale

FORMAT_VERSION = 2  # Only weights with a scale need that, and others are written as 1.
# One key, since the order of several would vary and with it the file's checksum.
_KEY = "rigidformer_jax"
_FOREIGN = "these are not weights of rigidformer-jax: its metadata is absent or damaged."


def save(model: Model, path: PathLike, *, source: str | None = None) -> None:
    """Writes a model as a new `.safetensors` file, which `load` reads.

    Args:
        source: where the weights came from, in your words. By default it is `model.source`, with a note if the weights
            have changed since they were loaded.

    Raises:
        InputError: if the file exists, or a weight is not finite.
    """
    if not isinstance(model, Model):
        raise InputError(f"save takes a model and then a path, not a {type(model).__name__}.")
    if Path(path).suffix != ".safetensors":
        raise InputError(f"{path} must end in .safetensors. `convert` makes a .pth file from that.")
    check_new_file(path)
    tensors = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in model.network.tensors().items()}
    check_tensors(tensors, _shapes(model.network.blank(model.network.config).tensors()))
    known = model.checksum
    if source is None and known and known.source == model.source and known.crc32 != crc32(tensors, known.seed):
        source = changed(model.source)
    about = {
        "format_version": FORMAT_VERSION if model.network.scale else 1,
        "model": settings_of(model.network),
        "strides": model.strides,
        "frame_rate": model.frame_rate,
        "source": model.source if source is None else str(source),
        "view": model.view,
    }
    if model.network.scale:
        about["scale"] = dataclasses.asdict(model.network.scale)
    about["crc32"] = crc32(tensors, _seed(about, tensors))
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, {_KEY: json.dumps(about)}))


def load_weights(path: PathLike, network: NetworkName = None) -> Model:
    with naming(path), ThreadPoolExecutor(1) as thread:
        about, tensors = _read(path)
        stored = about.pop("crc32", None)
        found = thread.submit(crc32, tensors, seed := _seed(about, tensors))
        try:
            model = _model(about, tensors, network)
        finally:  # Damage is the cause of whatever else is wrong.
            if stored not in (None, found.result()):
                raise InputError(
                    "it is damaged: its content does not match its checksum. Copy, export or convert it again."
                )
    return dataclasses.replace(model, checksum=Checksum(model.source, seed, found.result()))


def _model(about: Mapping[str, Any], tensors: dict[str, np.ndarray], network: NetworkName) -> Model:
    try:
        check_format_version(about["format_version"], FORMAT_VERSION)
        kind, config = read_settings(about["model"], network)
        scale = Scale(**about["scale"]) if "scale" in about else None
        trained_for = tuple(about["strides"]), float(about["frame_rate"]), str(about["source"])
        if (view := about.get("view", "full")) not in VIEWS:
            raise InputError(f"its view is {view!r}, but it must be one of {', '.join(VIEWS)}.")
    except (KeyError, TypeError):
        raise InputError(_FOREIGN) from None
    check_tensors(tensors, _shapes(kind.blank(config).tensors()))
    return Model(kind.of(config, jax.device_put(tensors)).at_scale(scale), *trained_for, view=view)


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


def _read(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A file's metadata and tensors."""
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
    return about, tensors


def _shapes(tensors: Mapping[str, Array | np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _seed(about: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> int:
    return zlib.crc32(json.dumps([about, _shapes(tensors)], sort_keys=True).encode())


def crc32(tensors: Mapping[str, np.ndarray], seed: int) -> int:
    return functools.reduce(lambda crc, name: zlib.crc32(tensors[name].data, crc), sorted(tensors), seed)
