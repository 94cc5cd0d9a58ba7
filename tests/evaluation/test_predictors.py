import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.dynamics.rollout import rollout
from rigidformer_jax.evaluation.protocol import EvalCase, free_flight, model_poses, warmup_batches
from rigidformer_jax.evaluation.scores import scene_errors
from tests.recordings import falling


def test_the_model_is_given_the_authors_window(small_model, dataset_of):
    dataset = dataset_of(falling(2, frames=10), falling(1, frames=60))
    expected = rollout(small_model, dataset.window("movi_1", start=0, frames=4, stride=5), 12)
    cases = [EvalCase.of(dataset, stride) for stride in (1, 5, 10)]
    positions, quaternions = model_poses(small_model, warmup_batches(dataset, cases)[1], cases[1])
    np.testing.assert_allclose(positions, expected["positions"][0], atol=1e-6, rtol=0)
    np.testing.assert_allclose(quaternions, expected["quaternions"][0], atol=1e-6, rtol=0)


@given(st.integers(0, 999), st.sampled_from([1, 3, 10]), st.sampled_from([30, 240]))
def test_free_flight_follows_a_falling_spinning_body(dataset_of, seed, stride, rate):
    random, time = np.random.default_rng(seed), np.arange(80)[:, None, None] / rate
    rotations = Rotation.from_rotvec(time * random.uniform(-2, 2, (2, 3))) * Rotation.random(2, rng=seed)
    recording = dataclasses.replace(
        falling(seed, frame_rate=rate),
        positions=time * random.normal(size=(2, 3)) + time**2 * [0, 0, -5],
        quaternions=rotations.as_quat(scalar_first=True) * random.choice([-1, 1], (80, 2, 1)),
    )
    case = EvalCase.of(dataset_of(recording), stride)
    for errors in scene_errors(free_flight(case), case.truth, case.bodies).values():
        assert errors.max() < 1e-8


def test_free_flight_falls_under_each_scenes_own_gravity(dataset_of):
    time = np.arange(80)[:, None, None] / 240
    scenes = [
        dataclasses.replace(
            falling(1, shape=["cube"] * bodies, frames=80),
            positions=np.tile(time**2 / 2 * gravity, (1, bodies, 1)),
            gravity=gravity,
        )
        for bodies, gravity in ((2, (0, 0, -9.81)), (1, (0, 0, -10)), (3, (0.2, 0, -9.7)))
    ]
    case = EvalCase.of(dataset_of(*scenes), 5)
    np.testing.assert_allclose(free_flight(case).positions, case.truth.positions, atol=1e-12, rtol=0)
