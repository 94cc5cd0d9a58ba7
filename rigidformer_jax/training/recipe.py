"""Turns a config into the parts that decide what is learned. Each is chosen by a key, whatever the network."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rigidformer_jax.backend import resolve
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.packing import PACKERS, Packer
from rigidformer_jax.data.sampling.samplers import ImpactSampler, ImpactSettings, UniformSampler, UniformSettings
from rigidformer_jax.data.sampling.tracks import Sampler, Tracks
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.model import NETWORKS, read_settings
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.training.optimizer import AdamWRecipe, MuonRecipe, Scaled, Standard
from rigidformer_jax.training.run_writer import RunSettings
from rigidformer_jax.training.update import Trainer, distance_losses, huber_losses

CHOICES: Mapping[str, Mapping[str, Any]] = {
    "model.kind": NETWORKS,
    "parametrisation": {"standard": Standard, "scaled": Scaled},
    "windows.sampler": {"uniform": (UniformSettings, UniformSampler), "impacts": (ImpactSettings, ImpactSampler)},
    "loss": {
        "huber": huber_losses,
        "distance": distance_losses,
        "distance_and_square": functools.partial(distance_losses, squared=0.5),
    },
    "optimizer.factory": {"adamw": AdamWRecipe, "muon": MuonRecipe},
}

# Each of these decides which other keys its section has.
SECTION_CHOICES = ("model.kind", "windows.sampler", "optimizer.factory")
_COMMON_KEYS = (
    *("name", "seed", "init_from", *CHOICES),
    *(f"data.{name}" for name in ("name", "dir", "source", "limit")),
    *(f"training.{name}" for name in ("batch_size", "epochs", "updates_per_epoch", "teacher_forcing")),
    *(f"training.{name}" for name in ("freeze_statistics", "precision", "dropout", "ema_decay", "capacities")),
)

# No number is negative or infinite. These have a narrower range.
_FRACTION = (0, 1)
_RANGES = {
    "seed": (0, 2**31 - 1),
    "windows.frames": (3, math.inf),
    **{f"windows.{name}_probability": _FRACTION for name in ("rotation", "permutation")},
    **{f"windows.{name}_share": _FRACTION for name in ("disturbed", "late", "rolled")},
    "training.batch_size": (1, 2**20),
    **{f"run.{name}": (1, math.inf) for name in ("log_every", "checkpoint_every", "keep_checkpoints")},
    "training.epochs": (1, 2**31),
    "training.updates_per_epoch": (0, 2**31),
    "training.capacities": (1, 3),
    "training.dropout": (0, 0.99),
    "training.ema_decay": _FRACTION,
    "optimizer.hold_share": _FRACTION,
    "optimizer.final_share": _FRACTION,
    "optimizer.clip_norm": (1e-30, math.inf),
}
# What only the paper's network can use, and the value that asks for nothing.
_RELEASED_ONLY = {
    "parametrisation": "standard",
    "training.dropout": 0,
    "training.freeze_statistics": False,
    "optimizer.fusion_multiplier": 1,
}


def flat(config: ConfigDict) -> dict[str, Any]:
    return flatten_dict(config.to_dict(), sep=".")


def chosen(key: str, name: Any) -> Any:
    if not isinstance(name, str) or name not in CHOICES[key]:
        raise InputError(f"{key} is {name!r}, but it must be one of {', '.join(CHOICES[key])}.")
    return CHOICES[key][name]


def keys_of(values: Mapping[str, Any]) -> set[str]:
    """The keys that are read, in a config with the choices of these flat `values`."""
    kind, (windows, _), optimizer = (chosen(key, values.get(key)) for key in SECTION_CHOICES)
    sections = {"model": kind.config_type, "windows": windows, "optimizer": optimizer, "run": RunSettings}
    own = {f"{section}.{field.name}" for section, part in sections.items() for field in dataclasses.fields(part)}
    # An optimizer is told the run's length, from the `training` section.
    return own.union(_COMMON_KEYS) - {"optimizer.epochs", "optimizer.updates_per_epoch"}


def _part(config: ConfigDict, key: str) -> tuple[Any, dict[str, Any]]:
    """What `key` chooses, and the other settings of its section."""
    section, choice = key.split(".")
    settings = config[section].to_dict()
    return chosen(key, settings.pop(choice)), settings


def check_config(config: ConfigDict) -> None:
    """Finds bad values before any data is fetched."""
    values = flat(config)
    for key in CHOICES:
        chosen(key, values[key])
    check_ranges(values)
    for key, neutral in _RELEASED_ONLY.items():
        if config.model.kind != "released" and values.get(key, neutral) != neutral:
            raise InputError(f"{key} is {values[key]}, but a {config.model.kind} network takes only {neutral}.")
    if not config.training.teacher_forcing and config.windows.frames == 3:
        raise InputError("training.teacher_forcing=False needs windows of several steps: 4 or more windows.frames.")
    read_settings(config.model.to_dict())
    resolve(config.training.precision)
    (settings, _), keys = _part(config, "windows.sampler")
    settings(**keys)


def check_ranges(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        low, high = _RANGES.get(key, (0, math.inf))
        for number in value if isinstance(value, tuple) else (value,):
            if not isinstance(number, str) and not (low <= number <= high and math.isfinite(number)):
                allowed = f"be finite and {low:g} or more" if high == math.inf else f"lie between {low} and {high}"
                raise InputError(f"{key} is {value}, but it must {allowed}.")


def check_warmup(config: ConfigDict, *, updates_per_epoch: int) -> None:
    """A run that ends within its warm-up would never use the learning rate that its record gives."""
    epochs = config.training.epochs
    for key, length in (("warmup_epochs", epochs), ("warmup_updates", epochs * updates_per_epoch)):
        if 0 < length < config.optimizer.get(key, 0):
            raise InputError(
                f"optimizer.{key} is {config.optimizer[key]:,}, but the whole run has only {length:,}. "
                "Shorten the warm-up too, or end the run early with --stop-after."
            )


def make_trainer(config: ConfigDict, *, updates_per_epoch: int, frame_rate: float = FRAME_RATE) -> Trainer:
    kind, network_config = read_settings(config.model.to_dict())
    training, (optimizer, settings) = config.training, _part(config, "optimizer.factory")
    return Trainer(
        kind=kind,
        network_config=network_config,
        losses=chosen("loss", config.loss),
        optimizer=optimizer(**settings, epochs=training.epochs, updates_per_epoch=updates_per_epoch),
        parametrisation=chosen("parametrisation", config.parametrisation)(frame_rate),
        teacher_forcing=training.teacher_forcing,
        freeze_statistics=training.freeze_statistics,
        ema_decay=training.ema_decay,
        precision=resolve(training.precision),
        dropout_rate=training.dropout,
        seed=config.seed,
    )


def make_batches(config: ConfigDict, datasets: Sequence[Dataset]) -> tuple[Sampler, Packer]:
    tracks, ((settings, sampler), keys) = Tracks(datasets), _part(config, "windows.sampler")
    packer = PACKERS[NETWORKS[config.model.kind].shapes_type]
    return sampler(tracks, settings(**keys), batch_size=config.training.batch_size, seed=config.seed), packer(tracks)
