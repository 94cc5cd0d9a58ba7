"""Runs the author's unedited code from a checkout, on any device and without flash-attn or a dataset."""

import contextlib
import copy
import dataclasses
import importlib
import logging
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from rigidformer_jax.errors import InputError, require
from rigidformer_jax.files import PathLike, sha256

torch = require("torch", extra="porting")

RECIPE = "configs/movi_a.yaml"


@dataclasses.dataclass(frozen=True)
class Author:
    """The imported code. It can be used until `author_code` ends."""

    root: Path
    train: types.ModuleType

    def model(self, config: Mapping[str, Any], state: Mapping[str, np.ndarray], device: str = "cpu") -> Any:
        """The author's model in evaluation mode, strictly loaded."""
        model = self.train.CUT3RDynamicsModel(copy.deepcopy(config))
        model.load_state_dict({key: torch.tensor(tensor) for key, tensor in state.items()}, strict=True)
        return model.to(device).eval()

    def completion_modules(self) -> tuple[types.ModuleType, types.ModuleType]:
        """Those of the partial views and of the completion network."""
        try:
            views, completion = (importlib.import_module(f"src.data.{x}") for x in ("partial_view", "shape_completion"))
        except (ImportError, SyntaxError) as error:
            raise InputError(f"{self.root}: the author's completion code cannot be imported ({error}).") from None
        return views, completion

    def recipe(self) -> dict[str, Any]:
        """The checkout's own MOVi-A config."""
        return require("yaml", extra="parity").safe_load((self.root / RECIPE).read_text())

    def trainer(self, model: Any, batches: Sequence[Mapping[str, Any]], folder: PathLike, device: str = "cpu") -> Any:
        """The author's trainer with its MOVi-A recipe. `train_epoch()` makes one update for each batch.

        Batches are not augmented, and nothing is compiled. The trainer writes its config into `folder`.
        """
        recipe = self.recipe()["training"]
        paths = {"log_dir": str(folder), "checkpoint_dir": str(folder)}
        config = {**model.config, "training": recipe, "paths": paths, "logging": {"use_tensorboard": False}}
        config.pop("experiment_tag", None)
        return self.train.Trainer(config, model, batches, None, device=device)

    def sources(self) -> dict[str, str]:
        """The SHA-256 of each file of the checkout that has been used so far."""
        files = [Path(file) for module in _imported().values() if (file := vars(module).get("__file__"))]
        return {path.relative_to(self.root).as_posix(): sha256(path) for path in sorted([*files, self.root / RECIPE])}


def author_batch(fields: Mapping[str, np.ndarray], device: str = "cpu") -> dict[str, Any]:
    """The author's eight batch fields as tensors, with the frame numbers that its training pass asks for."""
    batch = {name: torch.tensor(np.asarray(field), device=device) for name, field in fields.items()}
    return batch | {"time_step_id": torch.zeros(len(fields["obj_positions"]), dtype=torch.int64, device=device)}


def find_root(checkout: PathLike) -> Path:
    """The `RigidFormer` folder, given that or the repository's root."""
    for root in (Path(checkout), Path(checkout) / "RigidFormer"):
        if (root / "src/train.py").is_file() and (root / RECIPE).is_file():
            return root.resolve()
    raise InputError(
        f"{checkout} is not a checkout of Frank-ZY-Dou/Dynamics-Modeling: src/train.py and {RECIPE} are needed, in "
        "it or in its RigidFormer folder."
    )


@contextlib.contextmanager
def author_code(checkout: PathLike, *, exact: bool = True) -> Iterator[Author]:
    """Imports the checkout, writes nothing to it, and forgets it afterwards.

    `exact` switches off the 16-bit rounding that one attention block has even in a float32 rollout.
    """
    root = find_root(checkout)
    for module in ("roma", "einops", "tqdm", "yaml", "torch.utils.tensorboard"):
        require(module, extra="parity")
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(sys, "dont_write_bytecode", True))
        undo.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        undo.callback(sys.modules.update, _forget())
        undo.callback(_forget)
        for name, members in _stand_ins(root).items():
            sys.modules[name] = types.ModuleType(name)
            vars(sys.modules[name]).update(members)
        try:
            # This module insists on CUDA, though it is plain torch.
            with mock.patch.object(torch.cuda, "is_available", return_value=True):
                importlib.import_module("src.utils.cuda_knn")
            with mock.patch.object(logging, "basicConfig"):
                train = importlib.import_module("src.train")
        except (ImportError, SyntaxError) as error:
            raise InputError(f"{root}: the author's code cannot be imported ({error}).") from None
        if exact:
            undo.enter_context(mock.patch.object(sys.modules["src.models.decoder"], "torch", _Float32Torch()))
        yield Author(root, train)


def _imported() -> dict[str, types.ModuleType]:
    return {name: module for name, module in sys.modules.items() if name.split(".")[0] in ("src", "flash_attn")}


def _forget() -> dict[str, types.ModuleType]:
    return {name: sys.modules.pop(name) for name in _imported()}


def _stand_ins(root: Path) -> dict[str, dict[str, Any]]:
    """Modules in place of flash-attn and of what reads, augments and scores datasets."""
    no_augmentation = mock.Mock(side_effect=lambda batch, split: batch)
    return {
        "src": {"__path__": [str(root / "src")]},
        "src.data": {"__path__": [str(root / "src" / "data")]},
        "flash_attn": {"flash_attn_func": _attention},
        "src.data.multi_dataloader": {"create_multi_dataloaders": None},
        "src.data.gpu_augmentation": {"GPUAugmentation": mock.Mock(return_value=no_augmentation)},
        "src.training.evaluator": {"Evaluator": mock.Mock()},
    }


def _attention(query: Any, key: Any, value: Any, dropout_p: float, softmax_scale: float) -> Any:
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    result = torch.nn.functional.scaled_dot_product_attention(*heads_first, dropout_p=dropout_p, scale=softmax_scale)
    return result.transpose(1, 2)


class _Float32Torch:
    """Torch, except that both 16-bit types are float32."""

    bfloat16 = float16 = torch.float32

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
