import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import rigidformer_jax as rf
from rigidformer_jax.data.simulation import simulate_dataset
from rigidformer_jax.data.steps import StepSampler, StepSettings
from rigidformer_jax.geometry.kabsch import kabsch
from rigidformer_jax.training.capacities import plan_capacities


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = simulate_dataset("varied", tmp_path_factory.mktemp("varied"), meshes=None, limit_per_split=2, workers=1)
    return rf.open_dataset(folder, split="train")


def test_turned_and_mirrored_steps_keep_shapes_heights_and_distances(dataset):
    sampler = StepSampler([dataset], StepSettings((1, 5), (1, 1), (1,), 0.0), batch_size=1, seed=0)
    (capacity,) = plan_capacities(sampler, devices=1, most=1)
    draws = [sampler.draw(update) for update in range(8)]
    assert {draw.mirror[0] for draw in draws} == {-1, 1}
    for draw in draws:
        bodies, frames = jax.jit(lambda steps: steps.unpack())(sampler.pack(draw, capacity))
        recording, solids = dataset.recordings[draw.scene[0]], bodies.solids
        pose = kabsch(solids.shapes.anchors, frames[2])
        np.testing.assert_allclose(pose.apply(solids.shapes.anchors), frames[2], atol=2e-5)
        count, frame = recording.num_bodies, draw.start[0] + 2 * draw.stride[0]
        np.testing.assert_allclose(pdist(pose.translation[:count]), pdist(recording.positions[frame]), atol=1e-4)
        corners = np.einsum("nij,npj->npi", pose.rotation[solids.parts.owner], solids.corners)
        for body, shape in enumerate(recording.shape):
            own = corners[solids.parts.first[body] :][: solids.parts.counts[body]] + pose.translation[body]
            lowest = recording.world_points(body, dataset.meshes[shape], [frame])[..., 2].min()
            assert own[..., 2].min() == pytest.approx(lowest, abs=1e-4)


def test_impacts_are_drawn_more_often_than_they_happen(dataset):
    draw = StepSampler([dataset], StepSettings((1,), (1,), (1,), 0.0), batch_size=2000, seed=0).draw(0)
    hit = np.array([np.abs(np.diff(r.positions, 2, axis=0)).max(axis=(1, 2)) > 2e-3 for r in dataset.recordings])
    assert hit[draw.scene, draw.start].mean() > 1.3 * hit.mean()
