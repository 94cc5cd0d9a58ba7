"""Turns a config into the parts that decide what is learned. Each is chosen by a key, whatever the network."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rigidformer_jax.backend import resolve
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.packing import Packer, packer_for
from rigidformer_jax.data.sampling.partial import PartialSampler, ViewBank
from rigidformer_jax.data.sampling.rollouts import RolloutPacker, RolloutSampler, RolloutSettings
from rigidformer_jax.data.sampling.samplers import ImpactSampler, ImpactSettings, UniformSampler, UniformSettings
from rigidformer_jax.data.sampling.solver_packing import ColliderPacker
from rigidformer_jax.data.sampling.surfaces import SURFACE_POINTS, SurfaceSampler, SurfaceSettings
from rigidformer_jax.data.sampling.tracks import Sampler, Tracks
from rigidformer_jax.errors import InputError, import_named
from rigidformer_jax.networks.compact.network import Compact
from rigidformer_jax.networks.completion.complete import completion_network
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.model import NETWORKS, VIEWS, Model, network_class, read_settings
from rigidformer_jax.networks.network import Network
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.training.optimizer import AdamWRecipe, Cautious, MuonRecipe, Optimizer, Scaled, Standard
from rigidformer_jax.training.rollouts import RolloutTrainer, rollout_losses
from rigidformer_jax.training.run_folder import DEFAULTS
from rigidformer_jax.training.run_writer import RunSettings
from rigidformer_jax.training.update import (
    CompletionTrainer,
    CustomLoss,
    Trainer,
    chamfer_losses,
    distance_losses,
    huber_losses,
)
from rigidformer_jax.world.packed import Scale

CHOICES: Mapping[str, Mapping[Any, Any]] = {
    "model.kind": NETWORKS,
    "parametrisation": {"standard": Standard, "scaled": Scaled},
    "windows.sampler": {
        "uniform": (UniformSettings, UniformSampler),
        "impacts": (ImpactSettings, ImpactSampler),
        "surfaces": (SurfaceSettings, SurfaceSampler),
        "rollouts": (RolloutSettings, RolloutSampler),
    },
    "data.view": VIEWS,
    "loss": {
        "huber": huber_losses,
        "distance": distance_losses,
        "distance_and_square": functools.partial(distance_losses, squared=0.5),
        "chamfer": chamfer_losses,
        "rollout": rollout_losses,
    },
    "optimizer.factory": {"adamw": AdamWRecipe, "muon": MuonRecipe},
}

# These also take a "module:name". The two functions are called with these arguments.
CUSTOMISABLE = ("model.kind", "loss", "optimizer.factory")
_ARGUMENTS = {"loss": ("model", "world", "states"), "optimizer.factory": ("schedule",)}
# Each of these decides which other keys its section has.
SECTION_CHOICES = ("model.kind", "windows.sampler", "optimizer.factory")
_COMMON_KEYS = (
    *("name", "seed", "init_from", *CHOICES),
    *(f"data.{name}" for name in ("name", "dir", "source", "limit", "views_per_scene", "completion")),
    *(f"training.{name}" for name in ("batch_size", "epochs", "updates_per_epoch", "teacher_forcing")),
    *(f"training.{name}" for name in ("freeze_statistics", "precision", "dropout", "ema_decay", "capacities")),
)

# No number is negative or infinite. These have a narrower range.
_FRACTION = (0, 1)
_RANGES = {
    "seed": (0, 2**31 - 1),
    "windows.frames": (3, math.inf),
    **{f"windows.{name}_probability": _FRACTION for name in ("rotation", "permutation")},
    **{f"windows.{name}_share": _FRACTION for name in ("disturbed", "late", "rolled", "flawed", "start")},
    "windows.steps": (1, 4096),
    "windows.scale_spread": (0, 0.9),
    "windows.surface_points": (1, SURFACE_POINTS),
    "data.views_per_scene": (1, 1024),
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
# What the completion network is trained with, and no other.
_COMPLETION_ONLY = {"windows.sampler": "surfaces", "loss": "chamfer"}
_THROUGH_ROLLOUTS = {"data.view": "full", "training.teacher_forcing": True, "training.dropout": 0}


def flat(config: ConfigDict) -> dict[str, Any]:
    return flatten_dict(config.to_dict(), sep=".")


def is_custom(key: str, name: object) -> bool:
    return key in CUSTOMISABLE and isinstance(name, str) and ":" in name


def chosen(key: str, name: Any) -> Any:
    """This imports what `name` says, if it is a "module:name". So it must come from the user, and not from a run."""
    if key == "model.kind":
        return network_class(name)
    if is_custom(key, name):
        if not callable(part := import_named(name)):
            raise InputError(f"{key} is {name!r}, but that is a {type(part).__name__} and no function.")
        return part
    if not isinstance(name, str) or name not in CHOICES[key]:
        custom = ", or a function's module:name" if key in CUSTOMISABLE else ""
        raise InputError(f"{key} is {name!r}, but it must be one of {', '.join(CHOICES[key])}{custom}.")
    return CHOICES[key][name]


def _optimizer_type(values: Mapping[str, Any]) -> type[Optimizer]:
    """A custom optimizer gets the schedule whose keys the config has."""
    if is_custom("optimizer.factory", values.get("optimizer.factory")):
        return AdamWRecipe if "optimizer.warmup_epochs" in values else MuonRecipe
    return chosen("optimizer.factory", values.get("optimizer.factory"))


def keys_of(values: Mapping[str, Any]) -> set[str]:
    """The keys that are read, in a config with the choices of these flat `values`."""
    kind, (windows, _) = (chosen(key, values.get(key)) for key in ("model.kind", "windows.sampler"))
    sections = {"model": kind.config_type, "windows": windows, "optimizer": _optimizer_type(values), "run": RunSettings}
    own = {f"{section}.{field.name}" for section, part in sections.items() for field in dataclasses.fields(part)}
    # An optimizer is told the run's length, from the `training` section.
    own -= {"optimizer.epochs", "optimizer.updates_per_epoch", "optimizer.custom"}
    return own.union(_COMMON_KEYS, (key for key in values if key.startswith("extra.")))


def custom_code(config: ConfigDict) -> dict[str, str]:
    """A SHA-256 of the source of each custom function or class, which layout and comments do not change."""
    digests = {}
    for key, name in flat(config).items():
        if is_custom(key, name):
            with contextlib.suppress(OSError, TypeError):  # It has no source.
                code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(chosen(key, name)))))
                digests[key] = hashlib.sha256(code.encode()).hexdigest()[:16]
    return digests


def _custom_function(config: ConfigDict, key: str) -> Callable[..., Any] | None:
    """The user's function, if `key` names one, given such further arguments as it asks for by name."""
    if not is_custom(key, name := flat(config)[key]):
        return None
    function, offered = chosen(key, name), {"config": config, "weight_decay": config.optimizer.weight_decay}
    signature = inspect.signature(function)
    asked = {each: value for each, value in offered.items() if each in signature.parameters}
    try:
        signature.bind(*_ARGUMENTS[key], **asked)
    except TypeError:
        raise InputError(f"{key} is {name!r}, but it must take ({', '.join(_ARGUMENTS[key])}).") from None
    return functools.partial(function, **asked)


def _section(config: ConfigDict, key: str) -> dict[str, Any]:
    """The other settings of the section that `key` is in."""
    section, choice = key.split(".")
    return {name: value for name, value in config[section].items() if name != choice}


def _network(config: ConfigDict) -> tuple[type[Network], Any]:
    kind = network_class(config.model.kind)
    return read_settings(config.model.to_dict() | {"kind": kind.kind}, kind)


def check_config(config: ConfigDict) -> None:
    """Finds bad values before any data is fetched."""
    values = flat(config)
    for key in CHOICES:
        chosen(key, values[key])
    kind, _ = _network(config)
    # A user's own keys may hold anything.
    own = ("extra.", "model.") if kind.is_custom() else "extra."
    check_ranges({key: value for key, value in values.items() if not key.startswith(own)})
    for key, neutral in _RELEASED_ONLY.items():
        if not issubclass(kind, RigidFormer) and values.get(key, neutral) != neutral:
            raise InputError(f"{key} is {values[key]}, but a {config.model.kind} network takes only {neutral}.")
    _check_views(values, completes=issubclass(kind, Completion))
    _check_rollouts(values, kind)
    if not config.training.teacher_forcing and config.windows.frames == 3:
        raise InputError("training.teacher_forcing=False needs windows of several steps: 4 or more windows.frames.")
    if is_custom("loss", config.loss) and not config.training.teacher_forcing:
        raise InputError("training.teacher_forcing is for the built-in losses. A custom loss rolls out for itself.")
    if is_custom("optimizer.factory", config.optimizer.factory) and values.get("optimizer.fusion_multiplier", 1) != 1:
        raise InputError("optimizer.fusion_multiplier is for the built-in adamw. Set it to 1 for a custom optimizer.")
    for key in _ARGUMENTS:
        _custom_function(config, key)
    resolve(config.training.precision)
    chosen("windows.sampler", config.windows.sampler)[0](**_section(config, "windows.sampler"))


def is_finetuning(config: ConfigDict) -> bool:
    """Whether it is the recipe for recordings, which trains through whole rollouts."""
    return config.loss == "rollout"


def _check_rollouts(values: Mapping[str, Any], kind: type[Network]) -> None:
    loss, sampler = values["loss"], values["windows.sampler"]
    if (loss == "rollout") != (sampler == "rollouts") or (kind.limits.solver and loss != "rollout"):
        raise InputError(
            f"loss is {loss} and windows.sampler is {sampler}. The loss rollout and the sampler rollouts go only with "
            "each other, and hybrid only with them. Start from --config finetune."
        )
    if loss != "rollout":
        return
    if not values["init_from"]:
        raise InputError("the loss rollout fine-tunes, so init_from must name weights.")
    for key, only in _THROUGH_ROLLOUTS.items():
        if values[key] != only:
            raise InputError(f"{key} is {values[key]}, but the loss rollout takes only {only}.")
    if issubclass(kind, RigidFormer) and not values["training.freeze_statistics"]:
        raise InputError("the loss rollout measures no statistics, so training.freeze_statistics must be True.")


def _check_views(values: Mapping[str, Any], *, completes: bool) -> None:
    for key, own in _COMPLETION_ONLY.items():
        if completes != (values[key] == own):
            raise InputError(f"{key} is {values[key]}, but {own} and the completion network go only with each other.")
    unused = {"data.view": "full", "training.teacher_forcing": True} if completes else {}
    if values["data.view"] != "completed":
        unused["data.completion"] = DEFAULTS["data.completion"]
    if values["data.view"] == "full" and not completes:
        unused["data.views_per_scene"] = DEFAULTS["data.views_per_scene"]
    for key, neutral in unused.items():
        if values[key] != neutral:
            run = "of the completion network" if completes else f"whose data.view is {values['data.view']}"
            raise InputError(f"{key} is {values[key]}, but a run {run} has no use for that.")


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


def make_trainer(
    config: ConfigDict,
    *,
    updates_per_epoch: int,
    frame_rate: float = FRAME_RATE,
    scale: Scale | None = None,
    share: float = 1,
) -> Trainer:
    """`scale` and `share` are those of a fine-tuning `Plan`."""
    (kind, network_config), training = _network(config), config.training
    own_rate = frame_rate * scale.stride / scale.length**0.5 if scale else frame_rate
    if issubclass(kind, Compact) and not math.isclose(own_rate, FRAME_RATE):
        raise InputError(
            f"the compact network is built for {FRAME_RATE:g} Hz. Record scenes at that rate, or use --config finetune."
        )
    trainer = (
        RolloutTrainer if is_finetuning(config) else CompletionTrainer if issubclass(kind, Completion) else Trainer
    )
    length = {"epochs": training.epochs, "updates_per_epoch": updates_per_epoch}
    settings = _section(config, "optimizer.factory") | length
    own = _custom_function(config, "loss")
    parametrisation = (
        functools.partial(Cautious, share=share) if share < 1 else chosen("parametrisation", config.parametrisation)
    )
    return trainer(
        kind=kind,
        network_config=network_config,
        losses=CustomLoss(own, tuple(config.windows.strides), frame_rate) if own else chosen("loss", config.loss),
        optimizer=_optimizer_type(flat(config))(**settings, custom=_custom_function(config, "optimizer.factory")),
        parametrisation=parametrisation(kind.blank(network_config), own_rate),
        teacher_forcing=training.teacher_forcing,
        freeze_statistics=training.freeze_statistics,
        ema_decay=training.ema_decay,
        precision=resolve(training.precision),
        dropout_rate=training.dropout,
        seed=config.seed,
        scale=scale,
    )


def make_batches(
    config: ConfigDict, datasets: Sequence[Dataset], completion: Model | None = None, stride: int = 0
) -> tuple[Sampler, Packer]:
    """`completion` has the weights that `data.completion` names, and `stride` is the one that fine-tuning chose."""
    (settings, sampler), (kind, sizes) = chosen("windows.sampler", config.windows.sampler), _network(config)
    windows, data = settings(**_section(config, "windows.sampler")), config.data
    draws = {"batch_size": config.training.batch_size, "seed": config.seed}
    if issubclass(kind, Completion):
        both = sampler(datasets, windows, input_points=sizes.input_points, views=data.views_per_scene, **draws)
        return both, cast(Packer, both)
    tracks, solver = Tracks(datasets), kind.limits.solver
    packer = functools.partial(ColliderPacker, stride=stride) if solver else packer_for(kind.shapes_type)
    if is_finetuning(config):
        windows = dataclasses.replace(windows, stride=stride)
        return sampler(tracks, windows, solver=solver, **draws), RolloutPacker(packer(tracks))
    whole = sampler(tracks, windows, **draws)  # It refuses bad settings before any view is cast.
    if data.view == "full":
        return whole, packer(tracks)
    network = completion_network(completion) if data.view == "completed" else None
    bank = ViewBank(datasets, network, count=data.views_per_scene, seed=config.seed)
    tracks = Tracks(bank.datasets)
    return PartialSampler(sampler(tracks, windows, **draws), tracks, bank), packer(bank.tracks)
