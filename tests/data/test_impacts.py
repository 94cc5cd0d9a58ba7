import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.data.sampling.packing import PointPacker, SolidPacker
from rigidformer_jax.data.sampling.samplers import ImpactSampler, ImpactSettings
from rigidformer_jax.data.sampling.tracks import Tracks
from rigidformer_jax.data.sources.prepare import simulate_dataset
from rigidformer_jax.training.prefetcher import plan_capacities

PLAIN = ImpactSettings(3, (1, 5), (1, 1), (1,), (0.45, 0, 0.25, 0.3), 0, 0, 0)
EARLY = dataclasses.replace(PLAIN, frames=4, moment_weights=(0, 1, 0, 1e-9))


def tracks_of(name, count, factory):
    folder = simulate_dataset(name, factory.mktemp(name), meshes=None, limit_per_split=count, workers=1)
    return Tracks([rf.open_dataset(folder, split="train")])


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    return tracks_of("varied", 2, tmp_path_factory)


@pytest.fixture(scope="module")
def thrown(tmp_path_factory):
    return tracks_of("movi_a", 4, tmp_path_factory)


def draw(tracks, settings, seed=0, size=64, **changes):
    return ImpactSampler(tracks, dataclasses.replace(settings, **changes), batch_size=size, seed=seed).draw(0)


def poses(windows):
    return np.concatenate([windows.positions, windows.quaternions], axis=-1)


def rotations(poses):
    return Rotation.from_quat(poses[..., 3:], scalar_first=True).as_matrix()


def test_turned_and_mirrored_steps_keep_shapes_heights_and_distances(varied):
    sampler, packer, (dataset,) = (
        ImpactSampler(varied, PLAIN, batch_size=1, seed=0),
        SolidPacker(varied),
        varied.datasets,
    )
    (capacity,) = plan_capacities(sampler, packer, devices=1, most=1)
    draws, unpack = [sampler.draw(update) for update in range(8)], jax.jit(lambda packed: packed.unpack())
    assert {draw.mirror[0] for draw in draws} == {-1, 1}
    for draw in draws:
        world, states = unpack(packer.pack(draw, capacity))
        recording, parts, pose = dataset.recordings[draw.scene[0]], world.shapes.parts, states.at(1).pose
        count, frame = recording.num_bodies, draw.start[0] + 2 * draw.stride[0]
        np.testing.assert_allclose(pdist(pose.offset[:count]), pdist(recording.positions[frame]), atol=1e-4)
        np.testing.assert_allclose(np.linalg.det(world.shapes.dimensions.axes[:count]), 1, atol=1e-5)
        corners = np.einsum("nij,npj->npi", pose.matrix[parts.owner], parts.corners)
        for body, shape in enumerate(recording.shape):
            own = corners[parts.first[body] :][: parts.counts[body]] + pose.offset[body]
            lowest = recording.world_points(body, dataset.meshes[shape], [frame])[..., 2].min()
            assert own[..., 2].min() == pytest.approx(lowest, abs=1e-4)


def test_points_are_the_recordings_own_mirrored_and_turned_with_frame_0_as_reference(thrown):
    sampler, packer, (dataset,) = (
        ImpactSampler(thrown, PLAIN, batch_size=1, seed=0),
        PointPacker(thrown),
        thrown.datasets,
    )
    (capacity,) = plan_capacities(sampler, packer, devices=1, most=1)
    draws, unpack = [sampler.draw(update) for update in range(8)], jax.jit(lambda packed: packed.unpack())
    assert {draw.mirror[0] for draw in draws} == {-1, 1}
    for draw in draws:
        world, states = unpack(packer.pack(draw, capacity))
        positions, steps = world.shapes.observe(world, states)
        recording, turn = dataset.recordings[draw.scene[0]], Rotation.from_euler("z", draw.angle[0]).as_matrix()
        for body, order in enumerate(dataset.point_orders[draw.scene[0]]):
            numbers = [0, *(draw.start[0] + draw.stride[0] * np.arange(3))]
            points = recording.world_points(body, dataset.meshes[recording.shape[body]], numbers)[:, order]
            found = np.concatenate([world.shapes.reference[None], positions[:1] - steps[:1], positions])[
                :, body, : len(order)
            ]
            np.testing.assert_allclose(found, points * [draw.mirror[0], 1, 1] @ turn.T, atol=2e-5)


def test_impacts_are_drawn_more_often_than_they_happen(varied):
    windows = draw(varied, PLAIN, size=2000, strides=(1,), stride_weights=(1,))
    hit = np.array([np.abs(np.diff(r.positions, 2, axis=0)).max(axis=(1, 2)) > 2e-3 for r in varied.recordings])
    assert hit[windows.scene, windows.start].mean() > 1.3 * hit.mean()


@settings(max_examples=5)
@given(seed=st.integers(0, 1000))
def test_a_rolled_pair_collides_as_it_did_and_its_centre_of_mass_falls_as_it_did(thrown, seed):
    before, after = (draw(thrown, EARLY, seed, rolled_share=share) for share in (0, 1))
    moved = (poses(before) != poses(after)).any(axis=(2, 3))
    assert set(moved.sum(axis=1)) - {0} == {2}
    assert after.present[moved].all()
    old, new = (poses(windows)[moved].reshape(-1, 2, 5, 7).astype(float) for windows in (before, after))
    mass = thrown.mass[before.bodies[moved]].reshape(-1, 2, 1, 1)
    np.testing.assert_allclose(*((mass * x[..., :3]).sum(axis=1) / mass.sum(axis=1) for x in (old, new)), atol=1e-5)
    # Seen from the first body, nothing has changed.
    np.testing.assert_allclose(*(rotations(x[:, 0]).mT @ rotations(x[:, 1]) for x in (old, new)), atol=1e-5)
    offsets = (rotations(x[:, 0]).mT @ (x[:, 1, :, :3] - x[:, 0, :, :3])[..., None] for x in (old, new))
    np.testing.assert_allclose(*offsets, atol=1e-5)

    for row in np.flatnonzero(moved.any(axis=1)):
        centres, radius = poses(after)[row, :, 1:, :3], thrown.radius[after.bodies[row]]
        assert (radius[moved[row]] < centres[moved[row], :, 2].T).all()
        gap = np.linalg.norm(centres[moved[row], None] - centres, axis=-1).min(axis=-1) - radius
        assert (gap > radius[moved[row], None])[:, after.present[row] & ~moved[row]].all()


@settings(max_examples=5)
@given(seed=st.integers(0, 1000))
def test_late_bodies_keep_their_momentum_and_regain_the_true_velocities_in_one_step(thrown, seed):
    late = draw(thrown, EARLY, seed, late_share=1)
    true = thrown.windows(late.scene, late.start, late.stride, frames=4)
    lag = (poses(late) - poses(true))[..., :3] * late.present[..., None, None]
    assert np.abs(lag[:, :, 2] - lag[:, :, 1]).max() > 5e-3
    assert not lag[:, :, 0].any()
    np.testing.assert_allclose(np.diff(lag[:, :, 2:], axis=2), 0, atol=1e-5)
    spins = (rotations(poses(x)[:, :, 3:]) @ rotations(poses(x)[:, :, 2:-1]).mT for x in (late, true))
    np.testing.assert_allclose(*spins, atol=1e-5)

    radius, moments = thrown.radius[late.bodies], thrown.mass[late.bodies, None] * lag[:, :, 2]
    high = ((poses(true)[:, :, 1:, 2].min(axis=2) > radius + 0.3) | ~late.present).all(axis=1)
    assert high.any()
    np.testing.assert_allclose(moments[high].sum(axis=1), 0, atol=1e-3)
    # A body that is late has gone on towards the other.
    centres, hit = poses(true)[:, :, 2, :3], high & (np.abs(moments).max(axis=(1, 2)) > 1e-2)
    assert (np.sum(moments * (centres - centres[:, :1]), axis=(1, 2))[hit] < 0).all()
