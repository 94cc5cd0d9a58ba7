"""Simulates a dataset: the benchmark from the KuBasic meshes, a likeness from our own shapes, or the varied scenes."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS, effective_limit
from rigidformer_jax.data.workers import parallel_map
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines import kubasic, varied
from rigidformer_jax.engines.bullet import import_pybullet
from rigidformer_jax.engines.movi import simulate_scene, variant_named
from rigidformer_jax.engines.primitives import primitive_objs
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import parse_obj
from rigidformer_jax.terminal import notify, with_progress


def simulate_dataset(
    name: str, out: PathLike, *, meshes: PathLike | None, limit_per_split: int | None = None, workers: int | None = None
) -> Path:
    """Adds dataset `name` to the folder `out`, unless it is there already, and returns that folder.

    `meshes` is the folder of KuBasic's meshes, or None for procedural scenes. The limit keeps each split's lowest
    seeds. The result does not depend on the number of workers, which is one a core by default.
    """
    limit, out = effective_limit(limit_per_split), Path(out)
    source, objs, simulate = _plan(name, meshes)
    origin = Origin(source, limit, objs_digest(objs))
    with writing(out, name, origin) as writer:
        if writer is None:
            return out
        import_pybullet()  # If it is missing, say so once and not from every worker.
        writer.add_meshes(kubasic.without_floor({shape: parse_obj(obj) for shape, obj in objs.items()}))
        if source == "simulated":
            for shape, obj in objs.items():
                writer.add_file(kubasic.path_in_dataset(shape), obj)

        seeds = [seed for split_seeds in SEEDS.values() for seed in split_seeds[:limit]]
        notify(f"Simulating {len(seeds)} scenes of {name} ({origin}) into {out}.")
        with contextlib.closing(parallel_map(functools.partial(simulate, objs), seeds, workers=workers)) as scenes:
            by_seed = dict(zip(seeds, with_progress(scenes, "Simulating", total=len(seeds)), strict=True))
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


def objs_digest(objs: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(objs[shape]).digest() for shape in sorted(objs))).hexdigest()
