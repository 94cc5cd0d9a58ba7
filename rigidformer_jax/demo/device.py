"""Puts the model and Newton on the device that the user names."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import jax

from rigidformer_jax.engines.newton_run import import_newton
from rigidformer_jax.errors import InputError


@contextlib.contextmanager
def on_device(name: str | None, engines: Sequence[str]) -> Iterator[None]:
    """`name` is cpu, cuda or cuda:N. Without one, JAX and Warp each take a GPU if they find one."""
    with contextlib.ExitStack() as stack:
        if name is not None:
            stack.enter_context(jax.default_device(_jax_device(name)))
            if "newton" in engines:
                _, warp = import_newton()
                stack.enter_context(warp.ScopedDevice(name))
        yield


def _jax_device(name: str) -> jax.Device:
    if name == "cpu":
        # The model chooses its form and its products by JAX's first platform, and a GPU is then not even opened.
        jax.config.update("jax_platforms", "cpu")
        return jax.devices("cpu")[0]
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise InputError(f"--device is {name!r}, but it must be cpu, cuda or cuda:N.")
    gpus, index = jax.devices() if jax.default_backend() == "gpu" else [], int(found[1] or 0)
    if index >= len(gpus):
        hint = "" if gpus else " A GPU needs the extra cuda12 or cuda13."
        raise InputError(f"--device is {name}, but the number of GPUs that JAX sees is {len(gpus)}.{hint}")
    return gpus[index]
