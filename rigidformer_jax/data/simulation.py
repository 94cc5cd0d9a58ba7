"""Simulates a MOVi dataset: the benchmark itself from the KuBasic meshes, or a likeness from our own shapes."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.data.splits import SEEDS, effective_limit
from rigidformer_jax.data.terminal import notify, with_progress
from rigidformer_jax.data.workers import parallel_map
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines import kubasic
from rigidformer_jax.engines.bullet import import_pybullet
from rigidformer_jax.engines.movi import simulate_scene, variant_named
from rigidformer_jax.engines.primitives import primitive_objs
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.mesh import parse_obj


def simulate_dataset(
    name: str, out: PathLike, *, meshes: PathLike | None, limit_per_split: int | None = None, workers: int | None = None
) -> Path:
    """Adds dataset `name` to the folder `out`, unless it is there already, and returns that folder.

    `meshes` is the folder of KuBasic's meshes, or None for procedural scenes. The limit keeps each split's lowest
    seeds. The result does not depend on the number of workers, which is one a core by default.
    """
    variant, limit, out = variant_named(name), effective_limit(limit_per_split), Path(out)
    if meshes is None:
        objs, source = primitive_objs(), "procedural"
        variant = dataclasses.replace(variant, shapes=tuple(shape for shape in variant.shapes if shape in objs))
    else:
        objs, source = kubasic.read_kubasic(Path(meshes)), "simulated"
        if altered := kubasic.altered_shapes(objs):
            source = "altered"
            notify(f"warning: {', '.join(altered)} in {meshes} differ from KuBasic's, so this is not the benchmark.")

    origin = Origin(source, limit, objs_digest(objs))
    with writing(out, name, origin) as writer:
        if writer is None:
            return out
        import_pybullet()  # If it is missing, say so once and not from every worker.
        writer.add_meshes({shape: parse_obj(obj) for shape, obj in objs.items()})
        if source == "simulated":
            for shape, obj in objs.items():
                writer.add_file(f"{kubasic.FOLDER_IN_DATASET}/{shape}/{kubasic.MESH_FILE}", obj)

        seeds = [seed for split_seeds in SEEDS.values() for seed in split_seeds[:limit]]
        notify(f"Simulating {len(seeds)} scenes of {name} ({origin}) into {out}.")
        simulate = functools.partial(simulate_scene, variant, objs)
        with contextlib.closing(parallel_map(simulate, seeds, workers=workers)) as scenes:
            by_seed = {scene.seed: scene for scene in with_progress(scenes, "Simulating", total=len(seeds))}
        for split, split_seeds in SEEDS.items():
            writer.add_recordings(split, [by_seed[seed] for seed in split_seeds[:limit]])
    return out


def objs_digest(objs: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(objs[shape]).digest() for shape in sorted(objs))).hexdigest()
