"""Makes a dataset from a user's recordings and meshes."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rigidformer_jax.data.dataset import content_digest, open_dataset
from rigidformer_jax.data.importing.checks import check_recording
from rigidformer_jax.data.importing.csv_recordings import CSV_SUFFIXES, SETUP, find_setup, read_take
from rigidformer_jax.data.importing.readers import SUFFIXES, read_kubric, read_recording, without_suffix
from rigidformer_jax.data.importing.resampling import usual_rate
from rigidformer_jax.data.importing.velocities import with_both_velocities
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS, SPLITS
from rigidformer_jax.data.tables import is_detailed
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines.kubasic import MESH_FILE, path_in_dataset
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import MESH_SUFFIXES, Mesh, read_mesh
from rigidformer_jax.scene.checks import check_shape
from rigidformer_jax.terminal import notify, with_progress

_SPLIT_FOLDERS = {"val": "validation", **{split: split for split in SPLITS}}


def import_dataset(
    inputs: Sequence[PathLike],
    out: PathLike,
    *,
    meshes: PathLike | None = None,
    name: str = "imported",
    split: str | None = None,
    quaternions: str | None = None,
    setup: PathLike | None = None,
    frame_rate: float | None = None,
) -> Path:
    """Adds the recordings in `inputs`, which are files or folders, to the folder `out` as dataset `name`.

    Args:
        meshes: the folder of their meshes; by default, the one that holds the inputs.
        split: puts all scenes into one split. Without it, `assign_splits` divides them.
        quaternions: their order, "wxyz" or "xyzw", in files that do not name it. Arrays have "wxyz" by default.
        setup: describes the bodies and the world of CSV files; by default, the `setup.json` nearest to each.
        frame_rate: in Hz, to which CSV files are resampled; by default, the one at which most was recorded.

    Returns:
        `out`.
    """
    if split not in (None, *SPLITS):
        raise InputError(f"there is no split {split!r}. Choose one of {', '.join(SPLITS)}.")
    if quaternions not in (None, "wxyz", "xyzw"):
        raise InputError(f"the order of quaternions is wxyz or xyzw, not {quaternions!r}.")
    if frame_rate is not None and not 0 < frame_rate < 2**31:
        raise InputError(f"the frame rate is {frame_rate:g}, but it must be positive and below 2^31.")
    given = [Path(item) for item in inputs]
    root = Path(os.path.commonpath([os.path.abspath(item if item.is_dir() else item.parent) for item in given]))
    mesh_of = functools.cache(functools.partial(_load_shape, root if meshes is None else Path(meshes)))
    setup_of = functools.partial(find_setup, root=root) if setup is None else lambda _: Path(setup)
    paths = _find_recordings(given, setup_of)
    recordings, shapes = _read_all(paths, mesh_of, setup_of, quaternions, frame_rate)
    scenes = _uniquely_named({Path(os.path.relpath(path, root)): recording for path, recording in recordings.items()})
    # A file name need not be UTF-8, but a table's text must.
    scenes = {path: replace(s, name=s.name.encode(errors="backslashreplace").decode()) for path, s in scenes.items()}
    splits = {split: list(scenes.values())} if split else assign_splits(scenes)

    detailed = any(map(is_detailed, scenes.values()))
    digests = json.dumps({key: content_digest(members, shapes, detailed=detailed) for key, members in splits.items()})
    overlap = sum(map(len, splits.values())) > len(scenes)
    origin = Origin("imported", inputs_sha256=hashlib.sha256(digests.encode()).hexdigest(), splits_overlap=overlap)
    with writing(Path(out), name, origin) as writer:
        if writer is None:
            _check_same_environments(splits, out, name)
        else:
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


def _check_same_environments(splits: Mapping[str, Sequence[Recording]], out: PathLike, name: str) -> None:
    """The digest of the inputs may leave gravity out, and then cannot tell that a repeated import states another."""
    for split, members in splits.items():
        for held, given in zip(open_dataset(out, name, split=split).recordings, members, strict=True):
            if held.environment != given.environment:
                raise InputError(
                    f"{out} already holds {name}, whose scene {held.name} has {held.environment}, not "
                    f"{given.environment}. It is never overwritten: choose another folder or --dataset."
                )


def _find_recordings(inputs: Sequence[Path], setup_of: Callable[[Path], Path | None]) -> list[Path]:
    """Each file once, in the order of the names, with numbers compared by their value."""
    found: dict[Path, Path] = {}
    for item in inputs:
        if not item.exists():
            raise InputError(f"{item}: there is no such file or folder.")
        paths = [path for path in item.rglob("*") if _is_recording(path.relative_to(item))] if item.is_dir() else [item]
        if not paths:
            raise InputError(f"{item} holds no recordings: no *.npz, *.csv, *.tsv, *metadata.json or its .gz.")
        # Beside other recordings, a CSV that nothing describes is more likely an index or their source.
        if not all(map(_is_csv, paths)) and (others := {p for p in paths if _is_csv(p) and setup_of(p) is None}):
            notify(f"warning: CSV files without a {SETUP}, such as {min(others)}, are not imported.")
            paths = [path for path in paths if path not in others]
        found.update((path.resolve(), path) for path in paths)
    return sorted(found.values(), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), os.path.abspath(path)))


def _is_recording(relative: Path) -> bool:
    # Kubric leaves other JSON files beside metadata.json, and macOS leaves hidden copies of every file.
    endings = (".npz", ".csv", ".tsv", "metadata.json", "metadata.json.gz")
    return relative.name.lower().endswith(endings) and not any(part.startswith(".") for part in relative.parts)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() in CSV_SUFFIXES


def _read(path: Path, mesh_of: Callable[[str], Mesh], order: str) -> Recording:
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{path}: a recording's name must end in one of {', '.join(SUFFIXES + CSV_SUFFIXES)}.")
    recording = read_recording(path) if path.suffix.lower() == ".npz" else read_kubric(path, mesh_of)
    return replace(recording, quaternions=np.take(recording.quaternions, [order.index(c) for c in "wxyz"], axis=-1))


def _read_all(
    paths: Sequence[Path],
    mesh_of: Callable[[str], Mesh],
    setup_of: Callable[[Path], Path | None],
    order: str | None,
    frame_rate: float | None,
) -> tuple[dict[Path, Recording], dict[str, Mesh]]:
    """The checked recordings, all at one rate, and their meshes."""
    arrays, takes = {}, {}
    for path in with_progress(paths, "Reading"):
        if _is_csv(path):
            takes[path] = read_take(path, setup_of(path), quaternions=order, frame_rate=frame_rate)
        else:
            arrays[path] = _read(path, mesh_of, order or "wxyz")
    source = "--frame-rate" if frame_rate else f"that of {next(iter(arrays), '')}"
    if frame_rate is None:
        bodies = [samples for take in takes.values() for samples in take.bodies]
        frame_rate = next(iter(arrays.values())).frame_rate if arrays else usual_rate(bodies)

    recordings: dict[Path, Recording] = {}
    meshes: dict[str, Mesh] = {}
    warnings = []
    for path in with_progress([*arrays, *takes], "Checking"):
        recording = takes[path].recording(frame_rate) if path in takes else arrays[path]
        with naming(path):
            for body, shape in enumerate(recording.shape):
                with naming(f"body {body}"):
                    meshes[shape] = mesh_of(shape)
            if warning := (takes[path].check if path in takes else check_recording)(recording, meshes):
                warnings.append(f"{path}: {warning}")
            if recording.frame_rate != frame_rate:
                raise InputError(
                    f"its frame rate is {recording.frame_rate}, but {source} is {frame_rate}. "
                    "A dataset has one rate, and only CSV files are resampled. Import it as another dataset."
                )
            recordings[path] = with_both_velocities(recording, meshes)
    if warnings:
        notify(f"warning: {warnings[0]} This applies to {len(warnings)} of {len(paths)} recordings.")
    return {path: recordings[path] for path in paths}, meshes


def _load_shape(folder: Path, shape: str) -> Mesh:
    if not shape or Path(shape).name != shape or shape == "..":
        raise InputError(f"its shape is {shape!r}, but it must be the name of a mesh file, without a folder.")
    suffixes = ("", *MESH_SUFFIXES, *map(str.upper, MESH_SUFFIXES))
    candidates = [folder / f"{shape}{suffix}" for suffix in suffixes]
    candidates += [folder / shape / MESH_FILE, folder / path_in_dataset(shape)]
    found = [path for path in candidates if os.path.isfile(path)]
    if not found:
        raise InputError(
            f"{folder} has no mesh for its shape {shape!r}: no {shape}.obj, .stl, .ply or .glb, and no "
            f"{shape}/{MESH_FILE}. Name the meshes' folder with --meshes."
        )
    if others := [path for path in found if not path.samefile(found[0])]:
        raise InputError(f"its shape {shape!r} could be {found[0]} or {others[0]}. Move one of them elsewhere.")
    mesh = read_mesh(found[0])
    with naming(found[0]):
        check_shape(mesh.vertices)
    return mesh


def _uniquely_named(scenes: dict[Path, Recording]) -> dict[Path, Recording]:
    """Names scenes by their whole relative path if their own names repeat."""
    if len({scene.name for scene in scenes.values()}) == len(scenes):
        return scenes
    taken: dict[str, Path] = {}
    for path in scenes:
        name = Path(os.path.relpath(without_suffix(path))).as_posix()
        if taken.setdefault(name, path) != path:
            raise InputError(f"{taken[name]} and {path} would both be the scene {name}. Rename or leave out one.")
    return {path: replace(scenes[path], name=name) for name, path in taken.items()}
