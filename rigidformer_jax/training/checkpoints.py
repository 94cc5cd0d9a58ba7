"""A folder of Orbax checkpoints, each of which is there whole or not at all."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import atomic

_ABOUT = "about.json"


def _checkpointer() -> ocp.Checkpointer:
    # The state is the same on all hosts, so each reads or writes it without waiting for the others.
    this = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _by_name(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


class Checkpoints:
    """Each checkpoint is a folder named for its update. It has one Orbax tree of named arrays for each part."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def updates(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("[0-9]*") if path.name.isdigit())

    def path(self, update: int) -> Path:
        return self.folder / f"{update:08d}"

    def about(self, update: int) -> dict[str, Any]:
        try:
            return json.loads((self.path(update) / _ABOUT).read_text())
        except ValueError as error:
            raise InputError(f"{self.path(update) / _ABOUT} is damaged ({error}).") from None

    def save(self, update: int, parts: Mapping[str, Any], about: Mapping[str, Any]) -> None:
        with atomic(self.path(update)) as scratch, _checkpointer() as checkpointer:
            scratch.mkdir()
            for name, tree in parts.items():
                checkpointer.save(scratch / name, _by_name(jax.device_get(tree)))
            (scratch / _ABOUT).write_text(json.dumps(about))

    def restore(self, update: int, part: str, like: Any) -> Any:
        """One part as NumPy arrays, in the structure of `like`."""
        path, wanted = self.path(update) / part, _by_name(like)
        if not path.exists():
            raise InputError(f"{self.path(update)} has no {part}.")
        try:
            with _checkpointer() as checkpointer:
                stored = checkpointer.restore(path)
            arrays = [np.asarray(stored[name], x.dtype).reshape(x.shape) for name, x in wanted.items()]
        except Exception as error:  # Orbax and TensorStore report damage as any of several types.
            cause = str(error).splitlines()[0][:200] if str(error) else type(error).__name__
            raise InputError(f"{path} is damaged ({cause}). Remove its checkpoint to use the one before.") from None
        return jax.tree.unflatten(jax.tree.structure(like), arrays)

    def keep_only(self, updates: list[int]) -> None:
        """Removes all other checkpoints, and what interrupted saves left behind."""
        for update in set(self.updates()) - set(updates):
            # Renamed first, so that a half-removed checkpoint is never taken for a whole one.
            self.path(update).rename(self.folder / f".{update}.partial-removal")
        for leftover in self.folder.glob(".*.partial-*"):
            shutil.rmtree(leftover)
