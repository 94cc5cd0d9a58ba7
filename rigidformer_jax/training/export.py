"""Inference weights from a run folder."""

from pathlib import Path
from typing import Literal

import jax

from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.model import Model, read_settings
from rigidformer_jax.training.checkpoints import Checkpoints, Damaged
from rigidformer_jax.training.run_folder import RunFolder

Choice = Literal["latest", "best"] | int  # or an update


def read_model(path: Path, weights: Literal["ema", "raw"] = "ema", checkpoint: Choice = "latest") -> Model:
    run = RunFolder(path)
    description = run.description()
    kind, network_config = read_settings(description["model"])
    try:
        checkpoints, update = _find(run, checkpoint)
        tensors = checkpoints.restore(update, weights, kind(network_config).tensors())
    except Damaged as error:
        if checkpoint != "best" or (whole := run.latest.newest_whole()) is None:
            raise
        raise Damaged(f"{error} `export --checkpoint {whole}` reads the run's newest whole checkpoint.") from None
    config = description["config"]
    source = f"{weights} weights after {update:,} updates on {description['scope']}"
    start = description.get("started_from") or config.get("init_from")
    return Model(
        kind.of(network_config, jax.device_put(tensors)),
        strides=tuple(config["windows"]["strides"]),
        frame_rate=description["frame_rate"],
        source=f"{source}, starting from {start}" if start else source,
    )


def _find(run: RunFolder, checkpoint: Choice) -> tuple[Checkpoints, int]:
    if checkpoint == "best":
        if (best := run.best_update()) is None:
            raise InputError(f"{run.path} has no best checkpoint. It is chosen by validation, which has not run yet.")
        return run.best, best
    if checkpoint == "latest":
        if not run.latest.updates():
            raise InputError(f"{run.path} has no latest checkpoint.")
        return run.latest, run.latest.updates()[-1]
    held = {update: checkpoints for checkpoints in (run.best, run.latest) for update in checkpoints.updates()}
    if checkpoint not in held:
        listed = ", ".join(map(str, sorted(held))) or "none"
        raise InputError(f"{run.path} has no checkpoint of update {checkpoint}. It has: {listed}.")
    return held[checkpoint], checkpoint
