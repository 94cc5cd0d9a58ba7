import types

import jax
import numpy as np
import pytest

from rigidformer_jax.backend import resolve
from rigidformer_jax.networks.precision import Transposed, matmul, stored


def test_a_stack_of_transposed_kernels_and_each_of_them_multiply_as_plain_ones_do():
    random = np.random.default_rng(0)
    x, kernels = random.standard_normal((2, 3, 5, 300), np.float32), random.standard_normal((2, 300, 500), np.float32)
    stack = stored(kernels, "highest", "transposed")
    assert isinstance(stack, Transposed)
    np.testing.assert_allclose(matmul(x, stack, "highest"), x @ kernels[:, None], atol=1e-4)
    np.testing.assert_allclose(matmul(x, stack[1], "highest"), x @ kernels[1], atol=1e-4)


@pytest.mark.parametrize(
    ("capabilities", "used"),
    [
        *((old, ["highest"] * 3) for old in (["6.1"], ["7.0"], ["7.5"], ["9.0", "7.5"])),
        *((new, ["highest", "high", "bfloat16"]) for new in (["8.0"], ["9.0"], ["12.0"], ["gfx90a"])),
    ],
)
def test_gpus_before_ampere_multiply_in_float32(capabilities, used, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(compute_capability=x) for x in capabilities])
    assert [resolve(precision) for precision in ("highest", "high", "bfloat16")] == used


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="asks the real device")
def test_a_cpu_makes_one_pass():
    assert [resolve(precision) for precision in ("highest", "high", "bfloat16")] == ["highest", "highest", "bfloat16"]
