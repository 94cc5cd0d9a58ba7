"""The forms that a GPU computes in give what the plain ones do. A CPU can run both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rigidformer_jax.model import attention, pooling
from rigidformer_jax.model.mode import Mode
from rigidformer_jax.model.precision import matmul, stored
from rigidformer_jax.scene.capacity import Sizes, shared_capacity
from rigidformer_jax.scene.placement import place


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("written_for", ["cpu", "gpu"])
def test_pools_and_their_gradients_are_those_of_plain_reductions(written_for, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: written_for)
    sizes = Sizes(np.array([3]), np.array([130, 20, 100]))
    layout = place(sizes, np.array([1]), shared_capacity(sizes)).layout
    x, weights = normal(0, 2, len(layout.owner), 8, 5), normal(1, 2, 2, 3, 5)

    def ours(x):
        return jnp.sum(weights * jnp.stack(pooling.body_max_and_sum(x, layout))[:, :, :3])

    def plain(x):
        pools = [[pool(body, axis=(1, 2)) for body in (x[:, :3], x[:, 3:4], x[:, 4:6])] for pool in (jnp.max, jnp.sum)]
        return jnp.sum(weights * jnp.array(pools).swapaxes(1, 2))

    for actual, expected in zip(*(jax.jit(jax.value_and_grad(f))(x) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "masked"), [(4, False), (12, True), (40, True)], ids=["few keys", "few scores", "blocks"]
)
def test_attention(rows, masked, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 16)
    query, key, value = normal(0, 3, 2, rows, 2, 6)
    scene = np.random.default_rng(0).integers(3, size=(2, rows))
    mask = attention.same_scene(scene, scene) if masked else None
    expected = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None] if masked else None)
    actual = jax.jit(lambda *x: attention._mix_in_blocks(*x, mask, Mode()))(query, key, value)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_three_passes_are_a_hundred_times_closer_than_one():
    x, kernel = normal(0, 4, 9, 271), normal(1, 4, 271, 16)
    forms = {"high": "split", "bfloat16": "plain"}
    errors = [np.abs(matmul(x, stored(kernel, p, form), p) - x @ kernel).max() for p, form in forms.items()]
    assert errors[0] < errors[1] / 100
