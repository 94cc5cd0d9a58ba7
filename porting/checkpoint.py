"""Reads and writes the author's `.pth` files. EmbodiChain exports `.pt` files of the same form."""

import math
import pickle
import re
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from porting.completion import completion_entries, completion_of, completion_state, is_completion
from porting.keys import network_of, state_of, unused_state
from porting.settings import author_config, read_config, read_view
from rigidformer_jax.errors import InputError, naming, require
from rigidformer_jax.files import PathLike, atomic, sha256
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.rigidformer.config import LAYERS
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.environment import FRAME_RATE

Choice = Literal["ema", "raw"] | None

SUFFIXES = (".pth", ".pt")
# The author's config has no place for a frame rate. Its code passes over this top-level entry.
_OURS = "rigidformer_jax"
# Torch keeps one list of allowed types for the whole process.
_LOADING = threading.Lock()


class TorchCheckpoint(NamedTuple):
    """One set of weights, in our form and in the author's."""

    model: Model
    config: Mapping[str, Any]
    state: Mapping[str, np.ndarray]


def as_checkpoint(model: Model) -> TorchCheckpoint:
    network = model.network
    if type(network) is Completion:
        return TorchCheckpoint(model, completion_entries(network.config), completion_state(network))
    if not isinstance(network, RigidFormer):
        raise InputError(f"this is a {network.kind} network, and only the released one exists in the author's code.")
    if network.is_custom():
        raise InputError(f"{network.kind} is a custom network, and the author's code cannot run its changed methods.")
    if network.scale:
        raise InputError("these weights were fine-tuned at another scale, which the author's code does not apply.")
    if network.config.depth != LAYERS:
        raise InputError(f"its depth is {network.config.depth}, but only the released {LAYERS} can be converted.")
    return TorchCheckpoint(model, author_config(network.config, model.strides, model.view), state_of(network))


def write_checkpoint(checkpoint: TorchCheckpoint, path: PathLike) -> None:
    """Writes a new file in the form of the released ones."""
    torch = require("torch", extra="porting")
    state = {key: torch.from_numpy(np.array(x, order="C")) for key, x in checkpoint.state.items()}
    content = {"model_state_dict": state, "config": checkpoint.config}
    if isinstance(checkpoint.model.network, Completion):
        content = {"state_dict": state, **checkpoint.config}
    content[_OURS] = {"frame_rate": float(checkpoint.model.frame_rate), "source": checkpoint.model.source}
    with atomic(path) as scratch, scratch.open("wb") as file:
        torch.save(content, file)


def read_checkpoint(path: PathLike, weights: Choice = None) -> TorchCheckpoint:
    """Reads a released, averaged, training, exported or completion file. `weights` chooses from one with both."""
    with naming(path):
        content = _unpickle(path)
        if is_completion(content):
            state = _arrays(_choose({"model_state_dict": content["state_dict"]}, weights, path)[0], {})
            origin = _origin(content, f"the torch checkpoint with SHA-256 {sha256(path)}")
            return TorchCheckpoint(Model(completion_of(content, state), (), *origin), content, state)
        if not isinstance(content, Mapping) or not isinstance(content.get("model_state_dict"), Mapping):
            raise InputError("not a checkpoint of RigidFormer: it has no model_state_dict." + _export_first(path))
        if not isinstance(content.get("config"), Mapping):
            raise InputError("it has no config, and the tensors alone do not say which function they belong to.")
        network_config, strides = read_config(content["config"])
        tensors, kind = _choose(content, weights, path)
        state = _arrays(tensors, unused_state(network_config))
        source = f"{f'the {kind} weights of ' if kind else ''}the torch checkpoint with SHA-256 {sha256(path)}"
        model = Model(
            network_of(state, network_config), strides, *_origin(content, source), view=read_view(content["config"])
        )
        return TorchCheckpoint(model, content["config"], state)


def _unpickle(path: PathLike) -> Any:
    torch = require("torch", extra="porting")
    scalar = np.float64().__reduce__()[0]
    numbers = [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]]
    try:
        _verify(path)
        # NumPy 1 wrote its scalars under another module's name.
        with (
            _LOADING,
            torch.serialization.safe_globals([scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *numbers]),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError("no such file.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    except pickle.UnpicklingError as error:
        # Torch's own message advises switching the protection off.
        named = re.search(r"GLOBAL (\S+)", str(error))
        what = named[1] if named else "something other than tensors and plain values"
        raise InputError(
            f"it holds {what}, which is not loaded because that could run code from the file.{_export_first(path)}"
        ) from None
    except Exception:  # A damaged archive fails in whatever way its bytes lead to.
        raise InputError("not a complete torch checkpoint.") from None


def _export_first(path: PathLike) -> str:
    advice = " If it is a training checkpoint of EmbodiChain, give the file that its `export` writes."
    return advice if Path(path).suffix == ".pt" else ""


def _verify(path: PathLike) -> None:
    """Torch writes a checksum for each record of its archive, unless told not to, but never reads one."""
    with zipfile.ZipFile(path) as archive:
        for record in (record for record in archive.infolist() if record.CRC):
            try:
                archive.read(record)
            except zipfile.BadZipFile as error:
                raise InputError(f"it is damaged ({error}). Copy or download it again.") from None


def _choose(content: Mapping[str, Any], weights: Choice, path: PathLike) -> tuple[Any, Choice]:
    if weights not in (None, "ema", "raw"):
        raise InputError(f"weights is {weights!r}, but it must be 'ema' or 'raw'.")
    if content.get("ema_state_dict") is not None:
        if weights is None:
            raise InputError(
                "it holds both raw and averaged (EMA) weights. Choose with\n"
                f"  rigidformer-jax convert {path} OUT.safetensors --weights ema\n"
                "or `--weights raw`, and use that file. In Python, pass weights='ema' or weights='raw'."
            )
        return content["ema_state_dict" if weights == "ema" else "model_state_dict"], weights
    kind = _kind(content)
    if weights not in (None, kind):
        held = f"only {kind} weights" if kind else "one set of weights"
        raise InputError(f"it holds {held}, so there is no choice of {weights!r}.")
    return content["model_state_dict"], kind


def _kind(content: Mapping[str, Any]) -> Choice:
    match content.get("source"):
        case {"format": "embodichain.sl", "weights": "ema" | "raw" as kind}:
            return kind
    return "ema" if "ema_decay" in content else "raw" if "optimizer_state_dict" in content else None


def _arrays(tensors: Any, unused: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The whole state. Where an unused tensor is absent or unfit for the author's code, that of `unused` stands in."""
    if not isinstance(tensors, Mapping):
        raise InputError("its weights are not a dict of tensors.")
    state = {}
    for stored, tensor in tensors.items():
        key = str(stored).replace("_orig_mod.", "").removeprefix("module.")
        if key in state:
            raise InputError(f"tensor {key} is there twice, once as {stored}.")
        try:
            state[key] = _array(key, tensor)
        except InputError:
            if key not in unused:
                raise
    return state | {key: zeros for key, zeros in unused.items() if key not in state or state[key].shape != zeros.shape}


def _array(key: str, tensor: Any) -> np.ndarray:
    torch = require("torch", extra="porting")
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise InputError(f"{key} is not a dense tensor with values.")
    # Float32 holds the two half formats exactly.
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InputError(f"tensor {key} is {tensor.dtype}, not {torch.float32}.")
    return tensor.detach().float().numpy()


def _origin(content: Mapping[str, Any], source: str) -> tuple[float, str]:
    match content.get(_OURS):
        case None:
            return float(FRAME_RATE), source
        case {"frame_rate": float(frame_rate), "source": str(first_source)} if 0 < frame_rate < math.inf:
            return frame_rate, first_source
    raise InputError(f"its {_OURS} entry, which gives the frame rate, is damaged.")
