import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax.data.scenes import cut, recorded_drive, recorded_scene, recorded_scenes
from rigidformer_jax.geometry.quaternions import rotate
from rigidformer_jax.physics.flight import orientation_after
from tests.lab import driven
from tests.recordings import MESHES, falling

ORDERS = [np.arange(len(MESHES["cube"].vertices))] * 3
CENTRES = np.array([[0.02, 0, -0.01], [np.nan] * 3, [0, 0.03, 0]])


@given(st.lists(st.integers(0, 2), unique=True), st.slices(7))
def test_a_cut_carries_every_field(bodies, frames):
    whole = dataclasses.replace(driven(7), centres_of_mass=CENTRES, material=("a", "b", "c"))
    part = cut(whole, bodies, frames)
    for key, values in vars(whole).items():
        if np.shape(values)[:2] == (7, 3):
            values = values[frames][:, bodies]
        elif np.shape(values)[:1] == (3,) and key != "gravity":
            values = np.array(values)[bodies]
        np.testing.assert_array_equal(getattr(part, key), values, err_msg=key)


def test_each_window_has_its_own_frames_and_all_that_the_recording_states():
    recording, windows = dataclasses.replace(driven(), centres_of_mass=CENTRES), [range(1), range(0, 30, 10)]
    for window, scene in zip(windows, recorded_scenes(recording, MESHES, ORDERS, windows), strict=True):
        np.testing.assert_array_equal(scene.positions, recording.positions[window])
        np.testing.assert_array_equal(scene.exact.velocities[..., 1, :], recording.angular_velocities[window])
        np.testing.assert_allclose(scene.exact.centres_of_mass, np.nan_to_num(CENTRES), atol=1e-9)
        assert (scene.stride, scene.gravity, scene.floor) == (window.step, recording.gravity, recording.floor)
        assert [body.kinematic for body in scene.bodies] == [True, False, False]


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 5))
def test_steering_leads_along_the_recorded_path(seed, given, stride):
    tumbling = falling(seed, shape=["cube"] * 3)
    recording = dataclasses.replace(
        driven().with_poses(tumbling.positions, tumbling.quaternions), centres_of_mass=CENTRES
    )
    scene = recorded_scene(recording, MESHES, ORDERS, range(0, given * stride, stride))
    _, controls, steering = recorded_drive(recording, scene, 4)
    centre, quaternion = scene.exact.centres[-1, 0] + scene.origin, scene.quaternions[-1, 0]
    for linear, angular in steering[:, 0]:
        centre, quaternion = centre + scene.time_step * linear, orientation_after(quaternion, angular, scene.time_step)
    last = (given + 3) * stride
    np.testing.assert_allclose(centre - rotate(CENTRES[0], quaternion), recording.positions[last, 0], atol=1e-6)
    assert np.isnan(steering[:, 1:]).all()
    np.testing.assert_allclose(controls.forces[-1], recording.forces[last - stride : last].mean(axis=0))
