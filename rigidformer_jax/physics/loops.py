"""Loops whose length depends on the data, and which `jax.grad` and `jax.vmap` still work through."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Carry = TypeVar("Carry")
Result = TypeVar("Result")

# A gradient keeps all that so few turns of a loop compute. Of more, it keeps the carries and computes the rest again,
# which takes longer to compile.
_FEW = 16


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
    """Repeats `body` while `going`, up to `most` times or a few more.

    Under `vmap` all run as long as any does, so `body` must leave a finished carry as it is.
    """

    def scan(function: Callable[[Carry], Carry], carry: Carry, length: int, *, recompute: bool) -> Carry:
        def attempt(carry: Carry) -> Carry:
            return jax.lax.cond(batch_max(going(carry)), function, lambda same: same, carry)

        once = jax.checkpoint(attempt, prevent_cse=False) if recompute else attempt
        return (
            attempt(carry)
            if length == 1
            else jax.lax.scan(lambda carry, _: (once(carry), None), carry, length=length)[0]
        )

    if most <= 4 * _FEW:
        return scan(body, carry, most, recompute=most > _FEW)
    return scan(lambda carry: scan(body, carry, -(-most // _FEW), recompute=True), carry, _FEW, recompute=True)


def map_first(count: Int[Array, ""], function: Callable[[Array], Result], items: Array, *, chunk: int) -> Result:
    """Maps `function` over the first `count` items, a chunk at a time. Later chunks are free, and give zeros."""
    chunk = min(chunk, len(items))
    mapped, starts = jax.jit(jax.vmap(function)), jnp.arange(0, len(items), chunk)
    chunks = jnp.resize(items, (len(starts), chunk, *items.shape[1:]))
    shapes, count = jax.eval_shape(mapped, chunks[0]), batch_max(count)

    def attempt(start: Array, own: Array) -> Result:
        return jax.lax.cond(start < count, mapped, lambda _: jax.tree.map(jnp.zeros_like, shapes), own)

    if len(starts) == 1:
        return attempt(starts[0], chunks[0])
    once = jax.checkpoint(attempt, prevent_cse=False) if len(starts) > _FEW else attempt
    results = jax.lax.map(lambda both: once(*both), (starts, chunks))
    return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[: len(items)], results)
