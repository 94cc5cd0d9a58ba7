"""The parts of the fast recipe, each against what it stands for."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import rigidformer_jax as rf
from rigidformer_jax import presets
from rigidformer_jax.cli.configs import read_config
from rigidformer_jax.networks.network import HostRngs, Mode, Network
from rigidformer_jax.networks.rigidformer.network import integrate
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.training.prefetcher import plan_capacities
from rigidformer_jax.training.recipe import check_config, make_batches, make_trainer
from rigidformer_jax.training.update import Trainer, TrainState, distance_losses
from tests import recordings
from tests.training.golden_run import GOLDEN, stepped, windows_of


def drawn(trainer):
    return trainer.kind(trainer.network_config, rngs=HostRngs(np.random.default_rng(0), 0)).tensors()


def test_the_scaled_network_starts_in_free_fall():
    trainer = make_trainer(presets.small(), updates_per_epoch=1, frame_rate=100)
    network = trainer.kind.of(trainer.network_config, trainer.parametrisation.start(drawn(trainer)))
    acceleration = network.predictor.out(np.random.default_rng(0).normal(size=(5, 128)), Mode())
    np.testing.assert_allclose(acceleration, np.tile([0, 0, -10 / 100**2], (5, 1)))


def test_muon_takes_the_hidden_matrices_and_adam_the_rest():
    trainer = make_trainer(presets.small(), updates_per_epoch=1)
    parameters = trainer.kind.blank(trainer.network_config).tensors(nnx.Param)
    states = trainer.state_shapes.optimizer[1].inner_states
    muon, adam = (
        {n for n, x in optax.tree.get(states[kind], "mu").items() if np.shape(x) != (0,)} for kind in ("muon", "adam")
    )
    assert muon ^ adam == parameters.keys()
    assert {"decoder.layers.0.out.kernel", "predictor.scales.memory.kernel", "encoder.wide.dense.kernel"} <= muon
    assert {
        "encoder.film.out.kernel",
        "encoder.trunk_dense.0.kernel",
        "predictor.out.kernel",
        "decoder.registers",
    } <= adam


@dataclasses.dataclass
class Descent:
    learning_rate: float = 1.0

    def learning_rate_at(self, count):
        return 1.0

    def transformation(self):
        return optax.sgd(1.0)


def test_an_update_of_plain_weights_is_that_of_the_scaled_parameters(monkeypatch):
    trainer = dataclasses.replace(make_trainer(presets.small(), updates_per_epoch=1), optimizer=Descent())
    names = "encoder.trunk_dense.0.kernel", "predictor.query.kernel", "encoder.film.hidden.kernel", "decoder.registers"
    weights = {name: x for name, x in drawn(trainer).items() if name in names or name.startswith("predictor.out.")}
    scales = dict.fromkeys(weights, 1) | trainer.parametrisation.scales(weights)

    def loss(weights):
        return sum(jnp.sin(x).sum() for x in weights.values())

    monkeypatch.setattr(Trainer, "_parameters", lambda self, weights: weights)
    monkeypatch.setattr(Trainer, "gradients", lambda *_: (jax.grad(loss)(weights), {"loss": 0.0}, weights))
    moved = jax.jit(lambda: trainer.update(trainer.start(weights, 1.0), None)[0].weights)()
    parameters = jax.tree.map(np.divide, weights, scales)
    gradient = jax.jit(jax.grad(lambda x: loss(jax.tree.map(jnp.multiply, x, scales))))(parameters)
    for name in weights:
        np.testing.assert_allclose(
            moved[name], (parameters[name] - gradient[name]) * scales[name], rtol=1e-5, atol=1e-7
        )


@pytest.mark.parametrize("squared", [0, 0.5])
def test_the_distance_loss_is_in_centimetres_per_frame(squared):
    def loss_of(world, states):
        steps = world.anchor_steps(states)
        wrong = (jnp.diff(steps, axis=0) + world.stride * np.array([0.03, 0, 0.04])) / world.stride**2
        return distance_losses(stepped(wrong, world, states), states.at(slice(1, None)), world, Mode(), squared=squared)

    loss = jax.jit(loss_of)(*windows_of(as_batch(GOLDEN).scenes))["loss"]
    assert loss == pytest.approx(5 - 0.002 + squared * 25, rel=1e-4)


class Uniform(Network):
    """Gives every anchor the same acceleration."""

    def __init__(self, config, *, rngs):
        self.acceleration = nnx.Param(np.zeros(3, np.float32))

    def context(self, layout, shapes, mode):
        return None

    def __call__(self, world, context, state, mode):
        return integrate(world, state, jnp.broadcast_to(self.acceleration.get_value(), world.anchor_steps(state).shape))


@pytest.mark.parametrize(("teacher_forcing", "errors"), [(True, 1), (False, (1 + 2 + 3) / 3)])
def test_without_teacher_forcing_errors_add_up_and_reach_the_steps_that_made_them(teacher_forcing, errors):
    corners = np.indices((2, 2, 2)).reshape(3, -1).T
    path = corners + np.array([0, 0, 1]) - np.arange(5)[:, None, None] ** 2 * np.array([0, 0, 0.01])
    windows = windows_of([rf.Scene.from_points([path.astype(np.float32)], mass=1, friction=0.5, restitution=0.5)])
    trainer = make_trainer(presets.small(), updates_per_epoch=1)
    trainer = dataclasses.replace(trainer, kind=Uniform, losses=distance_losses, teacher_forcing=teacher_forcing)
    state = TrainState(0, {"acceleration": jnp.array([0.01, 0, -0.02])}, None, None, True)
    gradients, losses, _ = jax.jit(trainer.gradients)(state, windows)
    assert losses["loss"] == pytest.approx(errors - 0.002, rel=1e-3)
    assert gradients["acceleration"][0] == pytest.approx(100 * errors, rel=1e-3)


@pytest.mark.parametrize(
    ("preset", "choices"),
    [
        ("tiny", ["windows.sampler=impacts", "loss=distance", "optimizer.factory=muon", "windows.frames=3"]),
        (
            "quickstart",
            [
                *("windows.sampler=uniform", "loss=huber", "windows.frames=4", "training.teacher_forcing=False"),
                *("optimizer.factory=adamw", "optimizer.fusion_multiplier=1"),
            ],
        ),
    ],
)
def test_each_network_takes_the_others_recipe(preset, choices, tmp_path):
    config = read_config(preset, [f"--config.{choice}" for choice in choices])
    check_config(config)
    folder = recordings.write_dataset(tmp_path / "own")
    sampler, packer = make_batches(config, [rf.open_dataset(folder, split="train")])
    windows = packer.pack(sampler.draw(0), *plan_capacities(sampler, packer, devices=1, most=1))
    trainer = make_trainer(config, updates_per_epoch=1)
    state, metrics = jax.eval_shape(trainer.update, trainer.state_shapes, windows)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, trainer.state_shapes)
    assert ("position_rigid" in metrics) == ("loss=huber" in choices)


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_statistics_are_not_measured(frozen):
    config = presets.tiny()
    config.training.freeze_statistics = frozen
    trainer, windows = make_trainer(config, updates_per_epoch=1), jax.device_put(windows_of(as_batch(GOLDEN).scenes))
    weights = trainer.state_shapes.weights
    traced = jax.make_jaxpr(lambda x: trainer.gradients(TrainState(0, x, None, None, True), windows)[2])(weights).jaxpr
    changed = {
        name
        for name, *pair in zip(sorted(weights), traced.invars, traced.outvars, strict=True)
        if pair[0] is not pair[1]
    }
    assert changed == (set() if frozen else trainer.kind.blank(trainer.network_config).tensors(nnx.BatchStat).keys())
