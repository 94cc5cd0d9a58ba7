"""Runs a packed world for any number of steps, as repeats of one compiled scan, on a device or on a CPU's cores."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.backend import Precision, map_on_cores, resolve, rollout_options, slots_per_core
from rigidformer_jax.dynamics.advance import unroll
from rigidformer_jax.dynamics.trajectory import Path
from rigidformer_jax.networks.hybrid.colliders import Colliders
from rigidformer_jax.networks.model import Flat, Model
from rigidformer_jax.scene.checks import Properties
from rigidformer_jax.scene.environment import NO_CONTROL, Control
from rigidformer_jax.world.capacity import Capacity
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld

CHUNK = 16  # steps


class PackedDrive(NamedTuple):
    """The `Drive` of each body slot. Only a solver reads one."""

    controls: Control = NO_CONTROL
    steering: Float[np.ndarray, "steps O 2 3"] | None = None
    needed: Int[np.ndarray, "O 1"] | None = None  # of the steps

    def chunk(self, first: int, slots: slice = slice(None)) -> "PackedDrive":
        """It leaves nothing out, so that one program serves with forces and steering or without."""
        assert self.needed is not None
        needed = self.needed[slots] - first

        def whole(values: Any, shape: tuple[int, ...], spare: float) -> np.ndarray:
            placed = np.full((CHUNK, len(needed), *shape), spare, np.float32)
            if values is not None:
                placed[: len(values) - first] = values[first : first + CHUNK, slots]
            return placed

        controls = Control._make(whole(values, (3,), 0) for values in self.controls)
        return PackedDrive(controls, whole(self.steering, (2, 3), np.nan), needed)


def _chunk(
    network: Flat, world: PackedWorld, state: PackedState, drive: PackedDrive, precision: Precision
) -> tuple[PackedState, Path]:
    state, steps = unroll(network.unflatten(), world, state, steps=CHUNK, precision=precision, **drive._asdict())
    arrays: list[Any] = [steps.state.centres, steps.state.quaternions, steps.prediction.acceleration]
    if state.excess is not None:
        arrays += [jnp.stack([steps.state.velocities, steps.state.angular_velocities], axis=2), steps.state.excess]
    return state, Path(*arrays)


@functools.cache
def _compiled_chunk(**options: object) -> jax.stages.Wrapped:
    return jax.jit(_chunk, static_argnums=4, compiler_options=options)


def run_chunks(
    model: Model,
    world: PackedWorld,
    state: PackedState,
    *,
    steps: int,
    tune: bool = False,
    drive: PackedDrive | None = None,
) -> Path:
    """All scenes in one program. A solver needs a `drive`."""
    precision, bodies, tuned = resolve(model.precision), len(world.mass), tune and model.network.tuned
    options = rollout_options(precision, bodies=bodies, tuned=tuned) if drive is None else model.compiler_options
    chunk, paths = _compiled_chunk(**options), []
    world, state = jax.device_put((world, state))

    def inputs(first: int) -> tuple[PackedWorld, PackedState, PackedDrive, Precision]:
        return world, state, drive.chunk(first) if drive else PackedDrive(), precision

    network = model.folded(bodies=bodies, reader=lambda shapes: chunk.lower(shapes, *inputs(0)))
    for first in range(0, steps, CHUNK):
        state, path = chunk(network, *inputs(first))
        paths.append(jax.copy_to_host_async(path))
    return _joined(paths, axis=0).cut(steps=slice(steps))


def solver_capacity(capacity: Capacity) -> Capacity:
    """With as many groups as `run_solver` can divide evenly."""
    each = _groups_per_shard(capacity.groups, capacity.slots)
    return capacity._replace(groups=-(-capacity.groups // each) * each)


def _groups_per_shard(groups: int, slots: int) -> int:
    """It does not depend on the cores or on how many scenes there are, so all large batches share a program."""
    most = slots_per_core()
    return groups if most is None else min(groups, 1 << (max(1, most // slots).bit_length() - 1))


def run_solver(model: Model, world: PackedWorld, state: PackedState, drive: PackedDrive, *, steps: int) -> Path:
    """On a CPU, each core takes scenes of its own."""
    groups, slots = world.layout.scene.shape
    if (each := _groups_per_shard(groups, slots)) == groups:
        return run_chunks(model, world, state, steps=steps, drive=drive)
    network, precision = model.folded(bodies=groups * slots), resolve(model.precision)
    spans = [slice(first * slots, (first + each) * slots) for first in range(0, groups, each)]
    chunk = _compiled_chunk(**model.compiler_options)
    whole = world.shapes.replace(hulls=jax.device_put(world.shapes.hulls))  # All shards read one copy of these.
    shards = zip(spans, whole.split(len(spans), scenes=each * world.layout.stride.shape[1]), strict=True)
    worlds = jax.device_put([_part_of(world, span, shapes) for span, shapes in shards])
    states = jax.device_put([jax.tree.map(lambda values, span=span: values[:, span], state) for span in spans])

    def advance(first: int, index: int) -> Path:
        inputs = worlds[index], states[index], drive.chunk(first, spans[index])
        states[index], path = chunk(network, *inputs, precision)
        return path

    chunks = [map_on_cores(functools.partial(advance, first), range(len(spans))) for first in range(0, steps, CHUNK)]
    return _joined([_joined(paths, axis=1) for paths in chunks], axis=0).cut(steps=slice(steps))


def _part_of(world: PackedWorld, slots: slice, shapes: Colliders) -> PackedWorld[Colliders]:
    groups = slice(*(end // world.layout.scene.shape[1] for end in (slots.start, slots.stop)))
    own = {name: getattr(world, name)[slots] for name in (*Properties._fields, "centres_of_mass")}
    return world._replace(layout=Layout._make(values[groups] for values in world.layout), shapes=shapes, **own)


def _joined(paths: list[Path], axis: int) -> Path:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *paths)
