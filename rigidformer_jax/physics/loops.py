"""Loops whose length depends on the data, and which `jax.grad` and `jax.vmap` still work through."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Int

Carry = TypeVar("Carry")
Result = TypeVar("Result")

# A gradient keeps what so few turns of a loop need. Of more, it keeps one carry for each block of turns and computes
# the block again, which takes longer to compile.
_FEW = 16
_KEPT = "kept"


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """The largest value in a `jax.vmap`. A branch on it stays a branch, where `vmap` would otherwise run both sides."""
    return value


@batch_max.def_vmap
def _batch_max_rule(_size: int, _batched: Any, values: Array) -> tuple[Array, bool]:
    return batch_max(values.max(axis=0)), False


def kept(value: Array) -> Array:
    """Marks a small result that takes long, which a gradient through `bounded_while` does not compute again."""
    return checkpoint_name(value, _KEPT)


def bounded_while(
    going: Callable[[Carry], Bool[Array, ""]], body: Callable[[Carry], Carry], carry: Carry, *, most: int
) -> Carry:
    """Repeats `body` while `going`, up to `most` times or a few more.

    Under `vmap` all run as long as any does, so `body` must leave a finished carry as it is.
    """

    def scan(function: Callable[[Carry], Carry], carry: Carry, length: int) -> Carry:
        def attempt(carry: Carry, _: None = None) -> tuple[Carry, None]:
            return jax.lax.cond(batch_max(going(carry)), function, lambda same: same, carry), None

        return (attempt(carry) if length == 1 else jax.lax.scan(attempt, carry, length=length))[0]

    if most == 1:
        return scan(body, carry, most)
    once = jax.checkpoint(body, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(_KEPT))
    if most <= 2 * _FEW:
        return scan(once, carry, most)
    return scan(jax.checkpoint(lambda carry: scan(once, carry, _FEW), prevent_cse=False), carry, -(-most // _FEW))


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
