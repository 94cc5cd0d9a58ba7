"""Starts or continues a training run."""

import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rigidformer_jax.data.dataset import Dataset, available_splits, open_dataset
from rigidformer_jax.data.sources import find_or_fetch
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation.selection import selection_score
from rigidformer_jax.model.network import Tensors
from rigidformer_jax.model.trained import Model, settings_of
from rigidformer_jax.training.capacities import plan_capacities
from rigidformer_jax.training.devices import Devices, OutOfMemory, is_primary, together
from rigidformer_jax.training.feed import Feed
from rigidformer_jax.training.keeper import Keeper, RunSettings
from rigidformer_jax.training.loop import Loop, Outcome
from rigidformer_jax.training.progress import Display
from rigidformer_jax.training.recipe import check_config, make_sampler, make_trainer
from rigidformer_jax.training.run_folder import RunFolder
from rigidformer_jax.training.update import State, Trainer


def train(config: ConfigDict, workdir: Path, *, load: Callable[[str], Model], stop_after: int | None = None) -> Outcome:
    """Trains to the recipe's end, or until the run has done `stop_after` updates. `load` reads `config.init_from`."""
    check_config(config)
    settings, folder = RunSettings(**config.run), RunFolder(workdir)
    with contextlib.ExitStack() as stack:
        with together():
            if is_primary():
                stack.enter_context(folder.locked())
            done = max(folder.latest.updates(), default=0)
            initial = _initial(config, load) if config.init_from and not done else None
            model = _model_settings(config, folder, initial)
            training, validation = _datasets(config)
            sampler = make_sampler(config, training)
            if is_primary():
                folder.begin(_description(config, model, training, validation))

        per_epoch = config.training.updates_per_epoch or sampler.updates_per_epoch
        total = config.training.epochs * per_epoch
        updates = range(done, total if stop_after is None else min(total, stop_after))
        if not updates:
            return Outcome(done)
        trainer = make_trainer(config, model, updates_per_epoch=per_epoch)
        devices = Devices(trainer)

        def validate_at(update: int) -> bool:
            every = settings.validate_every_epochs * per_epoch
            return bool(validation) and every > 0 and (update % every == 0 or update == total)

        def validate(ema: Tensors) -> float:
            network = trainer.kind.of(trainer.network_config, ema)
            averaged = Model(network, config.windows.strides, training[0].frame_rate, "training")
            return statistics.fmean(selection_score(averaged, dataset) for dataset in validation)

        try:
            with together():
                display = stack.enter_context(Display(config, _scope(training), updates, devices=devices.count))
                capacities = plan_capacities(sampler, devices=devices.count, most=config.training.capacities)
                feed = Feed(sampler, capacities, devices, updates)
                if done:
                    state = devices.replicate(_restored(trainer, folder, done))
                else:
                    state = devices.start(_first_weights(trainer, initial))
                feed.wait_until_ready()
                keeper = Keeper(folder, settings, updates=done) if is_primary() else None
            with together():
                loop = Loop(devices, feed, keeper, settings.checkpoint_every, validate_at, validate, display.show)
                return loop.run(state)
        except (OutOfMemory, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, OutOfMemory) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise InputError(
                f"the batch does not fit in memory: {str(error).splitlines()[0]}.\n"
                "Use more devices, or start a new run with a smaller batch, such as "
                f"--config.training.batch_size={max(1, config.training.batch_size // 4)}."
            ) from None


def _initial(config: ConfigDict, load: Callable[[str], Model]) -> Model:
    initial = load(config.init_from)
    if initial.network.kind != config.model.kind:
        raise InputError(
            f"{config.init_from} is a {initial.network.kind} network, but this config trains a {config.model.kind} one."
        )
    return initial


def _model_settings(config: ConfigDict, folder: RunFolder, initial: Model | None) -> dict[str, Any]:
    """A fine-tuned network has the widths of the weights that it started from, whatever the config says."""
    if initial is not None:
        return settings_of(initial.network)
    return folder.description()["model"] if config.init_from else config.model.to_dict()


def _datasets(config: ConfigDict) -> tuple[list[Dataset], list[Dataset]]:
    """The training scenes, and such validation scenes as there are. The test scenes are never opened."""
    data, training, validation = config.data, [], []
    for name in data.name.split(","):
        folder = find_or_fetch(name, source=data.source, folder=data.dir or None, limit_per_split=data.limit or None)
        training.append(open_dataset(folder, name, split="train"))
        if "validation" in available_splits(folder, name):
            validation.append(open_dataset(folder, name, split="validation"))
    if len({dataset.frame_rate for dataset in training + validation}) > 1:
        raise InputError(f"the scenes of {data.name} differ in their frame rate.")
    return training, validation


def _description(
    config: ConfigDict, model: dict[str, Any], training: list[Dataset], validation: list[Dataset]
) -> dict[str, Any]:
    return {
        "config": config.to_dict(),
        "model": model,
        "dataset": {f"{dataset.name}/{dataset.split}": dataset.fingerprint for dataset in training + validation},
        "scope": _scope(training),
        "frame_rate": training[0].frame_rate,
    }


def _scope(datasets: list[Dataset]) -> str:
    return ", ".join(f"{dataset.name} ({dataset.scope})" for dataset in datasets)


def _first_weights(trainer: Trainer, initial: Model | None) -> Tensors:
    network = initial.network if initial else trainer.kind(trainer.network_config, np.random.default_rng(trainer.seed))
    return network.tensors()


def _restored(trainer: Trainer, folder: RunFolder, update: int) -> State:
    like = trainer.state_shapes
    parts = {"raw": like.weights, "ema": like.ema, "optimizer": like.optimizer}
    weights, ema, optimizer = (folder.latest.restore(update, *part) for part in parts.items())
    return State(np.int32(update), weights, ema, optimizer, np.True_)  # type: ignore[arg-type]
