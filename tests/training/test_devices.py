from unittest import mock

import pytest

from rigidformer_jax import InputError
from rigidformer_jax.training.devices import join_hosts


@pytest.mark.parametrize(
    ("tasks", "nodes", "visible", "calls"),
    [
        (1, 1, "0,1", []),
        (2, 2, "0,1,2,3", [mock.call(local_device_ids=[0, 1, 2, 3])]),
        (8, 2, "0,1,2,3", [mock.call(local_device_ids=None)]),
        (8, 2, "3", [mock.call(local_device_ids=[0])]),
    ],
    ids=["one task", "a task for each node", "tasks that share their node's GPUs", "tasks bound to one GPU"],
)
def test_slurm_tasks_take_their_own_gpus(tasks, nodes, visible, calls, monkeypatch):
    for name, value in (
        ("SLURM_STEP_NUM_TASKS", tasks),
        ("SLURM_STEP_NUM_NODES", nodes),
        ("CUDA_VISIBLE_DEVICES", visible),
    ):
        monkeypatch.setenv(name, str(value))
    with mock.patch("jax.distributed.initialize") as initialize:
        join_hosts(None, None, None)
    assert initialize.call_args_list == calls


def test_the_three_flags_go_together():
    with pytest.raises(InputError, match="go together"):
        join_hosts(None, 2, None)
