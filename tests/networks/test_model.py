import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import rigidformer_jax as rf
from tests.models import converted, tensors_of
from tests.scenes import MATERIAL, tumbling

# The second body takes two tiles.
SCENE = rf.Scene.from_points(tumbling(0, [20, 100]), **MATERIAL)


@pytest.mark.parametrize("view", ["seen", "completed"])
def test_weights_for_partial_views_refuse_whole_shapes(view):
    model = dataclasses.replace(converted(), view=view)
    for use in (lambda: rf.rollout(model, SCENE, 6), lambda: rf.Start.of(model, SCENE)):
        with pytest.raises(rf.InputError, match="trained on the points that one depth camera sees.* not on whole"):
            use()
    model.check_view(view)


def add_in_place(network):
    network.predictor.out.bias[...] += 1


def replace_layer(network):
    out = network.predictor.out
    network.predictor.out = type(out)(out.kernel.get_value(), out.offset + 1)


def update_state(network):
    nnx.update(network.predictor.out, {"bias": network.predictor.out.offset + 1})


@pytest.mark.parametrize("kind", [jax.device_put, np.array], ids=["jax", "numpy"])
@pytest.mark.parametrize("edit", [add_in_place, replace_layer, update_state])
def test_rollouts_get_the_weights_of_an_edited_network(edit, kind):
    model = jax.tree.map(kind, converted())
    before = np.array(model.folded(bodies=2).unflatten().predictor.out.offset)
    edit(model.network)
    np.testing.assert_array_equal(model.folded(bodies=2).unflatten().predictor.out.offset, before + 1)


def test_unchanged_weights_are_folded_once():
    assert converted().folded(bodies=2) is converted().folded(bodies=2)


@pytest.mark.parametrize("device", [None, jax.devices()[0]], ids=["anywhere", "placed"])
def test_a_program_that_reads_folded_weights_compiles_once(device, caplog):
    model = jax.device_put(converted(), device)

    @jax.jit
    def reading(flat):
        return flat.unflatten().predictor.out.offset

    with jax.log_compiles():
        folded = model.folded(bodies=2, reader=reading.lower)
        early = caplog.text.count("XLA compilation of jit(reading)")
        np.testing.assert_array_equal(reading(folded), model.network.predictor.out.offset)
    assert (early, caplog.text.count("XLA compilation of jit(reading)")) == (device is None, 1)


def test_statistics_and_frequencies_get_no_gradient_through_a_rollout():
    model, start = converted(), rf.Start.of(converted(), SCENE)
    fixed = model.network.tensors().keys() - model.network.tensors(nnx.Param).keys()

    def gradients(model):
        tensors = jax.grad(lambda model: rf.pure_rollout(model, start, 2).positions.sum())(model).network.tensors()
        return [tensors[name] for name in fixed]

    assert len(fixed) == 17
    assert not np.concatenate(jax.jit(gradients)(model)).any()


def test_forward_mode_goes_through_a_rollout():
    model, start = converted(), rf.Start.of(converted(), SCENE)

    def positions(velocities):
        return rf.pure_rollout(model, start.replace(velocities=velocities), 2).positions

    # Tracing is what can fail. The values of the pools' own rules are tested with the pools.
    assert jax.eval_shape(jax.jacfwd(positions), start.velocities).shape == (2, 2, 3, 2, 3)


def test_weight_decay_with_the_mask_changes_only_parameters():
    model, decay = jax.device_get(converted()), optax.add_decayed_weights(0.1, mask=rf.Model.trainable)
    changes, _ = decay.update(jax.tree.map(np.zeros_like, model), decay.init(model), model)
    assert {name for name, x in tensors_of(changes).items() if x.any()} == model.network.tensors(nnx.Param).keys()
