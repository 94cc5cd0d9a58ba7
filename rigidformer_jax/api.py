"""Finds weights by file, run folder or name."""

import dataclasses
from pathlib import Path
from typing import Literal

from rigidformer_jax.backend import Precision, resolve
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike
from rigidformer_jax.networks.model import Model, NetworkName
from rigidformer_jax.networks.weights import load_weights

BUNDLED = ("small", "compact", "hybrid", "completion")
OFFICIAL = ("movi_a", "movi_b", "movi_sphere")


def load(
    source: PathLike,
    *,
    precision: Precision = "high",
    weights: Literal["ema", "raw"] | None = None,
    network: NetworkName = None,
) -> Model:
    """Loads weights.

    Args:
        source: a `.safetensors` or `.pth` file, a run folder, or a name of `BUNDLED` or `OFFICIAL`.
        precision: of the matrix multiplications: "highest", "high" or "bfloat16".
        weights: chooses from a source that holds both kinds. A run folder gives the EMA of its result by default.
        network: your own class, or its "module:name". Weights of such a class need it, since loading never imports
            what a file names. Other weights load into a subclass that has the same tensors.

    Returns:
        The model, on JAX's default device.

    Raises:
        InputError: if the source is missing or damaged.
    """
    resolve(precision)
    if weights not in (None, "ema", "raw"):
        raise InputError(f"weights is {weights!r}, but it must be 'ema' or 'raw'.")
    return dataclasses.replace(_find(source, weights, network), precision=precision)


def _find(source: PathLike, weights: Literal["ema", "raw"] | None, network: NetworkName) -> Model:
    # A name wins over a folder of that name, which `./movi_a` still reaches.
    if source in BUNDLED:
        source = Path(__file__).parent / "bundled" / f"{source}.safetensors"
    if source in OFFICIAL:
        from rigidformer_jax.data.sources.hub import fetch_weights

        source = fetch_weights(str(source))
    path = Path(source)
    if path.is_dir():
        from rigidformer_jax.training.run_folder import read_model

        return read_model(path, weights or "ema", network=network)
    if not path.exists():
        raise InputError(f"{source}: no such file or run folder, and not one of {', '.join(BUNDLED + OFFICIAL)}.")
    if path.suffix in (".pth", ".pt"):
        from porting.convert import load_converted

        return load_converted(path, weights, network)
    if weights is not None:
        raise InputError(f"{source} holds one set of weights, so there is no choice of {weights!r}.")
    return load_weights(path, network)
