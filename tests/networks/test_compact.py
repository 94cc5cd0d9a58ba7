"""The compact network, with the bundled weights."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.data.sources.prepare import simulate_dataset
from rigidformer_jax.engines.varied import varied_meshes
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.primitives import cube
from rigidformer_jax.networks.compact.contacts import Partners
from tests.scenes import MATERIAL


@pytest.fixture(scope="module")
def model():
    return rf.load("compact")


def positions(model, meshes, frames, **start):
    return rf.rollout(model, rf.Scene.from_meshes(meshes, **MATERIAL | start), frames)["positions"][0]


def test_the_bundled_weights_keep_their_score(model, tmp_path):
    simulate_dataset("movi_a", tmp_path, meshes=None, limit_per_split=4, workers=1)
    dataset, errors = rf.open_dataset(tmp_path, split="validation"), []
    for recording in dataset.recordings:
        predicted = rf.rollout(model, dataset.window(recording.name, start=0, frames=4, stride=1), 151)["positions"][0]
        errors.append(np.sqrt(np.mean(np.sum((predicted - recording.positions[:151]) ** 2, axis=-1), axis=-1)))
    # What these weights scored on these four scenes at frames 100 and 150. Collisions amplify rounding.
    np.testing.assert_allclose(np.mean(errors, axis=0)[[100, 150]], [0.0359, 0.0918], rtol=0.15)


def test_far_from_contact_a_body_is_in_free_flight(model):
    path = positions(model, [cube()], 49, positions=[[0, 0, 9]], velocities=[[1, 0, 2]], angular_velocities=[[0, 3, 0]])
    np.testing.assert_allclose(path[48, 0], [0.2, 0, 9 + 0.4 - 0.2], atol=1e-3)


def test_a_stack_stands(model):
    start = np.array([[0, 0, 0.302], [0.02, 0, 0.854], [0, 0.02, 1.306]])
    path = positions(model, [cube()] * 3, 240, positions=start, size=[0.6, 0.5, 0.4])
    assert np.abs(path - start).max() < 0.02


def test_a_small_cube_falls_through_a_ring_but_not_through_its_hull(model):
    ring = varied_meshes()["ring_0"]
    hull = dataclasses.replace(ring, faces=ring.faces[:0])
    top = 2 * ring.vertices[:, 2].max()
    start = {"positions": [[0, 0, top + 0.002], [0, 0, 2 * top + 0.2]], "size": [2, 0.3], "stride": 5}
    through, on_top = (positions(model, [mesh, cube()], 40, **start)[-1, 1, 2] for mesh in (ring, hull))
    assert through == pytest.approx(0.15, abs=0.03)
    assert on_top == pytest.approx(2 * top + 0.15, abs=0.03)


@pytest.mark.parametrize(
    ("mesh", "start", "message"),
    [
        (cube(), {"size": 700, "positions": [[0, 0, 900]]}, "700 m across, .* trained on 0.1 to 3 m"),
        (cube(), {"size": 0.002}, "0.002 m across"),
        (Mesh(cube().vertices * [1, 1, 0], cube().faces), {}, "no volume"),
        (cube(), {"positions": [[0, 2, -1]]}, "under the floor"),
        (cube(), {"velocities": [[2000, 0, 0]]}, "moves at 2000 m/s"),
        (cube(), {"restitution": 1.5}, "restitution is 1.5"),
    ],
)
def test_a_scene_far_outside_the_training_data_is_refused(model, mesh, start, message):
    with pytest.raises(rf.InputError, match=f"body 0: .*{message}"):
        positions(model, [mesh], 10, **{"positions": [[0, 0, 2]]} | start)


def test_short_and_long_groups_exchange_the_same_values():
    random = np.random.default_rng(0)
    slot, values = random.integers(4, size=(8, 6)) + np.repeat([0, 4], 4)[:, None], random.normal(size=(8, 3))
    short, long = Partners(slot, 4), Partners(slot, 100)
    contacts = short.of(values.astype(np.float32))
    np.testing.assert_allclose(contacts[:, -6:], values[slot], rtol=1e-6)
    np.testing.assert_allclose(long.of(jnp.asarray(values)), contacts, rtol=1e-6)
    np.testing.assert_allclose(short.received(contacts), np.bincount(slot.ravel())[:, None] * values, rtol=1e-5)
    np.testing.assert_allclose(long.received(contacts), short.received(contacts), rtol=1e-5)
