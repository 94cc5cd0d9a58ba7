"""Adds a dataset to a folder that may hold others.

No file is ever overwritten except the manifest, which is replaced last and in one step. So an interruption leaves the
folder's datasets as they were, and the new one absent.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from rigidformer_jax.data.manifest import MANIFEST, SHARED_MESH_TABLE, Manifest, Origin
from rigidformer_jax.data.splits import SEEDS, SPLITS
from rigidformer_jax.data.tables import is_detailed, mesh_table, read_meshes, scene_table, write_table
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import cache_dir, file_lock, sha256
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.terminal import notify

SCENES_PER_FILE = 240

# A notice is written beside each dataset, so that its credit and licence stay with its files.
_SCENES = """\
The scenes are MOVi-Sphere, MOVi-A or MOVi-B as made for HopNet by Wei and Fink (2025) with Kubric
(Greff et al., 2022): https://doi.org/10.5281/zenodo.15800434
Licence: CC BY 4.0, https://creativecommons.org/licenses/by/4.0/
"""
_MESHES = """\
The meshes (assets/kubasic, and the mesh table made from them) are the KuBasic assets of Kubric
(Greff et al., 2022): https://github.com/google-research/kubric
Licence: CC BY-SA 4.0, https://creativecommons.org/licenses/by-sa/4.0/
"""
_RECIPE = "The scenes follow the recipe of HopNet (Wei and Fink, 2025) and Kubric (Greff et al., 2022).\n"
_NOTICES = {
    "official": f"From the RigidFormer release, frankzydou/RigidFormer-MOVi on Hugging Face.\n\n{_SCENES}\n{_MESHES}",
    "simulated": f"Simulated again by rigidformer-jax, with the bodies in creation order.\n\n{_SCENES}\n{_MESHES}",
    "altered": f"Simulated by rigidformer-jax. This is not the MOVi benchmark.\n{_RECIPE}\n"
    f"Some meshes are the user's own, under their own terms. For those that come from KuBasic:\n{_MESHES}",
    "procedural": f"Simulated by rigidformer-jax from its own shapes (MIT licence). This is not the MOVi benchmark.\n"
    f"{_RECIPE}",
    "imported": "Imported by rigidformer-jax. The recordings and meshes keep the terms they came with.\n"
    f"\nIf they come from HopNet or KuBasic, these apply:\n\n{_SCENES}\n{_MESHES}",
}


class DatasetWriter:
    """Collects a dataset's files in a scratch folder. `writing` makes one."""

    def __init__(self, manifest: Manifest, name: str, origin: Origin, scratch: Path) -> None:
        self._manifest, self._name, self._origin, self._scratch = manifest, name, origin, scratch
        self._files: dict[str, dict[str, Any]] = {}
        self._splits: dict[str, dict[str, int]] = {}
        self._mesh_table = SHARED_MESH_TABLE
        self._is_detailed = False

    def add_meshes(self, meshes: Mapping[str, Mesh]) -> None:
        """Call this before any slow work, since it refuses meshes that conflict with the folder's."""
        manifest = self._manifest
        if SHARED_MESH_TABLE in manifest.files:
            is_there = (manifest.folder / SHARED_MESH_TABLE).exists()
            shared = read_meshes(manifest.verified(SHARED_MESH_TABLE)) if is_there else {}
            if differing := [name for name in meshes if name in shared and shared[name].digest != meshes[name].digest]:
                raise InputError(
                    f"{manifest.folder} already holds other meshes under the names {', '.join(differing)}. "
                    f"Choose another folder for {self._name} ({self._origin})."
                )
            if meshes.keys() <= shared.keys():
                return
            # Other datasets rely on the shared table's checksum, so further shapes get a table of their own.
            self._mesh_table = f"data/{self._name}/meshes.parquet"
        write_table(mesh_table(meshes), self._stage(self._mesh_table, rows=len(meshes)))

    def add_recordings(self, split: str, recordings: Sequence[Recording]) -> None:
        self._is_detailed |= self._origin.source == "imported" and any(map(is_detailed, recordings))
        starts = range(0, len(recordings), SCENES_PER_FILE)
        self.add_scenes(split, [scene_table(recordings[start : start + SCENES_PER_FILE], split) for start in starts])

    def add_scenes(self, split: str, shards: Sequence[pa.Table | Path]) -> None:
        """Adds a split's tables. A file is copied as it is, and so keeps its checksum."""
        counts = self._splits[split] = {"scenes": 0, "objects": 0, "recovered_objects": 0}
        for index, shard in enumerate(shards):
            table = pq.ParquetFile(shard).read(["recovered"]) if isinstance(shard, Path) else shard
            relative = f"data/{self._name}/{split}-{index:05d}-of-{len(shards):05d}.parquet"
            path = self._stage(relative, scenes=len(table))
            if isinstance(shard, Path):
                shutil.copyfile(shard, path)
            else:
                write_table(shard, path)
            recovered = [flag for scene in table["recovered"].to_pylist() for flag in scene]
            counts["scenes"] += len(table)
            counts["objects"] += len(recovered)
            counts["recovered_objects"] += sum(recovered)

    def add_file(self, relative: str, content: bytes) -> None:
        self._stage(relative).write_bytes(content)

    def _stage(self, relative: str, **facts: int) -> Path:
        self._files[relative] = dict(facts)
        path = self._scratch / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _commit(self) -> None:
        old, own = self._manifest, f"data/{self._name}/"
        self.add_file(f"{own}LICENSE.txt", _NOTICES[self._origin.source].encode())
        files = {relative: entry for relative, entry in old.files.items() if not relative.startswith(own)}
        to_move = []
        for relative, facts in self._files.items():
            files[relative] = {"sha256": sha256(self._scratch / relative), **facts}
            target = old.folder / relative
            if not os.path.lexists(target):
                to_move.append(relative)
            elif relative.startswith(own) and relative in old.files:
                # The same dataset is being completed. Another version of pyarrow writes it with other bytes.
                old.verified(relative)
                files[relative] = old.files[relative]
            elif not target.is_file() or sha256(target) != files[relative]["sha256"]:
                raise InputError(f"{target} already exists and is never overwritten. Choose another folder.")

        entry: dict[str, Any] = {
            "origin": dataclasses.asdict(self._origin),
            "mesh_table": self._mesh_table,
            "splits": self._splits,
        }
        if self._is_detailed:
            entry["detailed"] = True
        if self._origin.source != "imported":
            entry["subset"] = any(self._splits.get(split, {}).get("scenes") != len(SEEDS[split]) for split in SPLITS)
        entry = old.configs.get(self._name, {}) | entry
        new = dataclasses.replace(old, configs=old.configs | {self._name: entry}, files=files)
        (self._scratch / MANIFEST).write_text(new.to_json())
        for relative in [*to_move, MANIFEST]:
            (old.folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (self._scratch / relative).replace(old.folder / relative)


@contextlib.contextmanager
def writing(folder: Path, name: str, origin: Origin) -> Iterator[DatasetWriter | None]:
    """Yields a writer whose files join `folder` if the block succeeds, or None if the dataset is already there."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name in ("meshes", "point_clouds"):
        raise InputError(f"{name!r} cannot name a dataset. Use letters, digits, '_' and '-', but not a table's name.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a dataset needs a folder.")
    with _locked(folder):
        manifest = Manifest.read(folder)
        if _is_complete(manifest, name, origin):
            yield None
            return
        # Files are renamed into place, which needs one file system. A failure should leave no new folder behind.
        nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=f".{name}.partial-", dir=nearest) as scratch:
            writer = DatasetWriter(manifest, name, origin, Path(scratch))
            yield writer
            writer._commit()


def _is_complete(manifest: Manifest, name: str, origin: Origin) -> bool:
    if not manifest.splits(name):
        return False
    held = manifest.origin(name)
    if held != origin:
        difference = "made from other files" if str(held) == str(origin) else f"not what was asked for ({origin})"
        raise InputError(
            f"{manifest.folder} already holds {name} ({held}), which is {difference}. "
            "It is never overwritten: choose another folder."
        )
    needed = [*manifest.mesh_files(name), *(path for split in SPLITS for path in manifest.listed_files(name, split))]
    present = [manifest.verified(relative) for relative in needed if (manifest.folder / relative).exists()]
    return len(present) == len(needed)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lets one process at a time write a folder. The lock is in the cache, so that it leaves no trace in the folder."""
    path = cache_dir() / "locks" / f"{hashlib.sha256(bytes(folder.resolve())).hexdigest()}.lock"
    lock = file_lock(path)
    try:
        held = lock.acquire(timeout=1)
    except filelock.Timeout:
        notify(f"Waiting for another process that is writing to {folder}, and holds {lock.lock_file}.")
        held = lock.acquire()
    with held:
        yield
