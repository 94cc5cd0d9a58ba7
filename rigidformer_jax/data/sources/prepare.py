"""Gets a dataset into a folder: finds it there, downloads it, or simulates it from KuBasic's meshes or our own."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from rigidformer_jax.data.dataset import available_splits
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.sources.hub import UnavailableError, download_dataset
from rigidformer_jax.data.splits import SEEDS, effective_limit
from rigidformer_jax.data.views.stored import author_files
from rigidformer_jax.data.workers import parallel_map
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines import kubasic, varied
from rigidformer_jax.engines.bullet import import_pybullet
from rigidformer_jax.engines.movi import VARIANTS, simulate_scene, variant_named
from rigidformer_jax.engines.primitives import primitive_objs
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, cache_dir
from rigidformer_jax.geometry.mesh import parse_obj
from rigidformer_jax.terminal import notify


def find_or_fetch(
    name: str, *, source: Literal["hub", "procedural"], folder: PathLike | None, limit_per_split: int | None
) -> Path:
    """A folder that holds dataset `name`: `folder`, or for None one in the user's cache.

    A dataset already in `folder` is used as it is, whatever its source and size. Several processes may call at once.
    """
    if source not in ("hub", "procedural"):
        raise InputError(f"the data source must be 'hub' or 'procedural', not {source!r}.")
    limit = effective_limit(limit_per_split)
    if name == varied.NAME:
        source = "procedural"
    if folder is None:
        # The digest gives changed shapes a new folder, where they cannot conflict with an old cache.
        objs = varied.varied_objs() if name == varied.NAME else primitive_objs()
        kind = "official" if source == "hub" else f"procedural-{_objs_digest(objs)[:8]}"
        out = cache_dir() / "datasets" / f"{kind}-{limit or 'all'}"
    else:
        out = Path(folder).expanduser()
        if available_splits(out, name):
            return out
        if name not in (*VARIANTS, varied.NAME):
            raise InputError(f"{out} does not hold a dataset {name!r}, and only {', '.join(VARIANTS)} can be fetched.")

    if source == "procedural":
        return simulate_dataset(name, out, meshes=None, limit_per_split=limit)
    return download_or_advise(name, out, limit)


def download_or_advise(name: str, out: Path, limit: int | None, *, local_files_only: bool = False) -> Path:
    try:
        return download_dataset(name, out, limit_per_split=limit, local_files_only=local_files_only)
    except UnavailableError as error:
        prepare = f"rigidformer-jax prepare --dataset {name}" + (f" --limit-per-split {limit}" if limit else "")
        raise InputError(
            f"{error}\n\nWithout a download, you can simulate the same scenes from the KuBasic meshes:\n\n"
            f"    {prepare} --source simulate --meshes KUBASIC_FOLDER --out data\n\n{kubasic.WHERE_TO_GET}\n"
            "Or simulate similar scenes from built-in shapes. They are not the benchmark:\n\n"
            f"    {prepare} --source procedural --out data\n\nThen train with --config.data.dir=data"
        ) from None


def simulate_dataset(
    name: str, out: PathLike, *, meshes: PathLike | None, limit_per_split: int | None = None, workers: int | None = None
) -> Path:
    """Adds dataset `name` to the folder `out`, unless it is there already, and returns that folder.

    `meshes` is the folder of KuBasic's meshes, or None for procedural scenes. The limit keeps each split's lowest
    seeds. The result does not depend on the number of workers, by default one for each core.
    """
    limit, out = effective_limit(limit_per_split), Path(out)
    source, objs, simulate = _plan(name, meshes)
    origin = Origin(source, limit, _objs_digest(objs))
    with writing(out, name, origin) as writer:
        if writer is None:
            return out
        import_pybullet()  # If it is missing, say so once and not from every worker.
        writer.add_meshes(kubasic.without_floor({shape: parse_obj(obj) for shape, obj in objs.items()}))
        if source == "simulated":
            for shape, obj in objs.items():
                writer.add_file(kubasic.path_in_dataset(shape), obj)
            for relative, content in author_files(name, Path(str(meshes))).items():
                writer.add_file(relative, content)

        seeds = [seed for split_seeds in SEEDS.values() for seed in split_seeds[:limit]]
        notify(f"Simulating {len(seeds)} scenes of {name} ({origin}) into {out}.")
        scenes = parallel_map(functools.partial(simulate, objs), seeds, description="Simulating", workers=workers)
        by_seed = dict(zip(seeds, scenes, strict=True))
        for split, split_seeds in SEEDS.items():
            writer.add_recordings(split, [by_seed[seed] for seed in split_seeds[:limit]])
    return out


def _plan(name: str, meshes: PathLike | None) -> tuple[str, dict[str, bytes], Callable[..., Recording]]:
    """What the manifest will call the source, the shapes, and the function of shapes and seed that gives a scene."""
    if name == varied.NAME:
        if meshes is not None:
            raise InputError(f"{name} has its own shapes. Use --source procedural.")
        return "procedural", varied.varied_objs(), varied.simulate_varied
    variant = variant_named(name)
    if meshes is None:
        objs, source = primitive_objs(), "procedural"
        variant = dataclasses.replace(variant, shapes=tuple(shape for shape in variant.shapes if shape in objs))
    else:
        objs, source = kubasic.read_kubasic(Path(meshes)), "simulated"
        if altered := kubasic.altered_shapes(objs):
            source = "altered"
            notify(f"warning: {', '.join(altered)} in {meshes} differ from KuBasic's, so this is not the benchmark.")
    return source, objs, functools.partial(simulate_scene, variant)


def _objs_digest(objs: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(objs[shape]).digest() for shape in sorted(objs))).hexdigest()
