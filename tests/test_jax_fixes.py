import jax
import jax.numpy as jnp
import numpy as np

import rigidformer_jax.jax_fixes  # noqa: F401


def test_a_sum_that_jax_0_10_gets_wrong_is_right():
    random = np.random.default_rng(0)
    x, kernel = random.standard_normal((1, 3, 48, 48), np.float32), random.standard_normal((48, 3), np.float32)
    product = jax.jit(lambda x, kernel: jnp.sum(x[..., None, :] * kernel.T, axis=-1))(x, kernel)
    np.testing.assert_allclose(product, x @ kernel, atol=1e-4)
