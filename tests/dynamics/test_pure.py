import dataclasses
import functools

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.geometry.primitives import cube, sphere
from tests.models import converted
from tests.scenes import MATERIAL

VARIED = ("velocities", "angular_velocities", "mass", "friction", "restitution")
STEPS = 6
# A spinning ball that hits a cube, while the cube's corner hits the floor.
SCENE = rf.Scene.from_meshes(
    [cube(), sphere()],
    positions=[[0, 0, 0.88], [1.2, 0.1, 1.03]],
    quaternions=[np.array([0.9, 0.3, 0.2, 0.1]) / np.sqrt(0.95), [1, 0, 0, 0]],
    velocities=[[0.5, 0, -2], [-2, 0.2, 0]],
    angular_velocities=[[0, 0.5, 0], [1, 0, 2]],
    stride=5,
    **MATERIAL,
)


@pytest.fixture(scope="module", params=["released", "compact"])
def model(request):
    return converted() if request.param == "released" else rf.load("compact")


def outcome(values, model, start, steps=STEPS):
    poses = rf.pure_rollout(model, start.replace(**values), steps)
    return jnp.sum(poses.positions[-1] * jnp.array([[1, 2, 3], [-2, 1, 1]])) + jnp.sum(poses.rotations[-1, :, 0]), poses


def test_poses_are_those_of_rollout_and_gradients_those_of_finite_differences(model):
    rolled_out = rf.rollout(model, SCENE, 2 + STEPS)["positions"][0, 2:]
    # In float64, a step can be small enough not to cross a change of nearest point or of contact.
    with jax.enable_x64():
        model, start = jax.tree.map(
            lambda x: jnp.asarray(x, float) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x,
            (model, rf.Start.of(model, SCENE)),
        )
        values = {name: getattr(start, name) for name in VARIED}
        flat, unflatten = jax.flatten_util.ravel_pytree(values)
        gradient, poses = jax.jit(jax.grad(outcome, has_aux=True))(values, model, start)
        np.testing.assert_allclose(poses.positions, rolled_out, atol=1e-4)
        trials = jax.vmap(unflatten)(flat + 1e-6 * jnp.concatenate([jnp.eye(len(flat)), -jnp.eye(len(flat))]))
        up, down = jax.jit(jax.vmap(outcome, (0, None, None)))(trials, model, start)[0].reshape(2, -1)
        for name, expected in unflatten((up - down) / 2e-6).items():
            assert np.abs(expected).max() > 1e-4, name
            np.testing.assert_allclose(gradient[name], expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)


def test_a_gradient_over_480_steps_keeps_only_the_state_of_each():
    model = converted()
    start = rf.Start.of(model, SCENE)

    def kept_bytes(steps):
        run = functools.partial(outcome, model=model, start=start, steps=steps)
        kept = jax.eval_shape(lambda values: jax.vjp(run, values, has_aux=True)[1], {"velocities": start.velocities})
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(kept))

    # The state, and what turns its quaternions into matrices. One frame of points would be twelve states.
    assert 0 < kept_bytes(480) - kept_bytes(10) <= 470 * 4 * sum(x.nbytes for x in jax.tree.leaves(start.state))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"velocities": np.zeros(3)}, r"velocities has shape \[3\], but \[2, 3\]"),
        ({"mass": [1]}, r"mass has shape \[1\], but \[2\]"),
        ({"mass": [1, -1]}, "body 1: its mass is -1"),
        ({"mass": [[1, 1], [0, 1]]}, "body 0: its mass is 0"),
        ({"friction": jnp.array([-0.5, 1])}, "body 0: its friction is -0.5"),
        ({"restitution": [0, np.inf]}, "body 1: its restitution is inf"),
        ({"angular_velocities": [[0, 0, 0], [0, np.nan, 0]]}, "body 1: angular_velocities holds nan"),
        ({"velocity": np.zeros((2, 3))}, "no velocity to vary"),
    ],
)
def test_values_that_a_scene_would_refuse_are_refused_by_replace(model, values, message):
    with pytest.raises(rf.InputError, match=message):
        rf.Start.of(model, SCENE).replace(**values)


@pytest.mark.parametrize("values", [{"restitution": [1.5, 0]}, {"velocities": [[200, 0, 0], [0, 0, 0]]}])
def test_replace_keeps_to_the_scope_of_the_network(values):
    with pytest.raises(rf.InputError, match="body 0: its? (restitution is 1.5|moves at 200)"):
        rf.Start.of(rf.load("compact"), SCENE).replace(**values)
    ((name, value),) = values.items()
    np.testing.assert_array_equal(getattr(rf.Start.of(converted(), SCENE).replace(**values), name), value)


def test_a_start_that_was_changed_as_a_pytree_is_checked_too():
    start = dataclasses.replace(rf.Start.of(converted(), SCENE), mass=np.array([1.0, -2.0]))
    with pytest.raises(rf.InputError, match="body 1: its mass is -2"):
        rf.pure_rollout(converted(), start, 2)


def test_a_start_for_the_other_network_is_refused(model):
    other = converted() if model.network.kind == "compact" else rf.load("compact")
    with pytest.raises(rf.InputError, match=f"made for a {other.network.kind} network"):
        jax.jit(rf.pure_rollout, static_argnums=2)(model, rf.Start.of(other, SCENE), 2)
