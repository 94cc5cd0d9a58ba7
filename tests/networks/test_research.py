"""The names for users' own loops: parameters, saving, subclasses, features and windows."""

import dataclasses
import itertools
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rigidformer_jax as rf
from porting.convert import convert
from rigidformer_jax.networks.compact.network import CompactConfig
from tests import golden, recordings
from tests.models import converted, tensors_of
from tests.scenes import MATERIAL, tumbling

SIZES = golden.CONFIGS["small"]


class Same(rf.RigidFormer):
    pass


class Wider(rf.RigidFormer):
    def __init__(self, config, *, rngs):
        self.embed = nnx.Linear(3, 2, rngs=rngs)
        super().__init__(config, rngs=rngs)

    def features(self, points):
        return jnp.concatenate([self.embed(points.properties), super().features(points)], axis=-1)


def model_of(kind, config=SIZES):
    return rf.Model(kind.blank(config), (1,), 240.0, "zeros")


def test_with_params_replaces_some_and_leaves_the_model_as_it_was():
    model, name = converted(), "decoder.registers"
    assert not any(key.endswith((".mean", ".variance", "frequencies")) for key in model.params)
    before, other = tensors_of(model), model.with_params({name: model.params[name] + 1})
    np.testing.assert_equal(tensors_of(other), before | {name: before[name] + 1})
    np.testing.assert_equal(tensors_of(model), before)
    for params, message in (({"frequencies": 0}, "no parameter 'frequencies'"), ({name: np.zeros(3)}, "has shape")):
        with pytest.raises(rf.InputError, match=message):
            model.with_params(params)


def test_saved_weights_say_whether_they_were_changed_and_only_then(tmp_path):
    model, edited = converted(), dataclasses.replace(converted(), network=nnx.clone(converted().network))
    edited.network.decoder.registers[0, 0] += 1
    changed = f"{model.source}, then changed by the user's own code"
    cases = [
        (model, model.source),
        (dataclasses.replace(model, precision="bfloat16", strides=(1,)), model.source),
        (model.with_params({}).with_params(model.params), changed),
        (jax.tree.map(lambda x: 2 * x, model), changed),
        (edited, changed),
        (dataclasses.replace(edited, source="mine"), "mine"),
    ]
    for index, (each, source) in enumerate(cases):
        rf.save(each, tmp_path / f"{index}.safetensors")
        again = rf.load(tmp_path / f"{index}.safetensors")
        assert again.source == source
        np.testing.assert_equal(tensors_of(again), tensors_of(each))


def test_two_files_of_one_source_can_be_averaged(tmp_path):
    for factor in (1, 3):
        rf.save(
            jax.tree.map(lambda x, f=factor: f * np.array(x), converted()),
            tmp_path / f"{factor}.safetensors",
            source="a seed",
        )
    mean = jax.tree.map(lambda *both: np.mean(both, axis=0), *map(rf.load, tmp_path.iterdir()))
    np.testing.assert_allclose(mean.params["decoder.registers"], 2 * converted().params["decoder.registers"], rtol=1e-6)


def test_save_refuses_what_could_not_be_loaded_or_would_overwrite(tmp_path):
    (tmp_path / "there.safetensors").write_text("mine")
    for model, name, message in (
        (converted(), "there.safetensors", "never overwritten"),
        (converted(), "new.pth", "must end in .safetensors"),
        (jax.tree.map(lambda x: x * np.nan, converted()), "new.safetensors", "not finite"),
    ):
        with pytest.raises(rf.InputError, match=message):
            rf.save(model, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["there.safetensors"]


def test_the_network_draws_from_nnx_rngs_also_when_traced():
    config, name = rf.NetworkConfig(12, 1, 1, 12, 12, 12, depth=1), "decoder.layers.0.out.kernel"
    rngs = nnx.Rngs(0)
    first, second, again = (rf.RigidFormer(config, rngs=each).tensors()[name] for each in (rngs, rngs, nnx.Rngs(0)))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - second).max() > 0.1
    assert 0.2 < np.abs(first).max() <= 12**-0.5
    assert nnx.eval_shape(lambda: rf.RigidFormer(config, rngs=nnx.Rngs(0))).tensors()[name].shape == first.shape


def test_a_custom_network_opens_only_with_its_class_and_nothing_is_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.setattr(Wider, "kind", "planted:Wider")
    rf.save(model_of(Wider), "wider.safetensors")
    with pytest.raises(rf.InputError, match="custom network, planted:Wider, .* network= or --network"):
        rf.load("wider.safetensors")
    with pytest.raises(rf.InputError, match="Same is not that class"):
        rf.load("wider.safetensors", network=Same)
    assert rf.load("wider.safetensors", network=Wider).params["encoder.trunk_dense.0.kernel"].shape == (14, 64)
    assert "planted" not in sys.modules
    assert type(rf.load("small", network=Same).network) is Same
    with pytest.raises(rf.InputError, match="embed.bias is missing"):
        rf.load("small", network=Wider)


@pytest.mark.parametrize(
    ("kind", "depth", "reason"), [(Same, 4, "Same is a custom network"), (rf.RigidFormer, 2, "its depth is 2")]
)
def test_convert_refuses_what_the_authors_code_would_compute_otherwise(kind, depth, reason, tmp_path):
    rf.save(model_of(kind, dataclasses.replace(SIZES, depth=depth)), tmp_path / "own.safetensors")
    with pytest.raises(rf.InputError, match=reason):
        convert(tmp_path / "own.safetensors", tmp_path / "own.pth", network=kind)


def test_features_are_the_authors_without_padding_and_follow_the_order_of_the_bodies():
    inputs, expected = golden.case("inputs", "trace"), golden.arrays("trace_small")
    scene, real = rf.rollout(converted(), inputs, 3, 2).batch.scenes[0].cut(slice(2)), inputs["valid_obj_mask"][0]
    found = rf.features(converted(), scene)
    for ours, theirs in (("tokens", "decoder_final"), ("encoder_tokens", "tokens"), ("anchors", "avp")):
        np.testing.assert_allclose(found[ours], expected[theirs][0, real], atol=golden.STAGE_TOLERANCE)
    np.testing.assert_array_equal(found["anchor_points"], inputs["anchor_idx"][0, real])
    np.testing.assert_allclose(found["attention"].sum(axis=-1) + found["register_attention"].sum(axis=-1), 1, atol=1e-5)
    assert found["attention"].shape == (4, 2, real.sum(), real.sum())
    backwards = rf.features(converted(), dataclasses.replace(scene, bodies=scene.bodies[::-1]))
    np.testing.assert_allclose(backwards["attention"][..., ::-1, ::-1], found["attention"], atol=1e-5)
    with pytest.raises(rf.InputError, match="compact network has no tokens"):
        rf.features(rf.load("compact"), rf.Scene.from_points(tumbling(0, (9,)), **MATERIAL))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    shapes = [("cube", "sphere", "cube")[: 1 + seed] for seed in range(3)]
    scenes = {"train": [recordings.falling(seed, shape=shape, frames=40) for seed, shape in enumerate(shapes)]}
    return rf.open_dataset(recordings.write_dataset(tmp_path_factory.mktemp("own"), scenes=scenes), split="train")


@pytest.mark.parametrize("weights", ["small", "compact"])
def test_windows_hold_recorded_motion_in_shapes_that_never_change(weights, dataset):
    chex.clear_trace_counter()
    model, count = rf.load(weights), jax.jit(chex.assert_max_traces(n=1)(lambda world, states: world.real.sum()))
    batches = list(rf.windows(model, dataset, frames=3, batch_size=4, strides=(5,)))
    assert len(batches) == 3 * 37 // 4
    assert len({int(count(*batch)) for batch in batches}) > 1
    paths = np.concatenate([recording.positions for recording in dataset.recordings], axis=1)
    masses = np.concatenate([recording.mass for recording in dataset.recordings])
    for world, states in batches[:3]:
        for body, mass in enumerate(np.asarray(world.mass)):
            distance = np.linalg.norm(paths - np.asarray(states.positions)[0, body], axis=-1)
            frame, own = np.unravel_index(distance.argmin(), distance.shape)
            np.testing.assert_allclose(states.positions[:, body], paths[frame::5, own][:3], atol=1e-4)
            assert mass == pytest.approx(masses[own])
    again, other = (next(rf.windows(model, dataset, frames=3, batch_size=4, strides=(5,), seed=x)) for x in (0, 1))
    np.testing.assert_array_equal(again[1].positions, batches[0][1].positions)
    assert not np.array_equal(other[1].positions, batches[0][1].positions)
    assert (
        len(list(itertools.islice(rf.windows(model, dataset, frames=3, batch_size=4, strides=(5,), epochs=None), 40)))
        == 40
    )


def test_a_step_of_a_window_is_that_of_the_same_scene(dataset):
    model, one = converted(), dataclasses.replace(dataset, recordings=dataset.recordings[2:])
    world, states = next(rf.windows(model, one, frames=2, batch_size=1, strides=(5,)))
    frame = np.linalg.norm(one.recordings[0].positions - np.asarray(states.positions)[0], axis=(1, 2)).argmin()
    expected = rf.rollout(model, one.window(one.recordings[0].name, start=frame - 5, frames=2, stride=5), 3)
    np.testing.assert_allclose(rf.step(model, world, states[0]).positions, expected["positions"][0, 2], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frames": 0}, "frames is 0"), ({"strides": (2,)}, "its stride is 2"), ({"frames": 8}, "has 40 frames")],
)
def test_windows_that_cannot_be_drawn_are_refused_at_the_call(dataset, options, message):
    with pytest.raises(rf.InputError, match=message):
        rf.windows(converted(), dataset, **options)


@pytest.mark.parametrize("value", [0, -1, 2.5])
@pytest.mark.parametrize(
    ("config", "name"),
    [(rf.NetworkConfig, "heads"), (rf.NetworkConfig, "depth"), (CompactConfig, "width"), (CompactConfig, "rounds")],
)
def test_a_config_made_in_python_refuses_a_size_that_is_no_count(config, name, value):
    with pytest.raises(rf.InputError, match=f"model.{name} is {value}, but it must be a positive whole number"):
        config(**{name: value})
