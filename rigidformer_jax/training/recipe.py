"""Turns a config into the parts that decide what is learned."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.steps import StepSampler, StepSettings
from rigidformer_jax.data.windows import WindowSampler, WindowSettings
from rigidformer_jax.errors import InputError
from rigidformer_jax.model.precision import resolve
from rigidformer_jax.model.trained import read_settings
from rigidformer_jax.training.capacities import Sampler
from rigidformer_jax.training.loss import anchor_losses, robust_losses
from rigidformer_jax.training.optimizer import AdamWRecipe, MuonRecipe
from rigidformer_jax.training.update import Metrics, Optimizer, Trainer


class _Recipe(NamedTuple):
    settings: Callable[..., Any]  # reads the `windows` section
    sampler: Callable[..., Sampler]
    losses: Callable[..., Metrics]
    optimizer: Callable[..., Optimizer]  # reads the `optimizer` section


_RECIPES = {
    "released": _Recipe(WindowSettings, WindowSampler, anchor_losses, AdamWRecipe),
    "compact": _Recipe(StepSettings, StepSampler, robust_losses, MuonRecipe),
}

# The least and the greatest value of each setting that has a range.
_RANGES = {
    "seed": (0, 2**31 - 1),
    "training.batch_size": (1, 2**20),
    "training.epochs": (1, 2**31),
    "training.updates_per_epoch": (0, 2**31),
    "training.capacities": (1, 3),
    "training.dropout": (0, 0.99),
    "training.ema_decay": (0, 1),
    "optimizer.learning_rate": (0, float("inf")),
    "optimizer.weight_decay": (0, float("inf")),
    "optimizer.clip_norm": (1e-30, float("inf")),
}


def check_config(config: ConfigDict) -> None:
    """Finds bad values before any data is fetched."""
    values = flatten_dict(config.to_dict(), sep=".")
    for key, (least, greatest) in _RANGES.items():
        if key in values and not least <= values[key] <= greatest:
            raise InputError(f"{key} is {values[key]}, but it must lie between {least:g} and {greatest:g}.")
    read_settings(config.model.to_dict())
    resolve(config.training.precision)
    _RECIPES[config.model.kind].settings(**config.windows)


def make_trainer(config: ConfigDict, model: dict[str, Any], *, updates_per_epoch: int) -> Trainer:
    """The update that `config` asks for, for a network with the settings `model`."""
    kind, network_config = read_settings(model)
    training, recipe = config.training, _RECIPES[kind.kind]
    return Trainer(
        kind=kind,
        network_config=network_config,
        losses=recipe.losses,
        optimizer=recipe.optimizer(**config.optimizer, epochs=training.epochs, updates_per_epoch=updates_per_epoch),
        ema_decay=training.ema_decay,
        precision=resolve(training.precision),
        dropout_rate=training.get("dropout", 0.0),
        seed=config.seed,
    )


def make_sampler(config: ConfigDict, datasets: Sequence[Dataset]) -> Sampler:
    recipe = _RECIPES[config.model.kind]
    settings = recipe.settings(**config.windows)
    return recipe.sampler(datasets, settings, batch_size=config.training.batch_size, seed=config.seed)
