"""Farthest-point sampling of many clouds on the device, by the author's rule for partial views.

`farthest.py` has the rule for whole meshes, whose symmetric vertices tie and so need float64.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.backend import clouds_at_once
from rigidformer_jax.geometry.camera import MOST_CANDIDATES, MOST_POINTS


def thin(clouds: Sequence[Float[np.ndarray, "n 3"]]) -> list[Int[np.ndarray, " kept"]]:
    """For each cloud, the indices of up to `MOST_POINTS`, each the farthest from those before it.

    The first is the farthest from the mean. Distances are float32, and a tie goes to the lowest index.
    """
    orders: dict[int, np.ndarray] = {}
    for indices, points, real in padded_batches(clouds, MOST_CANDIDATES):
        counts = np.minimum(real.sum(axis=1), MOST_POINTS)
        found = np.asarray(_orders(points, real, counts.max()))
        orders |= {index: found[row, : counts[row]] for row, index in enumerate(indices)}
    return [orders[index] for index in range(len(clouds))]


def padded_batches(
    clouds: Sequence[Float[np.ndarray, "n 3"]], length: int
) -> Iterator[tuple[list[int], Float[np.ndarray, "B length 3"], Bool[np.ndarray, "B length"]]]:
    """Batches of one shape, with clouds of similar length together: their indices, points and masks."""
    rows = clouds_at_once()
    by_length = np.argsort([len(cloud) for cloud in clouds], kind="stable").tolist()
    for first in range(0, len(clouds), rows):
        indices = by_length[first : first + rows]
        points, real = np.zeros((rows, length, 3), np.float32), np.zeros((rows, length), bool)
        for row, index in enumerate(indices):
            points[row, : len(clouds[index])], real[row, : len(clouds[index])] = clouds[index], True
        yield indices, points, real


@jax.jit
def _orders(points: Float[Array, "B n 3"], real: Bool[Array, "B n"], count: Int[Array, ""]) -> Int[Array, "B kept"]:
    xyz, places = jnp.moveaxis(points, -1, 0), jnp.arange(real.shape[1])

    def squared_distances(centre: Float[Array, "3 B 1"]) -> Float[Array, "B n"]:
        x, y, z = (xyz - centre) ** 2
        return x + y + z

    def farthest(distances: Float[Array, "B n"]) -> Int[Array, "B 1"]:
        return jnp.argmax(distances, axis=1, keepdims=True)

    def take(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        order, distances, last = carry
        distances = jnp.minimum(distances, squared_distances(jnp.take_along_axis(xyz, last[None], axis=2)))
        distances = jnp.where(places == last, -1, distances)
        return order.at[step].set(last[:, 0]), distances, farthest(distances)

    mean = xyz.sum(axis=2, keepdims=True) / jnp.maximum(real.sum(axis=1, keepdims=True), 1)
    first = farthest(jnp.where(real, squared_distances(mean), -1))
    start = jnp.zeros((MOST_POINTS, len(real)), first.dtype), jnp.where(real, jnp.inf, -1).astype(points.dtype), first
    return jax.lax.fori_loop(0, count, take, start)[0].T
