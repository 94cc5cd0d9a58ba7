"""Finds the dataset that a training config asks for, and gets it if it is not there yet."""

from pathlib import Path
from typing import Literal

from rigidformer_jax.data.dataset import available_splits
from rigidformer_jax.data.sources.hub import UnavailableError, download_dataset
from rigidformer_jax.data.sources.simulation import objs_digest, simulate_dataset
from rigidformer_jax.data.splits import effective_limit
from rigidformer_jax.engines import varied
from rigidformer_jax.engines.kubasic import WHERE_TO_GET
from rigidformer_jax.engines.movi import VARIANTS
from rigidformer_jax.engines.primitives import primitive_objs
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, cache_dir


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
        kind = "official" if source == "hub" else f"procedural-{objs_digest(objs)[:8]}"
        out = cache_dir() / "datasets" / f"{kind}-{limit or 'all'}"
    else:
        out = Path(folder).expanduser()
        if available_splits(out, name):
            return out
        if name not in (*VARIANTS, varied.NAME):
            raise InputError(f"{out} does not hold a dataset {name!r}, and only {', '.join(VARIANTS)} can be fetched.")

    if source == "procedural":
        return simulate_dataset(name, out, meshes=None, limit_per_split=limit)
    try:
        return download_dataset(name, out, limit_per_split=limit)
    except UnavailableError as error:
        raise InputError(f"{error}\n\n{offline_advice(name, limit)}") from None


def offline_advice(name: str, limit_per_split: int | None) -> str:
    limit = f" --limit-per-split {limit_per_split}" if limit_per_split else ""
    prepare = f"rigidformer-jax prepare --dataset {name}{limit}"
    return (
        "Without a download, you can simulate the same scenes from the KuBasic meshes:\n\n"
        f"    {prepare} --source simulate --meshes KUBASIC_FOLDER --out data\n\n"
        f"{WHERE_TO_GET}\n"
        "Or simulate similar scenes from built-in shapes. They are not the benchmark:\n\n"
        f"    {prepare} --source procedural --out data\n\n"
        "Then train with --config.data.dir=data"
    )
