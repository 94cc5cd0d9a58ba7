"""`manifest.json`: which datasets a folder holds, where they came from, and the checksum of every file.

It is the official release's manifest with a few more keys, all optional, so that the official one reads as it is.
"""

import dataclasses
import fnmatch
import json
import os
import re
from pathlib import Path
from typing import Any

from rigidformer_jax.data.splits import SPLITS
from rigidformer_jax.engines.kubasic import FOLDER_IN_DATASET
from rigidformer_jax.engines.movi import VARIANTS
from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import sha256

# In version 2, a dataset's velocities, forces and environment count. A folder gets it only with such a dataset.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SHARED_MESH_TABLE = "data/meshes/meshes.parquet"

SCOPES = {
    "official": "the official scenes",
    "simulated": "simulated from the official meshes",
    "altered": "simulated from other meshes than the official ones, not the benchmark",
    "procedural": "procedural, not the benchmark",
    "imported": "imported, not the benchmark",
}


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a dataset was made from. Equal origins mean equal content."""

    source: str  # a key of SCOPES
    limit_per_split: int | None = None
    inputs_sha256: str | None = None  # of the meshes it was simulated from, or of all that was imported
    splits_overlap: bool = False

    @property
    def is_benchmark(self) -> bool:
        return self.source in ("official", "simulated")

    def __str__(self) -> str:
        limit = f"; limit per split {self.limit_per_split}" if self.limit_per_split else ""
        return SCOPES[self.source] + limit


@dataclasses.dataclass(frozen=True)
class Manifest:
    folder: Path
    configs: dict[str, dict[str, Any]]
    files: dict[str, dict[str, Any]]
    other_keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # kept when the manifest is written again

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """The manifest of `folder`, or an empty one if it has none."""
        path = folder / MANIFEST
        if not os.path.lexists(path):
            return cls(folder, {}, {})
        try:
            content = json.loads(path.read_bytes())
            with naming(path):
                check_format_version(content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
            manifest = cls(folder, dict(content.pop("configs")), dict(content.pop("files")), content)
            manifest._check()
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or not a dataset's manifest ({error!r}).") from None
        return manifest

    def _check(self) -> None:
        for relative, entry in self.files.items():
            if Path(relative).is_absolute() or ".." in Path(relative).parts:
                raise ValueError(f"{relative} lies outside the folder")
            if not re.fullmatch("[0-9a-f]{64}", entry["sha256"]):
                raise ValueError(f"{relative} has no valid checksum")
        for name in self.configs:
            if self.origin(name).source not in SCOPES or not isinstance(self.mesh_table(name), str):
                raise ValueError(f"the entry of {name} is not valid")

    def to_json(self) -> str:
        version = FORMAT_VERSION if any(map(self.is_detailed, self.configs)) else 1
        own = {"format_version": version, "configs": self.configs, "files": self.files}
        return json.dumps(self.other_keys | own, indent=1)

    def is_detailed(self, name: str) -> bool:
        """Whether `name` was imported from recordings that state more than a reader of version 1 takes."""
        return bool(self.configs[name].get("detailed"))

    def origin(self, name: str) -> Origin:
        entry = self.configs[name]
        if "origin" in entry:
            return Origin(**entry["origin"])
        return Origin("official" if name in VARIANTS and "split_file" in entry else "imported")

    def mesh_table(self, name: str) -> str:
        return self.configs[name].get("mesh_table", SHARED_MESH_TABLE)

    def has_only_mesh_files(self, name: str) -> bool:
        """Whether `name` was downloaded by hand as the author advises: with the OBJ files, but not their table."""
        return "origin" not in self.configs[name] and not (self.folder / self.mesh_table(name)).exists()

    def mesh_files(self, name: str) -> list[str]:
        """Those that the dataset's meshes are read from."""
        if self.has_only_mesh_files(name):
            return [path for path in self.files if path.startswith(f"{FOLDER_IN_DATASET}/")]
        return [self.mesh_table(name)]

    def listed_files(self, name: str, split: str) -> list[str]:
        return sorted(path for path in self.files if fnmatch.fnmatchcase(path, f"data/{name}/{split}-*.parquet"))

    def scene_files(self, name: str, split: str) -> list[str]:
        """The files to read. A download by hand may leave some out; of a dataset written here, none may be missing."""
        listed = self.listed_files(name, split) if name in self.configs else []
        return [path for path in listed if "origin" in self.configs[name] or (self.folder / path).exists()]

    def splits(self, name: str) -> tuple[str, ...]:
        return tuple(split for split in SPLITS if self.scene_files(name, split))

    def datasets(self) -> list[str]:
        return [name for name in self.configs if self.splits(name)]

    def describe(self, name: str) -> str:
        """One line on a dataset that was just written."""
        entry = self.configs[name]
        counts = ", ".join(f"{facts['scenes']} {split}" for split, facts in entry["splits"].items())
        subset = "; a subset" if entry.get("subset") else ""
        return f"{self.folder} holds {name} ({SCOPES[self.origin(name).source]}{subset}). Scenes: {counts}."

    def checksum(self, relative: str) -> str:
        if relative not in self.files:
            raise InputError(f"{self.folder / MANIFEST} has no checksum for {relative}.")
        return self.files[relative]["sha256"]

    def verified(self, relative: str) -> Path:
        """The path of a file that is there and has the right checksum."""
        path, checksum = self.folder / relative, self.checksum(relative)
        if not path.is_file():
            raise InputError(f"{path} is missing. Run the `prepare` or `import` command again to restore it.")
        if sha256(path) != checksum:
            raise InputError(
                f"{path} is corrupt: its SHA-256 is not the one in {MANIFEST}. "
                "Move it elsewhere, and run the `prepare` or `import` command again to restore it."
            )
        return path
