"""Shares each update among all devices of all hosts, with `jax.pmap`."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from rigidformer_jax.errors import InputError
from rigidformer_jax.model.network import Tensors
from rigidformer_jax.training.update import State, Trainer, Windows

_AXIS = "devices"
# Without the first, the compiler picks kernels by timing them, and a continued run could round differently.
_GPU_OPTIONS: dict[str, str | bool] = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}


class Report(NamedTuple):
    """What an update tells the host. It is the same on every device."""

    metrics: dict[str, float]
    healthy: bool
    stop_asked: bool


def join_hosts(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins the other processes of a Slurm step, or those that the arguments name. It must be JAX's first call."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    if all(given):
        # Left alone, the coordinator would listen on every interface and not only at the address that was asked for.
        jax.distributed.initialize(coordinator, num_processes, process_id, coordinator_bind_address=coordinator)
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        # JAX would give each task one GPU. A task that has its node to itself takes all.
        alone = os.environ["SLURM_STEP_NUM_TASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        takes_all = alone or len(visible) == 1
        jax.distributed.initialize(local_device_ids=list(range(len(visible))) if takes_all and visible[0] else None)


def is_primary() -> bool:
    """Whether this process is the one that writes the run folder."""
    return jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts at the block's end, and fails on all if it failed on one."""
    failed = True
    try:
        yield
        failed = False
    finally:
        if jax.process_count() > 1 and multihost_utils.process_allgather(np.array(failed)).any() and not failed:
            raise InputError("another process of this run failed. Its output says why.")


class Devices:
    """Holds one copy of the state on every device, and runs updates on it."""

    def __init__(self, trainer: Trainer) -> None:
        # pmap takes devices host by host, and so do the shares of a batch.
        devices = sorted(jax.devices(), key=lambda device: device.process_index)
        self.count = len(devices)
        self.local = [index for index, device in enumerate(devices) if device.process_index == jax.process_index()]
        mesh = Mesh(np.array(devices), (_AXIS,))
        self._everywhere, self._shared_out = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), (_AXIS,)))
        # With several hosts, pmap lowers only for real arrays. These take no memory.
        self._placeholder = jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(0), x.shape), trainer.state_shapes)
        self._metric_names: list[str] = []

        def update(state: State, windows: Windows, stop: Array) -> tuple[State, Array]:
            state, metrics = trainer.update(state, windows, _AXIS)
            self._metric_names = list(metrics)
            # One array, so that a report is one transfer.
            return state, jnp.stack([*metrics.values(), state.healthy, jax.lax.psum(stop, _AXIS)], dtype=jnp.float32)

        self._start = jax.jit(trainer.start, out_shardings=self._everywhere)
        self._update = jax.pmap(update, _AXIS, in_axes=(None, 0, 0), out_axes=None, donate_argnums=0)

    def start(self, weights: Tensors) -> State:
        return self._start(self.replicate(jax.device_get(weights)))

    def replicate(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self._everywhere, lambda _: x), tree)

    def local_copy(self, tree: Any) -> Any:
        """A copy on one device, which later updates leave alone."""
        return jax.device_put(jax.tree.map(lambda x: x.addressable_data(0), tree), may_alias=False)

    def share_out(self, shares: Sequence[Any]) -> Any:
        """Puts one share on each of this host's devices."""
        return jax.tree.map(lambda *x: jax.make_array_from_process_local_data(self._shared_out, np.stack(x)), *shares)

    def lower(self, share: Windows) -> jax.stages.Lowered:
        """`(state, windows, stop) -> (state, report)` for shares shaped like this one."""
        stacked = jax.tree.map(lambda x: np.stack([x] * len(self.local)), (share, np.int32(0)))
        return self._update.lower(self._placeholder, *stacked)

    def read(self, report: Float[Array, " values"]) -> Report:
        """Waits for the update that made `report`."""
        *values, healthy, stops = np.asarray(report.addressable_data(0)).tolist()
        return Report(dict(zip(self._metric_names, values, strict=True)), bool(healthy), stops > 0)


class OutOfMemory(Exception):
    """An update needs more memory than a device has."""


def _memory_limit() -> int:
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] if statistics else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def compile_update(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    program = lowered.compile(_GPU_OPTIONS if jax.default_backend() == "gpu" else None)
    # On a CPU the system would kill the run without a word, so the need is checked beforehand.
    memory, available = program.memory_analysis(), _memory_limit()
    if memory is not None and (need := memory.argument_size_in_bytes + memory.temp_size_in_bytes) > available:
        raise OutOfMemory(f"an update needs {need / 2**30:.1f} GiB, but a device has {available / 2**30:.1f} GiB")
    return program
