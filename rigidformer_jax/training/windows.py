"""Batches of recorded motion, for users' own training loops."""

import itertools
import numbers
from collections.abc import Iterator, Sequence

import jax

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.packing import PackedWindows, packer_for
from rigidformer_jax.data.sampling.samplers import UniformSampler, UniformSettings
from rigidformer_jax.data.sampling.tracks import Tracks
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.networks.model import Model
from rigidformer_jax.training.prefetcher import capacity_for, plan_capacities
from rigidformer_jax.world.world import MadeFor, State, World


def windows(
    model: Model,
    dataset: Dataset,
    *,
    frames: int = 8,
    batch_size: int = 32,
    seed: int = 0,
    strides: Sequence[int] | None = None,
    augment: bool = False,
    epochs: int | None = 1,
) -> Iterator[tuple[World, State]]:
    """Draws batches of windows from anywhere in a dataset's scenes. Each batch is one world, ready for `step`.

    The arrays of all batches have the same shapes, so a jitted function compiles once; about one batch in a million is
    larger. They hold the windows' bodies, and then repeats of some, which `world.real` marks False.

    Args:
        model: decides the form of the shapes.
        frames: the states of a window, each one step after the last.
        batch_size: windows in a batch.
        strides: to draw from, by default all of the model's. `world.time_step` [bodies] gives each body's, in s.
        augment: rotates each window about z, by a random angle.
        epochs: None for no end. An epoch has about as many windows as the dataset has frames.

    Returns:
        An iterator of `(world, states)`. The arrays of `states` are [frames, bodies, ...]; `states[0]` is the first.

    Raises:
        InputError: if the model was not trained for the dataset's frame rate, or the scenes are too short.
    """
    counts = {"frames": frames, "batch_size": batch_size, "seed": seed, "epochs": 1 if epochs is None else epochs}
    for name, value in counts.items():
        if not (isinstance(value, numbers.Integral) and value >= (name != "seed")):
            raise InputError(f"{name} is {value!r}, but it must be a whole number, {int(name != 'seed')} or more.")
    if not isinstance(dataset, Dataset):
        raise InputError(f"windows takes a model and then what open_dataset returns, not a {type(dataset).__name__}.")
    strides, network = tuple(model.strides if strides is None else strides), model.network
    with naming(dataset.title):
        for stride in strides or model.strides or (1,):
            model.check_timing(stride, dataset.frame_rate)
        # The frame before a window gives the first state's velocities.
        settings = UniformSettings(frames + 1, strides, (1.0,) * len(strides), 0, float(augment), 0.0)
        tracks = Tracks([dataset])
        sampler = UniformSampler(tracks, settings, batch_size=batch_size, seed=seed)
        packer = packer_for(network.shapes_type)(tracks)
    capacities = plan_capacities(sampler, packer, devices=1, most=2)
    made_for = MadeFor(network.kind, strides, dataset.frame_rate, network.limits)

    def batch(update: int) -> tuple[World, State]:
        drawn = sampler.draw(update)
        return _unpack(packer.pack(drawn, capacity_for([drawn], packer, capacities)), made_for)

    return map(batch, itertools.count() if epochs is None else range(epochs * sampler.updates_per_epoch))


@jax.jit(static_argnums=1)
def _unpack(packed: PackedWindows, made_for: MadeFor) -> tuple[World, State]:
    return World.of_windows(*packed.unpack(), made_for)
