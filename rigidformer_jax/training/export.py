"""Inference weights from a run folder."""

from pathlib import Path
from typing import Literal

import jax

from rigidformer_jax.errors import InputError
from rigidformer_jax.model.trained import Model, read_settings
from rigidformer_jax.training.run_folder import RunFolder


def read_model(
    path: Path, weights: Literal["ema", "raw"] = "ema", checkpoint: Literal["latest", "best"] = "latest"
) -> Model:
    run = RunFolder(path)
    description = run.description()
    checkpoints = run.latest if checkpoint == "latest" else run.best
    update = max(run.latest.updates(), default=None) if checkpoint == "latest" else run.best_update()
    if update is None:
        reason = " It is chosen by validation, which has not run yet." if checkpoint == "best" else ""
        raise InputError(f"{path} has no {checkpoint} checkpoint.{reason}")
    kind, network_config = read_settings(description["model"])
    tensors = checkpoints.restore(update, weights, kind(network_config).tensors())
    config = description["config"]
    return Model(
        kind.of(network_config, jax.device_put(tensors)),
        strides=tuple(config["windows"]["strides"]),
        frame_rate=description["frame_rate"],
        source=f"{weights} weights after {update:,} updates on {description['scope']}",
    )
