"""Importing this keeps JAX 0.10, the last for Python 3.11, from computing wrong sums on a CPU.

That version hands reductions to a library which gets `jnp.sum(a[..., None, :] * b, -1)` wrong for some shapes and
crashes on others. So the library is not used. `XLA_FLAGS` would come too late for a program that
has used JAX already, and a compiler option of ours would not reach a user's own `jax.jit` of `pure_rollout`.
"""

from typing import Any

import jax

_OPTION = {"xla_cpu_experimental_ynn_fusion_type": ""}

if jax.__version_info__[:2] == (0, 10):
    from jax._src import compiler

    _get_compile_options = compiler.get_compile_options

    def _with_option(*args: Any, **options: Any) -> Any:
        options["env_options_overrides"] = _OPTION | (options.get("env_options_overrides") or {})
        return _get_compile_options(*args, **options)

    compiler.get_compile_options = _with_option  # type: ignore[assignment]
