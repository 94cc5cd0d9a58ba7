import jax
import numpy as np
import pytest

from porting.stages import padded_bodies
from rigidformer_jax.model.mode import Mode
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.scene.packed import pack
from rigidformer_jax.training.loss import anchor_losses
from tests.training import golden_run
from tests.training.golden_run import GOLDEN, TERMS


@pytest.mark.parametrize(("prefix", "weight_decay"), [("", 0.01), ("wd_", float(GOLDEN["wd_weight_decay"]))])
def test_three_updates_match_the_authors(prefix, weight_decay):
    golden_run.check(*golden_run.run(golden_run.trainer(weight_decay)), prefix)


def test_first_gradient_matches_the_authors():
    trainer = golden_run.trainer()
    gradients, _, _ = jax.jit(trainer.gradients)(golden_run.start(trainer), golden_run.shares(1)[0])
    checked = 0
    for number, whole, columns, sampled in golden_run.samples(gradients):
        if not GOLDEN["exempt"][number]:
            expected, name = GOLDEN["grad"][0, columns], GOLDEN["names"][number]
            assert np.linalg.norm(sampled - expected) <= 2e-4 * np.linalg.norm(expected), name
            assert np.linalg.norm(whole) == pytest.approx(GOLDEN["grad_l2"][0, number], rel=2e-4), name
            checked += 1
    assert checked == 305


def test_rates_of_every_epoch_match_the_authors():
    optimizer = golden_run.trainer().optimizer
    rates = np.stack([optimizer.rate(np.arange(300), multiplier) for multiplier in (1, 10)], axis=1)
    np.testing.assert_allclose(rates, GOLDEN["lr_schedule"], rtol=1e-6)


def test_loss_and_its_gradient_through_the_rigid_fit_match_the_authors():
    batch = as_batch(GOLDEN)
    packed, placement = pack(batch.scenes)
    acceleration = np.zeros((6, len(packed.layout.points), 4, 3), np.float32)
    acceleration[:, placement.slot] = GOLDEN["head_accel"][:, GOLDEN["valid_obj_mask"]]

    def objective(acceleration, packed):
        losses = anchor_losses(acceleration, *packed.unpack(), Mode())
        return losses["loss"], losses

    gradient, losses = jax.jit(jax.grad(objective, has_aux=True))(acceleration, packed)
    np.testing.assert_allclose([losses[term] for term in TERMS], GOLDEN["head_loss"], rtol=2e-5)
    ours = padded_bodies(np.asarray(gradient), batch, placement).swapaxes(0, 1)
    assert np.linalg.norm(ours - GOLDEN["head_grad"]) <= 2e-4 * np.linalg.norm(GOLDEN["head_grad"])
    assert not np.delete(gradient, placement.slot, axis=1).any()
