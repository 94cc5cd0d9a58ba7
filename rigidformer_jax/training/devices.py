"""Shards each update over all devices of all hosts with `jax.pmap`, or a solver's over the cores of one host."""

import contextlib
import ipaddress
import math
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import loky
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from rigidformer_jax.backend import map_on_cores, on_cpu, update_options
from rigidformer_jax.data.sampling.packing import PackedWindows
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.network import Tensors
from rigidformer_jax.terminal import notify
from rigidformer_jax.training.update import Metrics, Trainer, TrainState

Tree = TypeVar("Tree")
# From the state, and the shards of the windows and of the wish to stop, to the next state and the report.
Program = Callable[[TrainState, Any, Any], tuple[TrainState, Array]]

_AXIS = "devices"
_LEAST_BODIES = 8  # for a core. A solver takes about as long for fewer.


class Report(NamedTuple):
    """What an update tells the host. It is the same on every device."""

    metrics: dict[str, float]
    healthy: bool
    stop_asked: bool


def join_hosts(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins the other processes of a Slurm step, or those that the arguments name. It must be JAX's first call."""
    bind_address = None
    if coordinator is not None and num_processes is not None and process_id is not None:
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"--coordinator is {coordinator!r}, but it must be HOST:PORT.")
        if not 0 <= process_id < num_processes:
            raise InputError(f"--process-id is {process_id}, but it must be 0 or more, and below --num-processes.")
        # Left alone, the coordinator would listen on every interface and not only at the address that was asked for.
        if process_id == 0 and not os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") and _can_listen_at(host):
            bind_address = coordinator
    elif (coordinator, num_processes, process_id) != (None, None, None):
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    # That service takes over SIGTERM only to note it, so one that came before the loop's own handler would be lost.
    jax.config.update("jax_enable_preemption_service", False)
    # Hosts that compile would wait for the part of the tuning of a host that found the program in its cache.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    jax.distributed.initialize(
        coordinator, num_processes, process_id, local_device_ids=_own_gpus(), coordinator_bind_address=bind_address
    )


def _can_listen_at(host: str) -> bool:
    """Debian maps a machine's own name to 127.0.1.1, which is not where other hosts find it."""
    try:
        found = {each[4][0] for each in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError) as error:
        raise InputError(f"the coordinator's host {host} is not known: {error}.") from None
    is_meant = host == "localhost" or host.strip("[]") in found
    if is_meant or not all(ipaddress.ip_address(address).is_loopback for address in found):
        return True
    notify(f"{host} is a loopback address on this host, so the coordinator listens on every interface.")
    return False


def _own_gpus() -> list[int] | None:
    """This Slurm task's GPUs, counted among those that it sees. An empty list takes all, and None leaves it to JAX.

    JAX would give a task the one GPU whose number is the task's on its node, whatever Slurm has given it.
    """
    variables = os.environ
    if "SLURM_STEP_TASKS_PER_NODE" not in variables or variables.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))][int(variables["SLURM_NODEID"])]
    on_node = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    # As in 2, or in volta:3,kepler:1.
    asked = sum(int(each.rpartition(":")[2]) for each in variables.get("SLURM_GPUS_PER_TASK", "0").split(","))
    if "CUDA_VISIBLE_DEVICES" in variables:
        seen = len(variables["CUDA_VISIBLE_DEVICES"].split(","))
    else:
        seen = asked or on_node or tasks
    sees_only_its_own = tasks == 1 or seen < tasks or seen == asked or seen * tasks == on_node
    each, place = seen // tasks, int(variables["SLURM_LOCALID"])
    return [] if sees_only_its_own else list(range(place * each, (place + 1) * each))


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

    lag = 2  # The host reads an update's report this many updates later, so that the devices always have work in hand.

    def __init__(self, trainer: Trainer, devices: Sequence[jax.Device] = ()) -> None:
        # pmap takes devices host by host, and so do the shards of a batch.
        devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self.count, self.unit = len(devices), f"{devices[0].platform} device"
        self.local = [index for index, device in enumerate(devices) if device.process_index == jax.process_index()]
        mesh = Mesh(np.array(devices), (_AXIS,))
        self._replicated, self._sharded = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), (_AXIS,)))
        # With several hosts, pmap lowers only for real arrays. These take no memory.
        self._placeholder = jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(0), x.shape), trainer.state_shapes)
        self._metric_names: list[str] = []
        self._trainer, self._first = trainer, devices[self.local[0]]
        self._start = jax.jit(trainer.start, out_shardings=self._replicated)

    def _reporting(self, state: TrainState, metrics: Metrics, stops: Array) -> tuple[TrainState, Array]:
        self._metric_names = list(metrics)
        # One array, so that a report is one transfer.
        return state, jnp.stack([*metrics.values(), state.healthy, stops], dtype=jnp.float32)

    def start(self, weights: Tensors) -> TrainState:
        return self._start(*self.replicate((jax.device_get(weights), self._trainer.learning_rate)))

    def replicate(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self._replicated, lambda _: x), tree)

    def local_copy(self, tree: Tree) -> Tree:
        """A copy on one device, which later updates leave alone."""
        return jax.device_put(jax.tree.map(lambda x: x.addressable_data(0), tree), may_alias=False)

    def shard(self, shards: Sequence[Tree]) -> Tree:
        """Puts one shard on each of this host's devices."""
        # One call for the whole tree takes less than half the host's time of one for each array.
        return jax.make_array_from_process_local_data(self._sharded, jax.tree.map(lambda *x: np.stack(x), *shards))

    def lower(self, shard: PackedWindows) -> jax.stages.Lowered:
        """For shards shaped like this one."""

        def update(state: TrainState, windows: PackedWindows, stop: Array) -> tuple[TrainState, Array]:
            return self._reporting(*self._trainer.update(state, windows, _AXIS), jax.lax.psum(stop, _AXIS))

        mapped = jax.pmap(update, _AXIS, in_axes=(None, 0, 0), out_axes=None, donate_argnums=0)
        stacked = jax.tree.map(lambda x: np.stack([x] * len(self.local)), (shard, np.int32(0)))
        return mapped.lower(self._placeholder, *stacked)

    def compile(self, lowered: jax.stages.Lowered) -> Program:
        return _compiled(lowered, self._first, copies=1)

    def read(self, report: Float[Array, " values"]) -> Report:
        """Waits for the update that made `report`."""
        *values, healthy, stops = np.asarray(report.addressable_data(0)).tolist()
        return Report(dict(zip(self._metric_names, values, strict=True)), bool(healthy), stops > 0)


class Cores(Devices):
    """Holds one state on the host. Each core differentiates a shard of rollouts, whose results are sums."""

    lag = 0

    def __init__(self, trainer: Trainer, count: int) -> None:
        super().__init__(trainer, jax.devices("cpu")[:1])
        self.count, self.unit, self.local = count, "cpu core", list(range(count))
        self._apply = jax.jit(self._applied)  # It is the same for every capacity.

    def shard(self, shards: Sequence[Tree]) -> Any:
        return jax.device_put(list(shards), self._replicated)

    def lower(self, shard: PackedWindows) -> jax.stages.Lowered:
        gradients = jax.jit(lambda *inputs: self._trainer.gradients(*inputs)[:2], out_shardings=self._replicated)
        return gradients.lower(self._placeholder, shard)

    def compile(self, lowered: jax.stages.Lowered) -> Program:
        gradients = _compiled(lowered, self._first, copies=self.count)
        return lambda state, shards, stops: self._apply(state, map_on_cores(partial(gradients, state), shards), stops)

    def _applied(self, state: TrainState, shares: list, stops: list[Array]) -> tuple[TrainState, Array]:
        gradient, losses = jax.tree.map(lambda *x: jnp.stack(x).sum(axis=0), *shares)
        return self._reporting(*self._trainer.apply(state, gradient, losses, state.weights), stops[0])


def devices_for(trainer: Trainer, *, batch_size: int, bodies: float) -> Devices:
    """For windows with that many bodies on average."""
    if not (trainer.kind.limits.solver and on_cpu() and jax.process_count() == 1):
        return Devices(trainer)
    each = math.ceil(max(_LEAST_BODIES / bodies, batch_size / loky.cpu_count()))
    return Cores(trainer, math.ceil(batch_size / each))


class OutOfMemory(Exception):
    """An update needs more memory than a device has."""


def _memory_limit(device: jax.Device) -> int:
    statistics = device.memory_stats()
    return statistics["bytes_limit"] if statistics else psutil.virtual_memory().total


def _compiled(lowered: jax.stages.Lowered, device: jax.Device, *, copies: int) -> jax.stages.Compiled:
    """`copies` of it run on the device at once."""
    program = lowered.compile(update_options())
    # On a CPU the system would kill the run without a word, so the need is checked beforehand.
    memory, available = program.memory_analysis(), _memory_limit(device)
    need = 0 if memory is None else copies * (memory.argument_size_in_bytes + memory.temp_size_in_bytes)
    if need > available:
        raise OutOfMemory(f"an update needs {need / 2**30:.1f} GiB, but a device has {available / 2**30:.1f} GiB")
    return program
