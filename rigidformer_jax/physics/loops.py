"""Loops whose length depends on the data, and which `jax.grad` and `jax.vmap` still work through."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Carry = TypeVar("Carry")
Result = TypeVar("Result")

_LONGEST_SCAN = 32


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """The largest value in a `jax.vmap`. A branch on it stays a branch, where `vmap` would otherwise run both sides."""
    return value


@batch_max.def_vmap
def _batch_max_rule(_size: int, _batched: Any, values: Array) -> tuple[Array, bool]:
    return batch_max(values.max(axis=0)), False


def bounded_while(
    going: Callable[[Carry], Bool[Array, ""]], body: Callable[[Carry], Carry], carry: Carry, *, most: int
) -> Carry:
    """Repeats `body` while `going`, for at least `most` times if it must. A gradient keeps only the carries.

    Under `vmap` all run as long as any does, so `body` must leave a finished carry as it is.
    """
    length = most if most <= _LONGEST_SCAN else math.isqrt(most - 1) + 1

    def block(carry: Carry) -> Carry:
        return bounded_while(going, body, carry, most=-(-most // length))

    def attempt(carry: Carry) -> Carry:
        return jax.lax.cond(batch_max(going(carry)), body if length == most else block, lambda same: same, carry)

    if most == 1:
        return attempt(carry)
    return jax.lax.scan(
        lambda carry, _: (jax.checkpoint(attempt, prevent_cse=False)(carry), None), carry, length=length
    )[0]


def map_first(count: Int[Array, ""], function: Callable[[Array], Result], items: Array, *, chunk: int) -> Result:
    """Maps `function` over the first `count` items, a chunk at a time. Chunks past those give zeros and cost nothing."""
    chunk = min(chunk, len(items))
    mapped, starts = jax.jit(jax.vmap(function)), jnp.arange(0, len(items), chunk)
    chunks = jnp.resize(items, (len(starts), chunk, *items.shape[1:]))
    shapes, count = jax.eval_shape(mapped, chunks[0]), batch_max(count)

    def attempt(start: Array, own: Array) -> Result:
        return jax.lax.cond(start < count, mapped, lambda _: jax.tree.map(jnp.zeros_like, shapes), own)

    if len(starts) == 1:
        return attempt(starts[0], chunks[0])
    results = jax.lax.map(lambda both: jax.checkpoint(attempt, prevent_cse=False)(*both), (starts, chunks))
    return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[: len(items)], results)
