import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from porting.stages import padded_bodies
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.training.optimizer import global_norm
from rigidformer_jax.training.update import huber_losses
from rigidformer_jax.world.packed import pack
from tests import programs
from tests.training import golden_run
from tests.training.golden_run import GOLDEN, TERMS, stepped

_GOLDEN_RUN = ["-m", "tests.training.golden_run"]


@pytest.fixture(scope="module")
def on_one_device():
    return golden_run.run(golden_run.trainer())


def test_three_updates_match_the_authors(on_one_device):
    golden_run.check(*on_one_device)


def test_the_same_tensors_decay_as_the_authors_and_at_the_same_rates():
    # At the released 0.01, decay moves nothing past the tolerance above. So here it acts alone.
    trainer = golden_run.trainer()
    ones = jax.tree.map(np.ones_like, trainer.kind.blank(trainer.network_config).tensors(nnx.Param))
    optimizer = trainer.optimizer.transformation()
    changes = jax.jit(lambda x: optimizer.update(jax.tree.map(jnp.zeros_like, x), optimizer.init(x), x)[0])(ones)
    samples = list(golden_run.samples(changes))
    assert len(samples) == 308
    for number, whole, _, _ in samples:
        expected = -0.01 * GOLDEN["lr"][0, 0] * GOLDEN["lr_mult"][number] * GOLDEN["decayed"][number]
        np.testing.assert_allclose(whole, expected, rtol=1e-5, err_msg=GOLDEN["names"][number])


def test_the_gradients_norm_counts_every_entry_of_small_and_large_tensors():
    random = np.random.default_rng(0)
    tensors = [
        random.normal(size=shape) / np.prod(shape) ** 0.5 for shape in ((), (5,), (3, 7), (2, 300, 200), (2**15,))
    ]
    np.testing.assert_allclose(global_norm(tensors), np.linalg.norm(np.concatenate(tensors, axis=None)), rtol=1e-5)


def test_two_devices_match_the_author(tmp_path):
    assert "2 devices in 1 processes" in programs.finish(programs.start(_GOLDEN_RUN, cwd=tmp_path, devices=2))


def test_two_processes_match_the_author(tmp_path):
    address = programs.free_address()
    both = [programs.start([*_GOLDEN_RUN, address, 2, index], cwd=tmp_path) for index in range(2)]
    assert all("2 devices in 2 processes" in output for output in programs.finish_all(both))


def test_four_devices_give_the_gradient_of_one(on_one_device, tmp_path):
    assert "4 devices" in programs.finish(programs.start(_GOLDEN_RUN, cwd=tmp_path, devices=4))
    four, one = np.load(tmp_path / "gradient.npz"), on_one_device[1]
    difference = np.sqrt(sum(np.sum((four[name] - one[name]) ** 2) for name in one))
    assert difference <= 2e-5 * GOLDEN["grad_norm"][0]


def test_rates_of_every_epoch_match_the_authors():
    optimizer = golden_run.trainer().optimizer
    rates = np.stack([optimizer.learning_rate_at(np.arange(300), multiplier) for multiplier in (1, 10)], axis=1)
    np.testing.assert_allclose(rates, GOLDEN["lr_schedule"], rtol=1e-6)


def test_loss_and_its_gradient_through_the_rigid_fit_match_the_authors():
    batch = as_batch(GOLDEN)
    world, states, placement = pack(batch.scenes, Points)
    acceleration = np.zeros((6, placement.num_slots, 4, 3), np.float32)
    acceleration[:, placement.slot] = GOLDEN["head_accel"][:, GOLDEN["valid_obj_mask"]]

    def objective(acceleration, world, states):
        losses = huber_losses(stepped(acceleration, world, states), states.at(slice(1, None)), world, Mode())
        return losses["loss"], losses

    gradient, losses = jax.jit(jax.grad(objective, has_aux=True))(acceleration, world, states)
    np.testing.assert_allclose([losses[term] for term in TERMS], GOLDEN["head_loss"], rtol=2e-5)
    ours = padded_bodies(np.asarray(gradient), batch, placement).swapaxes(0, 1)
    assert np.linalg.norm(ours - GOLDEN["head_grad"]) <= 2e-4 * np.linalg.norm(GOLDEN["head_grad"])
    assert not np.delete(gradient, placement.slot, axis=1).any()
