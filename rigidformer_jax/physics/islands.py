"""Islands: the sets of free bodies that touch one another. Each is a problem of its own for the solver.

They are solved in batches of static shape. M counts contact manifolds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


class BatchShape(NamedTuple):
    bodies: int  # in one island
    islands: int
    manifolds: int  # in all of them together


class Batch(NamedTuple):
    """Some islands, and their manifolds."""

    manifolds: Int[Array, " C"]
    island: Int[Array, " C"]  # within the batch, and past the last for a spare manifold
    places: Int[Array, "C 2"]  # of the two bodies, among those of the batch; past the last for one that is not free
    bodies: Int[Array, " places"]  # the body at each place, and past the last for none
    end: Int[Array, ""]  # the first island that is left for later


class Islands(NamedTuple):
    """Islands are numbered from those that need the largest batches down. There are as many numbers as bodies."""

    solved: Int[Array, ""]  # how many need the solver
    shape: Int[Array, " O"]  # the index of the smallest batch shape that holds each
    members: Int[Array, " O"]  # all bodies, island after island
    member_starts: Int[Array, " O+1"]
    manifolds: Int[Array, " M"]  # likewise
    manifold_starts: Int[Array, " O+1"]
    pair_island: Int[Array, " M"]
    pair_places: Int[Array, "M 2"]  # within the island; -1 for a body that is not free
    too_large: Bool[Array, " O"]  # for each body: no batch holds its island, which is left out

    def batch(self, first: Int[Array, ""], shape: BatchShape) -> Batch:
        """As many islands from `first` on as fit."""
        numbers, start = first + np.arange(shape.islands), self.manifold_starts[first]
        fits = (numbers < self.solved) & (self.manifold_starts[numbers + 1] - start <= shape.manifolds)
        end, spare = first + fits.sum(), shape.islands * shape.bodies
        index = start + np.arange(shape.manifolds)
        manifolds, real = self.manifolds[index], index < self.manifold_starts[end]
        island, places = (
            jnp.where(real, self.pair_island[manifolds] - first, shape.islands),
            self.pair_places[manifolds],
        )
        places = jnp.where(real[:, None] & (places >= 0), island[:, None] * shape.bodies + places, spare)
        member = self.member_starts[numbers, None] + np.arange(shape.bodies)
        is_member = fits[:, None] & (member < self.member_starts[numbers + 1, None])
        return Batch(
            manifolds, island, places, jnp.where(is_member, self.members[member], len(self.members)).ravel(), end
        )


def find_islands(
    pairs: Int[Array, "M 2"],
    free: Bool[Array, "M 2"],
    pressing: Bool[Array, " M"],
    bodies: int,
    shapes: Sequence[BatchShape],
) -> Islands:
    """Leaves out islands in which nothing presses, since no impulse acts in them.

    Args:
        pairs: the bodies of each manifold.
        free: which of them impulses move. Neither, for a manifold that is to be left out.
        shapes: from small to large.
    """
    linked = jnp.where(free.all(axis=1, keepdims=True), pairs, 0)
    label = components(linked, bodies)
    pair_label = jnp.where(free.any(axis=1), label[jnp.where(free[:, 0], *pairs.T)], bodies)
    size = jnp.zeros(bodies, int).at[label].add(1)
    load, is_needed = (
        jnp.zeros((bodies, 2), int).at[pair_label].add(jnp.stack([0 * pair_label + 1, pressing], 1), mode="drop").T
    )
    shape = sum((size > each.bodies) | (load > each.manifolds) for each in shapes) + 0 * size
    is_solved = (is_needed > 0) & (shape < len(shapes))
    order = jnp.argsort(jnp.where(is_solved, -shape, 1))
    number = jnp.zeros_like(order).at[order].set(jnp.arange(bodies), unique_indices=True)

    members, member_starts = jnp.argsort(number[label]), jnp.cumulative_sum(size[order], include_initial=True)
    place = (
        jnp.zeros_like(members).at[members].set(jnp.arange(bodies), unique_indices=True) - member_starts[number[label]]
    )
    pair_island = number.at[pair_label].get(mode="fill", fill_value=bodies)
    return Islands(
        is_solved.sum(),
        shape[order],
        members,
        member_starts,
        jnp.argsort(pair_island),
        jnp.cumulative_sum(load[order], include_initial=True),
        pair_island,
        jnp.where(free, place[pairs], -1),
        ((is_needed > 0) & ~is_solved)[label],
    )


def components(links: Int[Array, "M 2"], nodes: int) -> Int[Array, " nodes"]:
    """Labels each node with the lowest that it is linked to, by hooking and shortcuts (Shiloach and Vishkin 1982)."""

    def merge(label: Array) -> Array:
        ends = label[links]
        label = label.at[ends.max(axis=1)].min(ends.min(axis=1))
        return label[label[label]]

    def is_split(label: Array) -> Array:
        return (label[links[:, 0]] != label[links[:, 1]]).any() | (label[label] != label).any()

    return jax.lax.while_loop(is_split, merge, jnp.arange(nodes))


def most_batches(shapes: Sequence[BatchShape], bodies: int, manifolds: int) -> int:
    """A batch ends when its islands run out, or when it and the next hold more manifolds than one can."""
    smallest = shapes[0]
    if len(shapes) == 1 and bodies <= smallest.islands and manifolds <= smallest.manifolds:
        return 1
    return min(
        bodies,
        len(shapes) + -(-bodies // min(each.islands for each in shapes)) + 2 * -(-manifolds // smallest.manifolds),
    )
