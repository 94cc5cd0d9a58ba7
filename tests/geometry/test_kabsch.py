import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.geometry.kabsch import kabsch
from rigidformer_jax.geometry.quaternions import rotation_matrix

SHAPES = {
    "random": np.random.default_rng(0).normal(size=(4, 3)),
    "symmetric": np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1.0]]),
    "coplanar": np.array([[1, 1, 0], [1, -1, 0], [-1, 1, 0], [-1, -1, 0.0]]),
    "thin": np.array([[1, 0.02, 0], [1, -0.02, 0], [-1, 0, 0.02], [-1, 0, -0.02]]),
}


def rotation(source, target):
    return rotation_matrix(kabsch(source, target)[0])


def fitted(source, target):
    return source @ rotation(source, target).T + kabsch(source, target)[1]


def by_svd(source, target):
    left, _, right = np.linalg.svd((target - target.mean(0)).T @ (source - source.mean(0)))
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right


@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-3, 1.0, 1e3]), shape=st.sampled_from(list(SHAPES)))
def test_a_rigid_motion_is_recovered(seed, scale, shape):
    random, source = np.random.default_rng(seed), scale * SHAPES[shape]
    target = Rotation.random(rng=random).apply(source) + scale * random.normal(size=3)
    np.testing.assert_allclose(fitted(source, target), target, atol=2e-5 * scale)


@given(seed=st.integers(0, 10**6))
def test_unrelated_points_get_a_rotation_as_good_as_an_svds(seed):
    source, target = np.random.default_rng(seed).normal(size=(2, 4, 3))
    assert np.linalg.norm(kabsch(source, target)[0]) == pytest.approx(1, abs=1e-6)
    best = np.sum(((source - source.mean(0)) @ by_svd(source, target).T + target.mean(0) - target) ** 2)
    assert np.sum((fitted(source, target) - target) ** 2) == pytest.approx(best, rel=1e-5)


def test_a_half_turn_is_recovered():
    turn = np.diag([-1.0, -1, 1])
    np.testing.assert_allclose(rotation(SHAPES["random"], SHAPES["random"] @ turn), turn, atol=1e-6)


@jax.jit
def gradient(source, target, weights):
    return jax.grad(lambda target: jnp.sum(weights * rotation(source, target)))(target)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_the_gradient_is_that_of_finite_differences(shape, noise):
    random, source = np.random.default_rng(1), SHAPES[shape]
    target, weights = (
        Rotation.random(rng=random).apply(source) + noise * random.normal(size=(4, 3)),
        random.normal(size=(3, 3)),
    )
    steps = 1e-6 * np.eye(12).reshape(12, 4, 3)
    expected = [np.sum(weights * (by_svd(source, target + h) - by_svd(source, target - h))) / 2e-6 for h in steps]
    np.testing.assert_allclose(gradient(source, target, weights).ravel(), expected, atol=2e-3 * np.abs(expected).max())


def test_padding_gets_the_identity_and_no_gradient():
    zeros = np.zeros((4, 3))
    np.testing.assert_array_equal(rotation(zeros, zeros), np.eye(3))
    np.testing.assert_array_equal(gradient(zeros, zeros, np.ones((3, 3))), zeros)
