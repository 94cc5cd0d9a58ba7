"""What fine-tuning takes from the recordings: the length of a step, a learned network's scale, and the score."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.tracks import Tracks
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation.scores import recording_errors
from rigidformer_jax.networks.model import Model
from rigidformer_jax.world.packed import Scale

# In units of sqrt(size / gravity). A solver takes such a step in one substep, unless something is hit.
_STEP = 0.07
# The benchmark's bodies, which the learned networks know best.
_SIZE, _MASS = 1.0, 1.5
# With fewer recorded steps of a body than this, a correction that varies is learned more slowly.
_ENOUGH_STEPS, _LEAST_SHARE = 30_000, 0.1


class Plan(NamedTuple):
    stride: int
    strides: tuple[int, ...]  # that the weights then take
    scale: Scale | None
    before: Mapping[str, float]  # the starting weights' `validation_errors`
    share: float = 1.0  # as `Cautious` has it


def natural_stride(tracks: Tracks) -> int:
    gravity = np.median([np.linalg.norm(recording.gravity) for recording in tracks.recordings])
    return max(1, int(_STEP * math.sqrt(np.median(tracks.length) / gravity) * tracks.frame_rate)) if gravity else 1


def plan_for(model: Model, training: Sequence[Dataset], validation: Sequence[Dataset], stride: int) -> Plan:
    """A learned network starts as it is or at another scale, whichever scores better. A `stride` of 0 is chosen too."""
    tracks, network = Tracks(training), model.network
    wanted = stride or natural_stride(tracks)

    def plan(step: int, strides: tuple[int, ...], scale: Scale | None) -> Plan:
        own = dataclasses.replace(model, network=network.at_scale(scale), strides=strides, frame_rate=tracks.frame_rate)
        return Plan(step, strides, scale, validation_errors(own, validation, step))

    if network.limits.solver:
        share = np.clip(tracks.frames @ tracks.bodies / wanted / _ENOUGH_STEPS, _LEAST_SHARE, 1)
        return plan(wanted, model.strides, None)._replace(share=float(share))
    model.check_timing(min(model.strides, default=1), model.frame_rate)
    nearest, scale = min(model.strides, key=lambda own: abs(math.log(own / wanted))), _scale_for(model, tracks, wanted)
    if model.frame_rate != tracks.frame_rate or stride not in (0, nearest):
        return plan(wanted, (wanted,), scale)
    if 1 / 3 < scale.length / (network.scale or Scale()).length < 3:
        return plan(nearest, model.strides, network.scale)
    plans = [plan(wanted, (wanted,), scale)]
    with contextlib.suppress(InputError):  # It may refuse bodies of this size.
        plans.append(plan(nearest, model.strides, network.scale))
    return min(plans, key=lambda each: each.before["score"])


def _scale_for(model: Model, tracks: Tracks, stride: int) -> Scale:
    """Makes a step one of those that the network was trained for, and the bodies as near to `_SIZE` as that allows."""
    old, size, mass = model.network.scale or Scale(), np.median(tracks.length), float(np.median(tracks.mass))
    options = []
    for own in model.strides:
        seconds = own / model.frame_rate * math.sqrt(old.length)
        options.append(Scale((seconds * tracks.frame_rate / stride) ** 2, own * old.stride / stride, _MASS / mass))
    return min(options, key=lambda scale: abs(math.log(scale.length * size / _SIZE)))


def validation_errors(model: Model, datasets: Sequence[Dataset], stride: int) -> dict[str, float]:
    """The means over recordings that `evaluate` reports. The score is their sum."""
    position, rotation = np.concatenate([recording_errors(model, each, stride) for each in datasets]).mean(0).tolist()
    return {"score": position + rotation, "position_percent": position, "rotation_deg": rotation}


def held_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """For a dataset with no validation split: its last seventh becomes one. A lone recording serves for both."""
    count = -(-len(dataset.recordings) // 7)
    training = dataclasses.replace(dataset, recordings=dataset.recordings[:-count] or dataset.recordings)
    return training, dataclasses.replace(dataset, split="validation", recordings=dataset.recordings[-count:])


def in_words(errors: Mapping[str, float]) -> str:
    return "{score:.2f}, from {position_percent:.2f}% of a body's size and {rotation_deg:.2f} degrees".format(**errors)
