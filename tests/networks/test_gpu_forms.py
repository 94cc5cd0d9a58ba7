"""The forms that a GPU computes in give what the plain ones do. A CPU can run both."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rigidformer_jax as rf
from rigidformer_jax import backend
from rigidformer_jax.geometry.quaternions import product, rotation_matrix
from rigidformer_jax.networks import layers
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.precision import matmul, stored
from rigidformer_jax.networks.rigidformer import attention
from rigidformer_jax.networks.rigidformer.tiles import body_max, body_max_and_sum
from rigidformer_jax.world.capacity import Sizes
from tests.world.test_placement import laid_out


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tiles_of(points):
    return laid_out(Sizes(np.array([len(points)]), np.array(points)))[1]


@pytest.mark.parametrize("written_for", ["cpu", "gpu"])
@pytest.mark.parametrize(("points", "starts"), [([130, 20, 100], [3, 4, 6]), ([60, 20, 8], [1, 2, 3])])
def test_pools_and_their_derivatives_are_those_of_plain_reductions(written_for, points, starts, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: written_for)
    tiles = tiles_of(points)
    (x, direction), weights = normal(0, 2, 2, len(tiles.owner), 8, 5), normal(1, 2, 2, 3, 5)

    def ours(x):
        return jnp.sum(weights * jnp.stack(body_max_and_sum(x, tiles))[:, :, :3])

    def plain(x):
        pools = [[pool(body, axis=(1, 2)) for body in jnp.split(x, starts, axis=1)[:3]] for pool in (jnp.max, jnp.sum)]
        return jnp.sum(weights * jnp.array(pools).swapaxes(1, 2))

    def results(f):
        return jax.jit(lambda x: (*jax.jvp(f, (x,), (direction,)), jax.grad(f)(x)))(x)

    for actual, expected in zip(results(ours), results(plain), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("written_for", ["cpu", "gpu"])
def test_the_first_of_equal_maxima_takes_the_whole_gradient(written_for, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: written_for)
    tiles = tiles_of([60, 20, 8])
    x = np.random.default_rng(0).integers(3, size=(2, len(tiles.owner), 7, 5)).astype(np.float32)
    gradient = jax.jit(jax.grad(lambda x: body_max(x, tiles).sum()))(x)
    np.testing.assert_array_equal(gradient, np.arange(7)[:, None] == x.argmax(axis=2, keepdims=True))


def test_the_compiler_knows_every_option_for_a_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        options = backend.update_options() | rf.load("hybrid").compiler_options
        for bodies, tuned in ((8, True), (800, True), (8, False)):
            options |= backend.rollout_options("high", bodies=bodies, tuned=tuned)
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2


def test_forms_are_those_of_the_device_that_the_user_chose(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert backend.resolve("high") == "high"
    for chosen in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(chosen):
            assert backend.resolve("high") == "highest" and backend.update_options() == {}


@pytest.mark.parametrize(
    ("bodies", "is_placed", "on_host"),
    [([16], False, True), ([3] * 64, False, True), ([17], False, False), ([3] * 99, False, False), ([3], True, False)],
)
def test_a_solver_keeps_a_few_small_scenes_on_the_host(bodies, is_placed, on_host, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    weights = jax.device_put([np.ones(2)], jax.devices()[0] if is_placed else None)
    with backend.solver_device(weights, bodies=sum(bodies), largest=max(bodies)):
        assert (backend.slots_per_core() is not None) == on_host


def test_the_pools_gradient_scatters_nothing_and_keeps_nothing_for_each_point(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    tiles = tiles_of([130, 20, 100])
    x = normal(0, 2, len(tiles.owner), 32, 40)

    def total(x):
        return sum(pool.sum() for pool in body_max_and_sum(x, tiles))

    assert "scatter" not in jax.jit(jax.grad(total)).lower(x).as_text()
    kept = [jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(total, x)[1], points)) for points in (x, x[:, :, :8])]
    assert kept[0] and kept[0] == kept[1]


def test_quaternions_give_what_they_do_on_the_host_and_their_gradient_scatters_nothing():
    def composed(pair):
        return rotation_matrix(product(*pair))

    pair = normal(0, 2, 5, 4)
    np.testing.assert_allclose(jax.jit(composed)(pair), composed(pair), atol=1e-6)
    assert "stablehlo.scatter" not in jax.jit(jax.jacrev(composed)).lower(pair).as_text()


@pytest.mark.parametrize(
    ("rows", "masked"), [(4, False), (12, True), (40, True)], ids=["few keys", "few scores", "blocks"]
)
def test_attention(rows, masked, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for name in ("_QUERIES_AT_ONCE", "_MANY_KEYS"):
        monkeypatch.setattr(attention, name, 16)
    query, key, value = normal(0, 3, 2, rows, 2, 6)
    scene = np.random.default_rng(0).integers(3, size=(2, rows))
    mask = attention.SameScene(scene, scene) if masked else None
    seen = scene[:, None, :, None] == scene[:, None, None] if masked else None
    expected = jax.nn.dot_product_attention(query, key, value, mask=seen)
    actual = jax.jit(lambda *x: attention._mix_in_blocks(*x, mask, Mode()))(query, key, value)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_gradients_of_a_bias_and_of_moments_are_the_plain_ones(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, weights, bias = normal(0, 2, 3, 8, 5), normal(1, 2, 5, 5), normal(2, 2, 5)

    def ours(x, bias):
        return jnp.sum(weights * layers._gram(layers._plus_bias_of_many_rows(x, bias)))

    def plain(x, bias):
        rows = x.reshape(2, -1, 5) + bias[:, None]
        return jnp.sum(weights * (rows.mT @ rows))

    actual, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, bias) for f in (ours, plain))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@jax.jit
def in_two_passes(x, kernels):
    stack = stored(kernels, "high", "split")
    assert jnp.bfloat16 in [x.dtype for x in jax.tree.leaves(stack)], "step would differentiate through it"
    return matmul(x, stack, "high"), matmul(x[1], stack[1], "high")


@given(inputs=st.floats(-2, 5), weights=st.floats(-20, 20), seed=st.integers(0, 10**6))
def test_two_float16_passes_are_within_a_hundred_thousandth_at_any_scale(inputs, weights, seed):
    x, kernels = np.float32(10**inputs) * normal(seed, 2, 9, 271), np.float32(10**weights) * normal(1, 2, 271, 64)
    kernels[0] /= 1e6
    exact, (stack, one) = x.astype(float) @ kernels, in_two_passes(x, kernels)
    for actual, expected in zip((*stack, one), (*exact, exact[1]), strict=True):
        assert np.linalg.norm(np.asarray(actual) - expected) < 1e-5 * np.linalg.norm(expected)


def test_two_passes_keep_zeros_and_do_not_hide_an_overflow():
    x, kernels = normal(0, 2, 9, 271), normal(1, 2, 271, 64)
    x[1, 0, 0], kernels[0] = 2e6, 0
    stack = np.asarray(in_two_passes(x, kernels)[0])
    assert not stack[0].any() and not np.isfinite(stack[1, 0]).any() and np.isfinite(stack[1, 1:]).all()
