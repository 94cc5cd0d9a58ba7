"""A folder of Orbax checkpoints, each of which appears whole or not at all, and is checked whenever it is read."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import atomic, sha256

_ABOUT, _CHECKSUMS = "about.json", "checksums.json"


class Damaged(InputError):
    """A checkpoint's files are not as they were written."""


class Checkpoints:
    """Each checkpoint is a folder named for its update. It has one Orbax tree of named arrays for each part."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def updates(self) -> list[int]:
        numbered = (path for path in self.folder.glob("[0-9]*") if path.name.isdecimal())
        return sorted(int(path.name) for path in numbered if path == self.path(int(path.name)))

    def path(self, update: int) -> Path:
        return self.folder / f"{update:08d}"

    def newest_whole(self) -> int | None:
        return next(filter(self._is_whole, reversed(self.updates())), None)

    def save(self, update: int, parts: Mapping[str, Any], about: Mapping[str, Any], *, replace: bool = False) -> None:
        with atomic(self.path(update), replace=replace) as scratch:
            scratch.mkdir()
            for name, tree in parts.items():
                _write(scratch / name, _by_name(jax.device_get(tree)))
            (scratch / _ABOUT).write_text(json.dumps(about))
            files = sorted(path for path in scratch.rglob("*") if path.is_file())
            checksums = {path.relative_to(scratch).as_posix(): sha256(path) for path in files}
            (scratch / _CHECKSUMS).write_text(json.dumps(checksums, indent=1))
            if replace and self.path(update).exists():
                self._retire(update)

    def about(self, update: int) -> dict[str, Any]:
        with self._offering_another():
            return _read_json(_verified(self.path(update), _ABOUT))

    def restore(self, update: int, part: str, like: Any) -> Any:
        """One part as NumPy arrays, in the structure of `like`."""
        with self._offering_another():
            stored = _read(_verified(self.path(update), part))
        wanted = _by_name(like)
        has, needs = ({name: np.shape(x) for name, x in arrays.items()} for arrays in (stored, wanted))
        if differing := [name for name in needs | has if has.get(name) != needs.get(name)]:
            name = differing[0]
            raise InputError(
                f"{self.path(update) / part} is of another network or optimizer than the run's config.json describes: "
                f"{name} is {has.get(name, 'absent')} in the checkpoint and {needs.get(name, 'absent')} by the config. "
                f"Arrays that differ: {len(differing)}."
            )
        return jax.tree.unflatten(jax.tree.structure(like), [np.asarray(stored[n], x.dtype) for n, x in wanted.items()])

    def keep_only(self, updates: list[int]) -> None:
        """Removes what interrupted saves left behind, and all other checkpoints but the last whole one."""
        others = [update for update in self.updates() if update not in updates]
        if others and not any(map(self._is_whole, sorted(updates, reverse=True))):
            whole = self.newest_whole()
            others = [] if whole is None else [update for update in others if update != whole]
        for update in others:
            self._retire(update)
        for leftover in self.folder.glob(".*.partial-*"):
            shutil.rmtree(leftover)

    def _retire(self, update: int) -> None:
        """Renames a checkpoint for removal, so that a half-removed one is never taken for a whole one."""
        retired = self.folder / f".{update}.partial-removal"
        shutil.rmtree(retired, ignore_errors=True)
        self.path(update).rename(retired)

    def _is_whole(self, update: int) -> bool:
        path = self.path(update)
        try:
            if (path / _CHECKSUMS).exists():
                _verified(path, "")
            else:
                _read_json(_verified(path, _ABOUT))
                for part in {"raw", "ema", *(each.name for each in path.iterdir() if each.is_dir())}:
                    _read(_verified(path, part))
        except Damaged:
            return False
        return True

    @contextlib.contextmanager
    def _offering_another(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            whole = self.newest_whole()
            if whole is None:
                offer = f"No checkpoint in {self.folder} is whole."
            else:
                offer = f"The newest whole checkpoint is of update {whole}: `export --checkpoint {whole}` reads it."
            if names := [self.path(update).name for update in self.updates() if whole is None or update > whole]:
                goal = "For the run to go on without them" if whole is None else "To use it for everything"
                offer += f" {goal}, rename {', '.join(f'{name} to {name}.damaged' for name in names)}."
            raise Damaged(f"{error} {offer}") from None


def _by_name(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def _verified(checkpoint: Path, part: str) -> Path:
    """The path of a part, or of all for "", once its files match their checksums. Version 0.1 wrote none."""
    path = checkpoint / part
    if not path.exists():
        raise Damaged(f"{checkpoint} has no {part}.")
    if (checkpoint / _CHECKSUMS).exists():
        for name, checksum in _read_json(checkpoint / _CHECKSUMS).items():
            if (file := checkpoint / name).is_relative_to(path):
                if not file.is_file():
                    raise Damaged(f"{path} is damaged: {name} is missing.")
                if sha256(file) != checksum:
                    raise Damaged(f"{path} is damaged: {name} does not match its checksum.")
    return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise Damaged(f"{path} is damaged: it is not a JSON object.") from None


def _write(path: Path, arrays: Mapping[str, Any]) -> None:
    # Orbax takes most of a second to import, which a new run's first update need not wait for.
    from rigidformer_jax.training import orbax_files

    orbax_files.write(path, arrays)


def _read(path: Path) -> dict[str, Any]:
    from rigidformer_jax.training import orbax_files

    try:
        return orbax_files.read(path)
    except OSError as error:
        raise Damaged(f"{path} is damaged or cannot be read: {error}.") from None
