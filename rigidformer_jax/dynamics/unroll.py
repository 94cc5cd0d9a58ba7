"""Many steps on the device, each from the two before it."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.dynamics.step import step
from rigidformer_jax.geometry.arrays import Data
from rigidformer_jax.geometry.pose import Pose
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.network import Network
from rigidformer_jax.networks.precision import Precision
from rigidformer_jax.world.packed import Bodies, PackedFrames

# Rollouts of every length run one compiled scan of this many steps, as often as they need.
CHUNK = 16


class Path(NamedTuple):
    pose: Pose  # [steps, O], of `Bodies.template`
    acceleration: Float[Data, "steps O 4 3"]


def scan(
    network: Network, bodies: Bodies, frames: Float[Array, "2 K P 3"], *, steps: int, precision: Precision
) -> tuple[Float[Array, "2 K P 3"], Path]:
    """Continues from two frames. Returns the last two, and the path."""
    context = network.context(bodies, Mode(precision))

    # A gradient keeps only the points of each step, and computes the network's activations again.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Path]:
        result = step(network, bodies, context, *pair, Mode(precision))
        return (pair[1], result.points), jax.tree.map(lambda x: x[0], Path(result.pose, result.acceleration))

    last, path = jax.lax.scan(advance, (frames[:1], frames[1:]), length=steps)
    return jax.numpy.concatenate(last), path


def _chunk(
    weights: list[Array],
    start: PackedFrames,
    frames: Array,
    *,
    structure: jax.tree_util.PyTreeDef,
    precision: Precision,
) -> tuple[Array, Path]:
    """One chunk of the rollout that began at `start`. The network comes flattened, which makes a call much cheaper."""
    return scan(structure.unflatten(weights), start.unpack()[0], frames, steps=CHUNK, precision=precision)


@functools.cache
def compiled_chunk(**options: bool | str) -> jax.stages.Wrapped:
    return jax.jit(_chunk, static_argnames=("structure", "precision"), compiler_options=options)


def unroll(network: Network, start: PackedFrames, *, steps: int, precision: Precision) -> Path:
    """The path from two frames, on the host."""
    weights, structure = jax.tree.flatten(network)
    start = jax.device_put(start)
    on_gpu = jax.default_backend() == "gpu"
    chunk = compiled_chunk(**(network.gpu_options(precision, bodies=len(start.layout.points)) if on_gpu else {}))
    frames, paths = start.frames, []
    for _ in range(-(-steps // CHUNK)):
        frames, path = chunk(weights, start, frames, structure=structure, precision=precision)
        for array in jax.tree.leaves(path):
            array.copy_to_host_async()
        paths.append(path)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:steps], *paths)
