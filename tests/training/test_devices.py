import os
import signal
import socket
from unittest import mock

import jax
import pytest
from jax._src import distributed

from rigidformer_jax import InputError
from rigidformer_jax.training import devices
from rigidformer_jax.training.devices import join_hosts
from tests import programs

ADDRESSES = {"host0": "192.0.2.7", "debian": "127.0.1.1", "localhost": "127.0.0.1"}


@pytest.fixture
def join(monkeypatch):
    """Runs JAX's own `initialize` without its sockets. Returns the GPUs that it takes, and where it would listen."""
    settings, runtime = {}, mock.Mock()

    def resolve(host, _):
        if host == "unknown":
            raise socket.gaierror("Name or service not known")
        return [(None, None, None, None, (ADDRESSES.get(host, host), 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)

    def run(*arguments, **variables):
        with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}, clear=True):
            join_hosts(*arguments or (None, None, None))
            flags = os.environ.get("XLA_FLAGS", "").split()
        service = runtime.get_distributed_runtime_service.call_args
        return {
            "joined": runtime.get_distributed_runtime_client.called,
            "gpus": settings.get("jax_cuda_visible_devices", "all"),
            "listens": service and service.args[0],
            "flags": flags,
        }

    return run


def slurm(tasks, per_node):
    """What `srun` tells the last task of the second node."""
    own = {"SLURM_PROCID": tasks - 1, "SLURM_NODEID": 1, "SLURM_LOCALID": int(per_node.split(",")[-1][0]) - 1}
    step = {"SLURM_STEP_NODELIST": "host[0-1]", "SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": per_node}
    return {"SLURM_JOB_ID": 1, "SLURM_NTASKS": tasks, **step, **own}


SEES, ON_NODE, ASKED = "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK"
STEPS = {
    "a task for each node": (2, "1(x2)", {SEES: "0,1,2,3", ON_NODE: 4}, "all"),
    "the same, with GPUs that Slurm does not manage": (2, "1(x2)", {}, "all"),
    "a task for each GPU": (8, "4(x2)", {SEES: "0,1,2,3", ON_NODE: 4}, "3"),
    "the same, with GPUs not managed": (8, "4(x2)", {}, "3"),
    "a task for each of two GPUs": (4, "2(x2)", {SEES: "0,1", ON_NODE: 2}, "1"),
    "two tasks share four GPUs": (4, "2(x2)", {SEES: "0,1,2,3", ON_NODE: 4}, "2,3"),
    "the same, with the variable unset": (4, "2(x2)", {ON_NODE: 4}, "2,3"),
    "bound to one GPU": (8, "4(x2)", {SEES: "3"}, "all"),
    "bound to one GPU, with the variable unset": (8, "4(x2)", {ASKED: 1, ON_NODE: 4}, "all"),
    "--gpus-per-task=2": (4, "2(x2)", {SEES: "0,1", ASKED: "a100:2"}, "all"),
    "--gpus-per-task=2 --gpu-bind=none": (4, "2(x2)", {SEES: "0,1,2,3", ASKED: 2, ON_NODE: 4}, "2,3"),
    "--gpu-bind=per_task:2": (4, "2(x2)", {SEES: "2,3", ON_NODE: 4}, "all"),
    "alone on an uneven step's node": (3, "2,1", {SEES: "0,1"}, "all"),
    "the user's choice": (2, "1(x2)", {SEES: "0,1,2,3", "JAX_LOCAL_DEVICE_IDS": "1,2"}, "1,2"),
}


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_slurm_tasks_take_their_own_gpus(join, step, by_hand):
    tasks, per_node, variables, gpus = STEPS[step]
    outcome = join(*("host0:1234", tasks, tasks - 1) * by_hand, **slurm(tasks, per_node), **variables)
    assert outcome["joined"] and outcome["gpus"] == gpus


def test_one_process_joins_nothing(join):
    assert not join()["joined"]
    assert not join(SLURM_STEP_NUM_TASKS=1)["joined"]


@pytest.mark.parametrize(
    ("host", "variables", "listens"),
    [
        ("host0", {}, "host0:1234"),
        ("127.0.0.1", {}, "127.0.0.1:1234"),
        ("[::1]", {}, "[::1]:1234"),
        ("localhost", {}, "localhost:1234"),
        ("debian", {}, "[::]:1234"),
        ("host0", {"JAX_COORDINATOR_BIND_ADDRESS": "192.0.2.8:99"}, "192.0.2.8:99"),
    ],
)
def test_the_coordinator_listens_where_the_others_find_it(join, host, variables, listens, capsys):
    assert join(f"{host}:1234", 2, 0, **variables)["listens"] == listens
    assert ("every interface" in capsys.readouterr().err) == (host == "debian")


def test_hosts_tune_kernels_alone_and_keep_the_users_flags(join):
    flags = join("host0:1234", 2, 1, XLA_FLAGS="--xla_dump_to=here")["flags"]
    assert flags == ["--xla_gpu_shard_autotuning=false", "--xla_dump_to=here"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, 2, None), "go together"),
        (("host0", 2, 0), "HOST:PORT"),
        (("host0:99999", 2, 0), "HOST:PORT"),
        (("host0:1234", 2, 2), "below --num-processes"),
        (("unknown:1234", 2, 0), "unknown is not known"),
    ],
)
def test_bad_flags_are_named(join, arguments, cause):
    with pytest.raises(InputError, match=cause):
        join(*arguments)


def test_sigterm_ends_a_process_that_has_just_joined(tmp_path):
    program = f"""
import os, signal, time, jax
from rigidformer_jax.training.devices import join_hosts
join_hosts({programs.free_address()!r}, 1, 0)
jax.devices()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(5)
"""
    programs.finish(programs.start(["-c", program], cwd=tmp_path), -signal.SIGTERM)


def test_the_hosts_memory_is_known_without_sysconf(monkeypatch):
    expected = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.delattr(os, "sysconf")
    assert devices._memory_limit(mock.Mock(memory_stats=lambda: None)) == pytest.approx(expected, rel=0.05)
