"""Importing this mends two faults of particular JAX versions, for the whole process."""

from typing import Any

import jax
import jaxlib

WITHOUT_CPU_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}  # a compiler option


def _keep_sums_from_the_cpu_library() -> None:
    """Version 0.10.2 hands reductions to a library that can get `jnp.sum(a[..., None, :] * b, -1)` wrong.

    `XLA_FLAGS` would come too late for a program that has used JAX already, and a compiler option of ours would not
    reach a user's own `jax.jit` of `pure_rollout`.
    """
    from jax._src import compiler

    get_compile_options = compiler.get_compile_options

    def with_option(*args: Any, **options: Any) -> Any:
        given = options.get("env_options_overrides") or {}
        options["env_options_overrides"] = WITHOUT_CPU_LIBRARY | given
        return get_compile_options(*args, **options)

    compiler.get_compile_options = with_option  # type: ignore[assignment]


class _PytreeTypes:
    """Stands in for the private registry that JAX 0.12.2 removed. `flax.nnx` imports it, to ask what is a pytree."""

    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)  # type: ignore[attr-defined]


if jaxlib.__version__ == "0.10.2":
    _keep_sums_from_the_cpu_library()
if jax.__version_info__ >= (0, 12, 2):
    from jax._src import tree_util

    vars(tree_util).setdefault("_registry", _PytreeTypes())
