import jax.numpy as jnp
import numpy as np
import pytest

from rigidformer_jax.networks.network import Mode


def test_dropout_drops_a_tenth_keeps_the_mean_and_draws_independently():
    first, second = (Mode(dropout_rate=0.1, dropout_seed=jnp.uint32(seed)) for seed in ([1, 2], [2, 2]))
    draws = np.array([mode.dropout(jnp.ones((400, 500))) for mode in (first, first, second)])
    assert np.mean(draws == 0) == pytest.approx(0.1, abs=0.002)
    assert draws.mean() == pytest.approx(1, abs=0.002)
    related = [*draws, np.roll(draws[0], 1, axis=0), np.roll(draws[0], 1, axis=1), np.roll(draws[2], 1, axis=1)]
    np.testing.assert_allclose(np.corrcoef(np.reshape(related, (6, -1))), np.eye(6), atol=0.01)


def test_inference_drops_nothing():
    np.testing.assert_array_equal(Mode().dropout(jnp.ones(100)), 1)
