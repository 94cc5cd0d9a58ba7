"""Starts or continues a training run."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rigidformer_jax.backend import solver_device
from rigidformer_jax.data.dataset import Dataset, available_splits, only_dataset, open_dataset
from rigidformer_jax.data.sources.prepare import find_or_fetch
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation.chamfer import chamfer_distances
from rigidformer_jax.evaluation.scores import check_scenes, selection_score
from rigidformer_jax.evaluation.summary import about_weights
from rigidformer_jax.networks.completion.complete import completion_network
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.model import Model, network_class
from rigidformer_jax.networks.network import HostRngs, Tensors
from rigidformer_jax.terminal import notify
from rigidformer_jax.training.devices import OutOfMemory, devices_for, is_primary, together
from rigidformer_jax.training.finetuning import held_out, plan_for, validation_errors
from rigidformer_jax.training.loop import Display, Loop, Outcome, Patience
from rigidformer_jax.training.prefetcher import Prefetcher, plan_capacities
from rigidformer_jax.training.recipe import (
    check_config,
    check_ranges,
    check_warmup,
    custom_code,
    is_finetuning,
    make_batches,
    make_trainer,
)
from rigidformer_jax.training.run_folder import RunFolder, scale_in, strides_in
from rigidformer_jax.training.run_writer import RunSettings, RunWriter
from rigidformer_jax.training.update import Trainer, TrainState
from rigidformer_jax.world.world import Limits

# What a record says of the starting weights, which a continued run does not load.
_AT_THE_START = ("started_from", "scale", "finetuning")


def train(
    config: ConfigDict,
    workdir: Path,
    *,
    load: Callable[[str], Model],
    stop_after: int | None = None,
    resume: Path | None = None,
    config_file: Path | None = None,
) -> Outcome:
    """Trains to the recipe's end, or until the run has done `stop_after` updates.

    Args:
        load: reads `config.init_from`, whose widths must be the config's, and `config.data.completion`.
        resume: a run to continue, unless `workdir` has checkpoints of its own. It is only read.
        config_file: the Python file that gave `config`. The run keeps a copy.
    """
    check_ranges({f"run.{name}": value for name, value in config.run.items()})
    settings, folder = RunSettings(**config.run), RunFolder(workdir)
    with contextlib.ExitStack() as stack:
        with together():
            # A run that has begun is held to its record instead, even where a new one could not have that recipe.
            if not run_to_continue(folder, resume).latest.updates():
                check_config(config)
                check_warmup(config, updates_per_epoch=config.training.updates_per_epoch)
            if is_primary():
                stack.enter_context(folder.locked())
            source = run_to_continue(folder, resume)
            done = max(source.latest.updates(), default=0)
            for each in (folder, source):
                each.check({"config": config.to_dict(), "code": custom_code(config)})
            initial = load(config.init_from) if config.init_from and not done else None
            view, completion = config.data.view, None
            if view == "completed":
                completion = load(config.data.completion)
                with naming("data.completion"):
                    completion_network(completion)
            training, validation = _datasets(config)
            description = _description(config, training, validation)
            if completion:
                description["dataset"]["completion"] = about_weights(completion)["sha256"]
            for each in (folder, source):
                each.check(description)
            kind = network_class(config.model.kind)
            if kind.limits.solver and jax.process_count() == 1:
                counts = [recording.num_bodies for dataset in training for recording in dataset.recordings]
                bodies = config.training.batch_size * statistics.fmean(counts)
                stack.enter_context(solver_device(bodies=bodies, largest=max(counts)))
            if done:
                description |= {key: value for key, value in source.description().items() if key in _AT_THE_START}
            elif initial:
                description |= _start_from(initial, config, training, validation)
            plan = description.get("finetuning", {})
            for dataset in training:
                _check_recordings(kind.limits, dataset)
            sampler, packer = make_batches(config, training, completion, plan.get("stride", 0))
            per_epoch = config.training.updates_per_epoch or sampler.updates_per_epoch
            if not done:
                check_warmup(config, updates_per_epoch=per_epoch)

        total = config.training.epochs * per_epoch
        updates = range(done, total if stop_after is None else min(total, stop_after))
        # Fine-tuning has its result by validation, so that is at least done at the end.
        every = (settings.validate_every_epochs * per_epoch if validation else 0) or (total if plan else 0)
        patience = Patience(settings.patience * every)
        if (best := source.best_update()) is not None:
            patience.note(best, source.best.about(best)["score"])
        if not updates or patience.is_over(done):
            if is_primary():
                folder.begin(description, source, config_file)
            return Outcome(done)
        frame_rate, planned = training[0].frame_rate, {"scale": scale_in(description), "share": plan.get("share", 1)}
        trainer = make_trainer(config, updates_per_epoch=per_epoch, frame_rate=frame_rate, **planned)
        devices = devices_for(trainer, batch_size=sampler.batch_size, bodies=packer.sizes.bodies.mean())

        completes = issubclass(trainer.kind, Completion)

        def model_of(weights: Tensors) -> Model:
            # At `high`, the compiler's search for kernels would take longer than all of a short run's validations.
            return Model(trainer.network(weights), strides_in(description), frame_rate, "training", "highest")

        def validate_at(update: int) -> bool:
            return every > 0 and (update % every == 0 or update == total)

        def validate(ema: Tensors) -> Mapping[str, float]:
            if plan:  # Arrays that are bound to a device would not reuse the program that scored the start.
                return validation_errors(model_of(jax.device_put(jax.device_get(ema))), validation, plan["stride"])
            averaged = model_of(ema)
            if completes:
                return {"chamfer": statistics.fmean(sum(chamfer_distances(averaged, each)) for each in validation)}
            scores = (selection_score(averaged, dataset, view, completion) for dataset in validation)
            return {"position_rmse": statistics.fmean(scores)}

        try:
            with together():
                for dataset in validation if every and not (completes or plan) else ():
                    check_scenes(model_of(trainer.state_shapes.ema), dataset, view, completion)
                restored = _restored(trainer, source, done) if done else None
                display = stack.enter_context(Display(config, _scope(training), updates, devices))
                capacities = plan_capacities(sampler, packer, devices=devices.count, most=config.training.capacities)
                prefetcher = Prefetcher(sampler, packer, capacities, devices, updates)
                state = devices.replicate(restored) if restored else devices.start(_first_weights(trainer, initial))
                del restored
                prefetcher.wait_until_ready()
                writer = None
                if is_primary():
                    folder.begin(description, source, config_file)
                    writer = RunWriter(folder, settings, updates=done)
                if plan and not done:  # The starting weights are the ones to beat.
                    patience.note(0, plan["before"]["score"])
                    if writer:
                        writer.log_validation(0, plan["before"], *devices.local_copy((state.weights, state.ema)))
            with together():
                judge = validate_at, validate, patience
                return Loop(devices, prefetcher, writer, settings.checkpoint_every, *judge, display.show).run(state)
        except (OutOfMemory, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, OutOfMemory) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise InputError(
                f"the batch does not fit in memory: {str(error).splitlines()[0]}.\n"
                "Use more devices, or start a new run with a smaller batch, such as "
                f"--config.training.batch_size={max(1, config.training.batch_size // 4)}."
            ) from None


def run_to_continue(folder: RunFolder, resume: Path | None) -> RunFolder:
    """The folder whose latest checkpoint, if it has one, the run goes on from."""
    if resume is None or folder.latest.updates():
        return folder
    source = RunFolder(resume)
    source.description()
    if not source.latest.updates():
        raise InputError(f"{resume} has no checkpoint to continue from.")
    return source


def _datasets(config: ConfigDict) -> tuple[list[Dataset], list[Dataset]]:
    """The training scenes, and such validation scenes as there are. The test scenes are never opened."""
    data, training, validation = config.data, [], []
    if not (data.name or data.dir):
        raise InputError("give --config.data.dir=DIR, a folder that `rigidformer-jax import` wrote.")
    for name in data.name.split(",") if data.name else [only_dataset(data.dir)]:
        folder = find_or_fetch(name, source=data.source, folder=data.dir or None, limit_per_split=data.limit or None)
        training.append(_first_scenes(open_dataset(folder, name, split="train"), data.limit))
        if "validation" in available_splits(folder, name):
            validation.append(_first_scenes(open_dataset(folder, name, split="validation"), data.limit))
        elif is_finetuning(config):
            training[-1], last = held_out(training[-1])
            validation.append(last)
    if len({dataset.frame_rate for dataset in training + validation}) > 1:
        raise InputError(f"the scenes of {data.name} differ in their frame rate.")
    return training, validation


def _check_recordings(limits: Limits, dataset: Dataset) -> None:
    """A learned network would take a force, or another gravity, for how bodies move by themselves."""
    for recording in dataset.recordings:
        if recording.gravity != limits.gravity or recording.is_driven.any():
            with naming(f"{dataset.title}: {recording.name}"):
                limits.check_gravity(np.array(recording.gravity))
                if recording.is_driven.any() and not limits.solver:
                    raise InputError("it has forces or kinematic bodies, which only hybrid takes.")


def _start_from(initial: Model, config: ConfigDict, training: list[Dataset], validation: list[Dataset]) -> dict:
    """The keys of `_AT_THE_START`."""
    start: dict[str, Any] = {"started_from": initial.source}
    scale = initial.network.scale
    if is_finetuning(config):
        notify(f"Scoring {config.init_from} on {sum(len(each.recordings) for each in validation)} recordings.")
        with naming(config.init_from):
            plan = plan_for(
                dataclasses.replace(initial, precision="highest"), training, validation, config.windows.stride
            )
        start["finetuning"] = plan._asdict()
        scale = start["finetuning"].pop("scale")
    return start | ({"scale": dataclasses.asdict(scale)} if scale else {})


def _first_scenes(dataset: Dataset, limit: int) -> Dataset:
    recordings = dataset.recordings[: limit or None]
    shapes = sorted({shape for recording in recordings for shape in recording.shape})
    return dataclasses.replace(dataset, recordings=recordings, meshes={name: dataset.meshes[name] for name in shapes})


def _description(config: ConfigDict, training: list[Dataset], validation: list[Dataset]) -> dict[str, Any]:
    return {
        "config": config.to_dict(),
        "code": custom_code(config),
        "model": config.model.to_dict(),
        "dataset": {f"{dataset.name}/{dataset.split}": dataset.fingerprint for dataset in training + validation},
        "scope": _scope(training),
        "frame_rate": training[0].frame_rate,
    }


def _scope(datasets: list[Dataset]) -> str:
    return ", ".join(f"{dataset.name} ({dataset.scope})" for dataset in datasets)


def _first_weights(trainer: Trainer, initial: Model | None) -> Tensors:
    if initial:
        return initial.network.tensors()
    drawn = trainer.kind(
        trainer.network_config, rngs=HostRngs(np.random.default_rng(trainer.seed), trainer.seed)
    ).tensors()
    return trainer.parametrisation.start(drawn)


def _restored(trainer: Trainer, folder: RunFolder, update: int) -> TrainState:
    like = trainer.state_shapes
    parts = {"raw": like.weights, "ema": like.ema, "optimizer": like.optimizer}
    weights, ema, optimizer = (folder.latest.restore(update, *part) for part in parts.items())
    return TrainState(np.int32(update), weights, ema, optimizer, np.True_, trainer.learning_rate)  # type: ignore[arg-type]
