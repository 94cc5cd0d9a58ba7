"""`reset` and `step`, for both networks."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.geometry.primitives import cube, sphere
from tests.models import converted
from tests.scenes import MATERIAL

STEPS = 12
OFF_CENTRE = np.array([0.4, -0.2, 0.1])


def scene(shift=(0, 0, 0), **changes):
    """A spinning ball that hits a cube, while the cube's corner hits the floor. The ball's origin is beside it."""
    start = {
        "positions": np.array([[0, 0, 0.88], [0.8, 0.3, 0.93]]) + shift,
        "quaternions": [np.array([0.9, 0.3, 0.2, 0.1]) / np.sqrt(0.95), [1, 0, 0, 0]],
        "velocities": [[0.5, 0, -2], [-2, 0.2, 0]],
        "angular_velocities": [[0, 0.5, 0], [1, 0, 2]],
    }
    return rf.Scene.from_meshes([cube(), sphere().vertices + OFF_CENTRE], **start | MATERIAL | {"stride": 5} | changes)


@pytest.fixture(scope="module", params=["released", "compact"])
def model(request):
    return converted() if request.param == "released" else rf.load("compact")


def chained(model, world, state):
    return jax.lax.scan(lambda state, _: (rf.step(model, world, state),) * 2, state, length=STEPS)[1]


scanned = jax.jit(chained)


def test_reset_gives_the_last_frame_and_the_velocities_of_the_centres_of_mass(model):
    given = scene()
    world, state = rf.reset(model, given)
    np.testing.assert_allclose(state.positions, given.positions[1], atol=1e-6)
    centres = given.bodies[1].points.mean(axis=1)
    np.testing.assert_allclose(state.velocities[1], (centres[1] - centres[0]) * 48, atol=1e-3)
    np.testing.assert_allclose(state.angular_velocities, [[0, 0.5, 0], [1, 0, 2]], atol=1e-5)
    assert (world.time_step, world.floor, world.gravity.tolist()) == (np.float32(5 / 240), rf.Floor(), [0, 0, -10])


def test_chained_steps_are_the_rollout_also_far_from_the_origin(model):
    near, far = (scanned(model, *rf.reset(model, scene(shift))) for shift in ([0, 0, 0], [300.37, -299.1, 0]))
    expected = rf.rollout(model, scene(), 2 + STEPS)
    np.testing.assert_allclose(near.positions, expected["positions"][0, 2:], atol=2e-5)
    np.testing.assert_allclose(near.quaternions, expected["quaternions"][0, 2:], atol=2e-5)
    # Only what is handed out is rounded to float32's 3e-5 m out there. None of that reaches the next step.
    np.testing.assert_allclose(far.positions, np.float64(near.positions) + [300.37, -299.1, 0], atol=4e-5, rtol=0)
    np.testing.assert_allclose(far.velocities, near.velocities, atol=1e-5)


def test_a_constant_origin_is_not_simplified_away():
    world, state = rf.reset(converted(), scene([300.37, -299.1, 0]))
    packed = world.packing.pack(state)
    moved = packed._replace(centres=packed.centres + 1e-6)
    again = jax.jit(lambda packed: world.packing.pack(world.packing.unpack(packed)))(moved)
    np.testing.assert_allclose(again.centres[:2], moved.centres[:2], atol=1e-7, rtol=0)


def test_scenes_of_one_world_move_as_each_does_alone(model):
    scenes = [scene(), scene(stride=1, mass=[3, 1]), scene([5, 0, 0.5])]
    world, state = rf.reset(model, scenes)
    np.testing.assert_allclose(world.time_step * 240, [5, 5, 1, 1, 5, 5])
    alone = [scanned(model, *rf.reset(model, each)).positions[0] for each in scenes[::2]]
    np.testing.assert_allclose(
        rf.step(model, world, state).positions[np.r_[0:2, 4:6]], np.concatenate(alone), atol=1e-5
    )


def test_a_floor_at_another_height_and_the_earths_gravity_change_nothing_else(model):
    world, state = rf.reset(model, scene([0, 0, 0.75], floor=rf.Floor(height=0.75)))
    expected = scanned(model, *rf.reset(model, scene())).positions + np.array([0, 0, 0.75])
    np.testing.assert_allclose(scanned(model, world.replace(gravity=9.81), state).positions, expected, atol=2e-5)


def test_replaced_values_act_as_those_of_a_scene_do_and_compile_nothing(model):
    chex.clear_trace_counter()
    counted = jax.jit(chex.assert_max_traces(n=1)(lambda *inputs: scanned(*inputs)))
    world, state = rf.reset(model, scene())
    other_world, other = rf.reset(model, scene([0.3, 0, 0.2], mass=[2, 5], friction=0.1))
    moved = state.replace(positions=other.positions, velocities=other.velocities)
    result = counted(model, world.replace(mass=[2, 5], friction=0.1), moved).velocities
    assert np.abs(result - counted(model, world, moved).velocities).max() > 1e-2
    # The paper's network also sees where the scene began, which stays as it was.
    if model.network.kind == "compact":
        np.testing.assert_allclose(result, counted(model, other_world, other).velocities, atol=1e-3)


def test_forward_and_reverse_derivatives_agree_and_reach_the_world_the_state_and_the_weights(model):
    world, state = rf.reset(model, scene())

    def outcome(model, friction, state):
        return rf.step(model, world.replace(friction=friction), state).velocities[1, 0]

    inputs = model, world.friction, state
    gradients = jax.jit(jax.grad(outcome, (0, 1, 2)))(*inputs)
    squares = [sum(jnp.sum(x**2) for x in jax.tree.leaves(each)) for each in gradients]
    assert min(squares) > 0
    slope = jax.jit(lambda inputs, direction: jax.jvp(outcome, inputs, direction)[1])(inputs, gradients)
    np.testing.assert_allclose(slope, sum(squares), rtol=1e-3)


def test_derivatives_do_not_go_through_kernels_that_were_folded_into_bfloat16():
    model = dataclasses.replace(converted(), precision="bfloat16")
    world, state = rf.reset(model, scene())

    def outcome(model, state):
        return chained(model, world, state).velocities[0, 1, 0]

    # Where the weights are made in the same trace as the step, they are never folded.
    unfolded = jax.jit(jax.grad(lambda state, model: jax.jit(rf.step)(model, world, state).velocities[1, 0]))(
        state, model
    )
    folded = jax.jit(jax.grad(lambda state, model: outcome(model, state)))(state, model)
    assert np.abs(unfolded.positions).max() > 0
    np.testing.assert_allclose(folded.positions, unfolded.positions, atol=1e-5 * np.abs(unfolded.positions).max())


def test_a_loop_folds_the_weights_once_and_not_in_every_step():
    (loop,) = (
        eqn
        for eqn in jax.make_jaxpr(chained)(converted(), *rf.reset(converted(), scene())).eqns
        if "length" in eqn.params
    )
    body = str(loop.params["jaxpr"])
    assert "name=_advance" in body
    assert "name=fold" not in body
    assert "name=_context" not in body


def test_a_traced_gravity_that_the_weights_do_not_know_gives_nan():
    model = converted()
    world, state = rf.reset(model, scene())
    states = jax.vmap(lambda gravity: rf.step(model, world.replace(gravity=gravity), state))(jnp.array([9.81, 1.62]))
    assert np.isfinite(states.positions[0]).all()
    assert np.isnan(states.positions[1]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gravity": 1.62}, r"gravity is \[0.0, 0.0, -1.62\] m/s², but the weights were trained for"),
        ({"gravity": [0, -10, 0]}, "gravity is"),
        ({"gravity": [0, 10]}, r"gravity has shape \[2\]"),
        ({"gravity": np.nan}, "gravity holds nan"),
        ({"floor": None}, "the floor is None"),
        ({"floor": 0.5}, "floor must be a Floor or None"),
        ({"floor": rf.Floor(friction=0.6)}, "trained for one with a friction of 0.3"),
        ({"floor": rf.Floor(friction=-1)}, "the floor: its friction is -1"),
        ({"stride": 2}, "its stride is 2"),
    ],
)
def test_reset_refuses_what_the_weights_were_not_trained_for(model, changes, message):
    with pytest.raises(rf.InputError, match=message):
        rf.reset(model, scene(**changes))


def test_what_a_step_cannot_do_is_refused(model):
    world, state = rf.reset(model, scene())
    attempts = {
        "not trained with forces": lambda: rf.step(model, world, state, rf.Control(forces=np.zeros((2, 3)))),
        "not trained with torques": lambda: rf.rollout(model, scene(), 5, controls=rf.Control(torques=np.ones(3))),
        "then the world and the state": lambda: rf.step(model, state, world),
        "differ in their gravity": lambda: rf.reset(model, [scene(), scene(gravity=9.81)]),
        "gravity is": lambda: world.replace(gravity=3),
        "no time_step to vary": lambda: world.replace(time_step=0.1),
        "body 1: its quaternion": lambda: state.replace(quaternions=[[1, 0, 0, 0], [0, 0, 0, 0]]),
        "body 0: its mass is -1": lambda: rf.step(model, dataclasses.replace(world, mass=-world.mass), state),
        r"positions has shape \[1, 2, 3\]": lambda: rf.step(model, world, jax.tree.map(lambda x: x[None], state)),
        "its stride is 5": lambda: rf.step(dataclasses.replace(model, strides=(1,)), world, state),
    }
    for message, attempt in attempts.items():
        with pytest.raises(rf.InputError, match=message):
            attempt()
