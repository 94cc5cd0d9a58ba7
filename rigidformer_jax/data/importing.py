"""Makes a dataset from a user's recordings and meshes."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rigidformer_jax.data.dataset import content_digest
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.recording_checks import check_recording, doubt_about_gravity
from rigidformer_jax.data.recording_files import SUFFIXES, read_recording, without_suffix
from rigidformer_jax.data.splits import SEEDS, SPLITS
from rigidformer_jax.data.terminal import notify, with_progress
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines.kubasic import FOLDER_IN_DATASET, MESH_FILE
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import MESH_SUFFIXES, Mesh, read_mesh
from rigidformer_jax.scene.checks import check_shape

_SPLIT_FOLDERS = {"val": "validation", **{split: split for split in SPLITS}}


def import_dataset(
    inputs: Sequence[PathLike],
    out: PathLike,
    *,
    meshes: PathLike | None = None,
    name: str = "imported",
    split: str | None = None,
) -> Path:
    """Adds the recordings in `inputs`, which are files or folders, to the folder `out` as dataset `name`.

    `meshes` is the folder of their meshes; by default, the one that holds the inputs. `split` puts all scenes into one
    split. Without it, `assign_splits` divides them.
    """
    if split not in (None, *SPLITS):
        raise InputError(f"there is no split {split!r}. Choose one of {', '.join(SPLITS)}.")
    given = [Path(item) for item in inputs]
    paths = _find_recordings(given)
    root = Path(os.path.commonpath([os.path.abspath(item if item.is_dir() else item.parent) for item in given]))
    recordings, shapes = _read_all(paths, root if meshes is None else Path(meshes))
    scenes = _named_apart({Path(os.path.relpath(path, root)): recording for path, recording in recordings.items()})
    splits = {split: list(scenes.values())} if split else assign_splits(scenes)

    digests = json.dumps({key: content_digest(members, shapes) for key, members in splits.items()})
    overlap = sum(map(len, splits.values())) > len(scenes)
    origin = Origin("imported", inputs_sha256=hashlib.sha256(digests.encode()).hexdigest(), splits_overlap=overlap)
    with writing(Path(out), name, origin) as writer:
        if writer is not None:
            writer.add_meshes(shapes)
            for key, members in splits.items():
                writer.add_recordings(key, members)
    if overlap:
        notify("warning: there are too few scenes to divide, so every split holds all of them and none is held out.")
    return Path(out)


def assign_splits(scenes: Mapping[Path, Recording]) -> dict[str, list[Recording]]:
    """Divides scenes, given by their relative paths, by the first of these rules that applies.

    1. Folders named after the splits decide.
    2. MOVi scenes keep the benchmark's split, if that leaves no split empty.
    3. The last tenth is for testing and the tenth before it for validation, with at least one scene each.
    4. One or two scenes cannot be divided, so all splits get them.
    """
    recordings = list(scenes.values())
    folders = [next((_SPLIT_FOLDERS[p] for p in path.parent.parts if p in _SPLIT_FOLDERS), None) for path in scenes]
    if any(folders):
        if None in folders:
            stray = list(scenes)[folders.index(None)]
            raise InputError(f"{stray} is in no folder named {', '.join(SPLITS)}, but other recordings are. Move it.")
        pairs = list(zip(folders, recordings, strict=True))
        return {split: [scene for folder, scene in pairs if folder == split] for split in SPLITS if split in folders}

    official = {split: [scene for scene in recordings if scene.seed in seeds] for split, seeds in SEEDS.items()}
    if all(official.values()) and sum(map(len, official.values())) == len(recordings):
        return official
    if len(recordings) < len(SPLITS):
        return dict.fromkeys(SPLITS, recordings)
    held = max(1, len(recordings) // 10)
    return {"train": recordings[: -2 * held], "validation": recordings[-2 * held : -held], "test": recordings[-held:]}


def _find_recordings(inputs: Sequence[Path]) -> list[Path]:
    """Each file once, in the order of the names, with numbers compared by their value."""
    found: dict[Path, Path] = {}
    for item in inputs:
        if not item.exists():
            raise InputError(f"{item}: there is no such file or folder.")
        paths = [path for path in item.rglob("*") if _is_recording(path.relative_to(item))] if item.is_dir() else [item]
        if not paths:
            raise InputError(f"{item} holds no recordings: no *.npz, *metadata.json or *metadata.json.gz.")
        found.update((path.resolve(), path) for path in paths)
    return sorted(found.values(), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), os.path.abspath(path)))


def _is_recording(relative: Path) -> bool:
    # Kubric leaves other JSON files beside metadata.json, and macOS leaves hidden twins of every file.
    endings = tuple(suffix if suffix == ".npz" else f"metadata{suffix}" for suffix in SUFFIXES)
    return relative.name.lower().endswith(endings) and not any(part.startswith(".") for part in relative.parts)


def _read_all(paths: Sequence[Path], mesh_folder: Path) -> tuple[dict[Path, Recording], dict[str, Mesh]]:
    recordings: dict[Path, Recording] = {}
    meshes: dict[str, Mesh] = {}
    doubts = []
    for path in with_progress(paths, "Reading", total=len(paths)):
        recording = recordings[path] = read_recording(path)
        with naming(path):
            for body, shape in enumerate(recording.shape):
                if shape not in meshes:
                    with naming(f"body {body}"):
                        meshes[shape] = _load_shape(mesh_folder, shape)
            check_recording(recording, meshes)
            if recording.frame_rate != (rate := recordings[paths[0]].frame_rate):
                raise InputError(
                    f"its frame rate is {recording.frame_rate}, but that of {paths[0]} is {rate}. "
                    "The model counts time in frames, so a dataset has one rate. Import them as two datasets."
                )
        if doubt := doubt_about_gravity(recording):
            doubts.append(f"{path}: {doubt}")
    if doubts:
        notify(f"warning: {doubts[0]} This applies to {len(doubts)} of {len(paths)} recordings.")
    return recordings, meshes


def _load_shape(folder: Path, shape: str) -> Mesh:
    if not shape or Path(shape).name != shape or shape == "..":
        raise InputError(f"its shape is {shape!r}, but it must be the name of a mesh file, without a folder.")
    suffixes = ("", *MESH_SUFFIXES, *map(str.upper, MESH_SUFFIXES))
    candidates = [folder / f"{shape}{suffix}" for suffix in suffixes]
    candidates += [folder / shape / MESH_FILE, folder / FOLDER_IN_DATASET / shape / MESH_FILE]
    found = [path for path in candidates if os.path.isfile(path)]
    if not found:
        raise InputError(
            f"{folder} has no mesh for its shape {shape!r}: no {shape}.obj, .stl, .ply or .glb, and no "
            f"{shape}/{MESH_FILE}. Name the meshes' folder with --meshes."
        )
    if others := [path for path in found if not path.samefile(found[0])]:
        raise InputError(f"its shape {shape!r} could be {found[0]} or {others[0]}. Keep only one of them there.")
    mesh = read_mesh(found[0])
    with naming(found[0]):
        check_shape(mesh.vertices)
    return mesh


def _named_apart(scenes: dict[Path, Recording]) -> dict[Path, Recording]:
    """Names scenes by their whole relative path if their own names repeat."""
    if len({scene.name for scene in scenes.values()}) == len(scenes):
        return scenes
    taken: dict[str, Path] = {}
    for path in scenes:
        name = Path(os.path.relpath(without_suffix(path))).as_posix()
        if taken.setdefault(name, path) != path:
            raise InputError(f"{taken[name]} and {path} would both be the scene {name}. Rename or leave out one.")
    return {path: replace(scenes[path], name=name) for name, path in taken.items()}
