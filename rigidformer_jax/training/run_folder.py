"""What a run folder holds, and whether a run may continue in it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from flax.traverse_util import flatten_dict

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import atomic
from rigidformer_jax.training.checkpoints import Checkpoints

FORMAT_VERSION = 1
_LOCK = ".lock"
# These say where things are and how often they are written. They do not change what is learned.
_NOT_RECIPE = ("config.name", "config.run.", "config.data.dir", "config.data.source", "config.data.limit", "scope")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest = Checkpoints(path / "checkpoints")
        self.best = Checkpoints(path / "best")
        self._description = path / "config.json"

    def exists(self) -> bool:
        return self._description.exists()

    def description(self) -> dict[str, Any]:
        """The resolved `config`, the network's `model` settings, the `dataset`'s checksums and its `frame_rate`."""
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no {self._description.name}.")
        try:
            description = json.loads(self._description.read_bytes())
            version = int(description["format_version"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._description} is damaged, or not that of a run.") from None
        with naming(self.path):
            check_format_version(version, FORMAT_VERSION)
        return description

    def best_update(self) -> int | None:
        return min(self.best.updates(), key=lambda update: self.best.about(update)["score"], default=None)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for writing. The system frees the lock when the process ends, however it does."""
        if not self.exists() and any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise InputError(f"{self.path} holds files that are not a run's. Choose another --workdir.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another run is writing to {self.path}.") from None
        with held:
            yield

    def begin(self, description: Mapping[str, Any]) -> None:
        """Records a run, or checks that it is the one that the folder's checkpoints belong to."""
        text = json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2)
        if self.latest.updates() or self.best.updates():
            old, new = (flatten_dict(tree, sep=".") for tree in (self.description(), json.loads(text)))
            changes = [
                f"\n  {key}: {old.get(key)} -> {new.get(key)}"
                for key in sorted(old.keys() | new.keys())
                if old.get(key) != new.get(key) and not key.startswith(_NOT_RECIPE)
            ]
            if changes:
                raise InputError(
                    f"{self.path} holds a run with another recipe or other data:{''.join(changes)}\n"
                    "Undo this, or start a new --workdir. --config.init_from starts one from these weights."
                )
        with atomic(self._description, replace=True) as scratch:
            scratch.write_text(text + "\n")
