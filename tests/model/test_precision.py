import numpy as np

from rigidformer_jax.model.precision import Transposed, matmul, stored


def test_a_stack_of_transposed_kernels_and_each_of_them_multiply_as_plain_ones_do():
    random = np.random.default_rng(0)
    x, kernels = random.standard_normal((2, 3, 5, 300), np.float32), random.standard_normal((2, 300, 500), np.float32)
    stack = stored(kernels, "highest", "transposed")
    assert isinstance(stack, Transposed)
    np.testing.assert_allclose(matmul(x, stack, "highest"), x @ kernels[:, None], atol=1e-4)
    np.testing.assert_allclose(matmul(x, stack[1], "highest"), x @ kernels[1], atol=1e-4)
