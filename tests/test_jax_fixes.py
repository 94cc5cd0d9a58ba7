import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler, tree_util

import rigidformer_jax.jax_fixes


def test_a_sum_that_jax_0_10_2_gets_wrong_is_right():
    random = np.random.default_rng(0)
    x, kernel = random.standard_normal((1, 3, 48, 48), np.float32), random.standard_normal((48, 3), np.float32)
    product = jax.jit(lambda x, kernel: jnp.sum(x[..., None, :] * kernel.T, axis=-1))(x, kernel)
    np.testing.assert_allclose(product, x @ kernel, atol=1e-4)


@pytest.mark.parametrize("version", ["0.10.0", "0.10.1", "0.10.2", "0.11.0", "0.12.1", "0.12.2"])
def test_only_the_faulty_versions_are_patched(version, monkeypatch):
    monkeypatch.setattr("jaxlib.__version__", version)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
    monkeypatch.setattr(compiler, "get_compile_options", None)
    monkeypatch.delattr(tree_util, "_registry")
    runpy.run_path(rigidformer_jax.jax_fixes.__file__)
    assert (compiler.get_compile_options is not None) == (version == "0.10.2")
    assert hasattr(tree_util, "_registry") == (version == "0.12.2")
