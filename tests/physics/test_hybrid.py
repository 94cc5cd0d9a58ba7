"""`hybrid` as users call it. Scenes have at most four bodies with few corners, so that they share programs."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from rigidformer_jax.geometry.primitives import BOX_CORNERS
from rigidformer_jax.networks.hybrid.colliders import Colliders
from rigidformer_jax.world.capacity import shared_capacity
from rigidformer_jax.world.packed import pack, sizes_of
from tests.scenes import MATERIAL

CUBE, BALL = rf.Box((1, 1, 1)), rf.Sphere(0.5)
SHAPES = rf.Box((0.9, 0.6, 0.4)), rf.Sphere(0.35), rf.Cylinder(0.3, 0.7), rf.Capsule(0.2, 0.5)
SEEDS = st.integers(0, 2**16)
hybrid = functools.cache(lambda: rf.load("hybrid"))


def scene_of(shapes, positions, **given):
    return rf.Scene.from_meshes(shapes, positions=positions, **MATERIAL | {"stride": 5} | given)


def run(scene, frames, **options):
    return {key: values[0] for key, values in rf.rollout(hybrid(), scene, frames, **options).items()}


def crash(seed, order=(0, 1, 2, 3), unit=1.0, **given):
    """Four different bodies that fly at one point."""
    random, order = np.random.default_rng(seed), list(order)
    outward = BOX_CORNERS[[0, 3, 5, 6]] * 1.2 + random.uniform(-0.05, 0.05, (4, 3))
    lengths = {"positions": outward + [0, 0, 1.3], "velocities": -4 * outward}
    own = {name: unit * values for name, values in lengths.items()} | {
        "quaternions": Rotation.random(4, random).as_quat(),
        "angular_velocities": random.normal(size=(4, 3)),
        "mass": random.uniform(0.3, 3, 4),
        "friction": random.uniform(0, 1, 4),
        "restitution": random.uniform(0, 1, 4),
    }
    ordered = {name: values[order] for name, values in own.items()}
    return scene_of([SHAPES[index] for index in order], **ordered, **{"size": unit, "gravity": 10 * unit} | given)


def masses(scene):
    spread = np.array([body.solid.spread for body in scene.bodies])
    mass = np.array([body.properties.mass for body in scene.bodies])
    return mass[:, None], mass[:, None, None] * (np.trace(spread, axis1=1, axis2=2)[:, None, None] * np.eye(3) - spread)


@settings(max_examples=10)
@given(seed=SEEDS)
def test_a_crash_keeps_momentum_and_gains_no_energy(seed):
    scene = crash(seed, gravity=0, floor=None)
    result, (mass, inertia) = run(scene, 17), masses(scene)
    turns, spins = Rotation.from_quat(result["quaternions"], scalar_first=True), result["angular_velocities"]
    linear, own = mass * result["velocities"], turns.apply((inertia @ turns.inv().apply(spins)[..., None])[..., 0])
    assert abs(linear[-1] - linear[0]).max() > 0.3
    np.testing.assert_allclose(linear.sum(axis=1) - linear[0].sum(axis=0), 0, atol=1e-4)
    # A substep's impulses act at the arms of its start.
    angular = (own + np.cross(result["positions"], linear)).sum(axis=1)
    assert abs(angular - angular[0]).max() < 0.01 * np.linalg.norm(linear[-1] - linear[0], axis=1).sum()
    energy = (linear * result["velocities"] + own * spins).sum(axis=(1, 2))
    assert energy.max() < 1.001 * energy[0]


@settings(max_examples=8)
@given(seed=SEEDS, order=st.permutations(range(4)), unit=st.sampled_from([0.01, 0.3, 1000]))
def test_neither_the_order_of_bodies_nor_the_unit_of_length_matters(seed, order, unit):
    plain, other = (run(scene, 13)["positions"] for scene in (crash(seed), crash(seed, order, unit)))
    np.testing.assert_allclose(other / unit, plain[:, order], atol=1e-3)


@settings(max_examples=4)
@given(seed=SEEDS)
def test_a_scene_moves_in_a_batch_as_it_does_alone(seed):
    scenes = [crash(seed), crash(seed + 1, (2, 0, 1), frame_rate=100), crash(seed + 2, unit=0.5, gravity=10)]
    scenes += [crash(seed + 3, gravity=(1, 0, -3), floor=None), *(crash(seed + more) for more in range(4, 8))]
    forces = [np.random.default_rng(seed).normal(size=(18, len(scene.bodies), 3)) for scene in scenes]
    with mock.patch("rigidformer_jax.dynamics.chunks.slots_per_core", lambda: 1):  # two shards, and one scene apart
        batch = rf.rollout(hybrid(), scenes, 19, controls=rf.Control(np.concatenate(forces, axis=1)))
    for positions, scene, own in zip(batch["positions"], scenes, forces, strict=True):
        alone = run(scene, 19, controls=rf.Control(own))["positions"]
        np.testing.assert_allclose(positions[:, : len(scene.bodies)], alone, atol=1e-3)


def test_beside_a_gpu_a_small_scene_moves_exactly_as_without_one(monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(crash(0), 19)["positions"]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("rigidformer_jax.backend.UNTUNED", {"a GPU's option": "is refused"})
    np.testing.assert_array_equal(run(crash(0), 19)["positions"], expected)


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=9), min_size=1, max_size=40))
def test_the_shards_of_a_batch_have_one_size_and_each_body_keeps_its_parts(parts):
    scenes = [row_of(tuple(counts)) for counts in parts]
    capacity = shared_capacity(sizes_of(scenes, paired=False))
    whole = pack(scenes, Colliders, capacity=capacity)[0].shapes
    shards = whole.split(capacity.groups, scenes=capacity.scenes_per_group)
    assert len({str(jax.tree.map(np.shape, shard)) for shard in shards}) == 1
    for slot, scene in enumerate(whole.scene):
        index, own = divmod(slot, capacity.slots)
        shard = shards[index]
        np.testing.assert_equal(
            shard.parts.centre[shard.parts.body == own], whole.parts.centre[whole.parts.body == slot]
        )
        assert (shard.scene[own] < 0) == (scene < 0) and shard.scene[own] < capacity.slots
        assert scene < 0 or (shard.scene == shard.scene[own]).sum() == (whole.scene == scene).sum()


@functools.cache
def row_of(parts):
    """Bodies that are each so many separate boxes."""
    boxes = [trimesh.creation.box().apply_translation([0, 2 * place, 0]) for place in range(3)]
    shapes = [trimesh.util.concatenate(boxes[:count]) for count in parts]
    return scene_of(shapes, [[2 * place, 0, 1] for place in range(len(parts))]).exact


def test_a_glancing_ball_leaves_along_the_line_of_the_centres_and_a_near_miss_goes_on():
    for offset, right in ((0.6, [0.8 * 0.8, 0.8 * 0.6, 0]), (1.01, [0, 0, 0])):
        start = {"velocities": [[9, 0, 0], [0, 0, 0]], "friction": 0, "restitution": 1, "gravity": 0, "stride": 10}
        result = run(scene_of([BALL] * 2, [[-2.1, 0, 2], [0, offset, 2]], **start), 12)
        np.testing.assert_allclose(result["velocities"][-1, 1] / 9, right, atol=0.01)


def test_an_impact_passes_down_a_row_of_balls():
    start = {"velocities": np.outer([4, 0, 0, 0], [1, 0, 0]), "friction": 0, "restitution": 1}
    result = run(scene_of([BALL] * 4, [[x, 0, 0.5] for x in (-1.3, 0, 1.02, 2.04)], **start), 16)
    np.testing.assert_allclose(result["velocities"][-1, :, 0], [0, 0, 0, 4], atol=0.02)


def test_a_block_slides_over_the_seam_of_two_tables():
    start = {"velocities": [[0, 0, 0], [0, 0, 0], [3, 0, 0]], "kinematic": [True, True, False], "friction": 0}
    result = run(scene_of([rf.Box((4, 2, 1))] * 2 + [CUBE], [[-2, 0, 0], [2, 0, 0], [-1.5, 0, 1]], **start), 49)
    np.testing.assert_allclose(result["positions"][-1, 2], [1.5, 0, 1], atol=1e-3)


def test_a_centimetre_cube_rests_on_a_slab_of_ten_metres_on_a_raised_floor():
    shapes, start = [rf.Box((10, 10, 1)), rf.Box((0.01,) * 3)], [[0, 0, 1.25], [4, -3, 1.755]]
    result = run(scene_of(shapes, start, mass=[1e5, 1e-3], floor=rf.Floor(0.75)), 17)
    np.testing.assert_allclose(result["positions"][-1], start, atol=1e-4)


def test_a_given_centre_of_mass_and_inertia_are_used():
    table, start = rf.Box((2, 2, 1)), [[-1, 0, 0], [-0.2, 0, 1]]
    for centre, falls in ((0.1, False), (0.3, True)):
        scene = scene_of([table, CUBE], start, kinematic=[True, False], centres_of_mass=[[0, 0, 0], [centre, 0, 0]])
        assert (run(scene, 33)["positions"][-1, 1, 0] > -0.19) == falls
    scene = scene_of([CUBE], [[0, 0, 9]], inertia=[np.diag([3, 4, 5])], mass=7)
    result = run(scene, 13, controls=rf.Control(torques=np.tile([0, 2, 0], (12, 1, 1))))
    np.testing.assert_allclose(result["angular_velocities"][-1, 0], [0, 2 / 4 * 0.25, 0], atol=1e-6)


@pytest.mark.parametrize("frames", [2, 4])
def test_poses_over_time_go_on_as_the_motion_that_made_them(frames):
    start = {"velocities": [[1, 0, 2], [0, 0, 0]], "angular_velocities": [[1, 3, 2], [0, 0, 0]], "restitution": 0.9}
    truth = run(scene_of([SHAPES[0], CUBE], [[0, 0, 3], [5, 0, 0.5]], **start), 17)
    seen = scene_of(
        [SHAPES[0], CUBE], truth["positions"][:frames], quaternions=truth["quaternions"][:frames], restitution=0.9
    )
    for key in ("positions", "quaternions"):
        np.testing.assert_allclose(run(seen, 17)[key], truth[key], atol=1e-3)


def test_steps_are_the_rollout_and_steer_a_kinematic_body():
    scene = scene_of(
        [CUBE, BALL], [[0, 0, 0.6], [300, 0, 0.5]], velocities=[[1, 0, 0], [0, 0, 0]], kinematic=[False, True]
    )
    world, state = rf.reset(hybrid(), scene)
    np.testing.assert_allclose(state.positions, scene.positions[0], atol=1e-5)
    forces = np.random.default_rng(0).normal(size=(12, 2, 3))
    for force in forces:
        state = rf.step(hybrid(), world, state, rf.Control(force))
    np.testing.assert_allclose(state.positions, run(scene, 13, controls=rf.Control(forces))["positions"][-1], atol=4e-5)
    state = rf.step(hybrid(), world.replace(gravity=0), state.replace(velocities=[[0, 0, 48], [0, 48, 0]]))
    np.testing.assert_allclose(state.positions[:, 1:], [[state.positions[0, 1], 1.5], [1, 0.5]], atol=1e-3)

    with pytest.raises(rf.InputError, match=r"forces has shape \[3\]"):
        rf.step(hybrid(), world, state, rf.Control(np.zeros(3)))
    with pytest.raises(rf.InputError, match=r"body 0 has passed a limit.*substeps"):
        rf.step(hybrid(), world, state.replace(angular_velocities=[[0, 0, 1e5], [0, 0, 0]]))


def test_gradients_under_vmap_are_those_of_finite_differences_and_a_limit_flags_one_scene():
    start = {"velocities": [[4, 0, 0], [0, 0, 0]], "restitution": 0.7, "stride": 10}
    world, state = rf.reset(hybrid(), scene_of([BALL, SHAPES[2]], [[-1.2, 0.3, 0.5], [0, 0, 0.35]], **start))
    lifted = state.replace(positions=state.positions + np.array([0, 0, 3]))

    def last(x, model):
        own = world.replace(mass=world.mass.at[1].add(x[0]), friction=world.friction + x[1], gravity=10 + x[2])
        moved = lifted.positions.at[0, 1].add(x[3])
        end = lifted.replace(positions=moved, angular_velocities=jnp.zeros((2, 3)).at[1, 0].set(1e7 * x[5]))
        control = rf.Control(forces=jnp.zeros((2, 3)).at[0, 0].set(x[4]))
        end = jax.lax.scan(lambda state, _: (rf.step(model, own, state, control), None), end, length=6)[0]
        return end.positions[1].sum(), end

    changes = 0.02 * np.eye(6)[:5]
    points = np.concatenate([np.zeros((1, 6)), changes, -changes, [[0, np.nan, 0, 0, 0, 0]]])
    both = jax.jit(jax.vmap(jax.value_and_grad(last, (0, 1), has_aux=True), (0, None)))
    (values, ends), (slopes, of_model) = both(points, hybrid())
    np.testing.assert_allclose(slopes[0, :5], (values[1:6] - values[6:11]) / 0.04, rtol=0.05, atol=2e-3)
    assert abs(slopes[0, [0, 2, 3, 4]]).min() > 5e-3
    assert all(abs(of_model.params[f"{name}.out.kernel"][0]).max() > 0 for name in ("contact", "body", "inertia"))

    assert not ends.flags[:-1].any()
    assert np.isnan(ends.positions[-1]).all()
    with pytest.raises(rf.InputError, match="not finite"):
        ends[-1].check()


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        (lambda: scene_of([CUBE] * 2, [[0, 0, 0.5], [0, 0, 1.5]], mass=[1, 1e6]), "crushed"),
        (
            lambda: scene_of(
                [CUBE] * 2, [[0, 0, 0.5], [0, 0, 1.5]], velocities=[[0, 0, 0], [0, 0, -2]], kinematic=[False, True]
            ),
            "crushed",
        ),
        (lambda: scene_of([CUBE], [[0, 0, 5]], angular_velocities=[[0, 0, 1e5]]), "frame 1, the scene .* substeps"),
        (lambda: scene_of([CUBE] * 2, [[0, 0, 0.005], [0, 0, 0.012]], size=0.01), "bodies 0 and 1 overlap by 0.003 m"),
        (lambda: scene_of([CUBE], [[0, 0, 0.003]], size=0.01), "0.002 m under the floor"),
        (lambda: scene_of([BOX_CORNERS * [1, 1, 0]], [[0, 0, 1]]), "body 0: it has no volume"),
        (lambda: scene_of([CUBE], [[0, 0, 1]], restitution=1.5), "at most 1"),
    ],
)
def test_what_the_solver_cannot_do_is_refused_with_the_cause(scene, cause):
    with pytest.raises(rf.InputError, match=cause):
        run(scene(), 17)


@pytest.mark.parametrize("name", ["small", "compact"])
@pytest.mark.parametrize("given", [{"kinematic": True}, {"inertia": [np.eye(3)]}, {"centres_of_mass": [[0, 0, 0]]}])
def test_the_learned_networks_refuse_what_only_the_solver_takes(name, given):
    with pytest.raises(rf.InputError, match=r"body 0: the weights were not trained with .* hybrid"):
        rf.reset(rf.load(name), scene_of([CUBE], [[0, 0, 2]], **given))


def test_the_correction_is_zero_until_it_is_changed_and_is_saved_with_the_weights(tmp_path):
    assert not any(values.any() for name, values in hybrid().params.items() if ".out." in name)
    rf.save(
        hybrid().with_params({"contact.offset": np.arctanh(np.log(2)) / 8 * np.eye(7)[0]}),
        tmp_path / "mine.safetensors",
    )
    scene = scene_of([SHAPES[0]], [[0, 0, 0.2]], velocities=[[1, 0, 0]])
    ways = [
        rf.rollout(model, scene, 49)["positions"][0, -1, 0, 0]
        for model in (hybrid(), rf.load(tmp_path / "mine.safetensors"))
    ]
    np.testing.assert_allclose(ways, [1 / 3, 1 / 6], rtol=0.01)


def test_predict_gives_from_a_scene_file_what_rollout_gives_from_the_scene(tmp_path):
    details = {"kinematic": [False, True, False, False], "floor": rf.Floor(0.1, 0.9, 0.2), "frame_rate": 300}
    scene = crash(
        3, gravity=(0.5, 0, -9), centres_of_mass=np.full((4, 3), 0.05), inertia=[0.1 * np.eye(3)] * 4, **details
    )
    controls = rf.Control(*np.random.default_rng(0).normal(size=(2, 20, 4, 3)))
    rf.save_scene(scene, tmp_path / "scene.npz", controls=controls)
    paths = {
        flag: tmp_path / name for flag, name in (("out", "out.npz"), ("viewer", "page.html"), ("still", "still.png"))
    }
    flags = [text for flag, path in paths.items() for text in (f"--{flag}", str(path))]
    main(["predict", str(tmp_path / "scene.npz"), "--weights", "hybrid", "--frames", "17", *flags])
    predicted, right = np.load(paths["out"]), run(scene, 17, controls=jax.tree.map(lambda x: x[:16], controls))
    for key in ("obj_positions", "velocities"):
        np.testing.assert_allclose(predicted[key][0], right[key], atol=1e-3)
    assert (predicted["frame_rate"], predicted["warmup_frames"]) == (300, 1)
    assert all(path.stat().st_size for path in paths.values())


def test_a_pile_of_fifty_rests_and_too_little_room_is_flagged():
    places = np.array([[x + z / 2, y + z / 2, z + 0.5] for z in range(4) for x in range(5 - z) for y in range(5 - z)])
    world, state = rf.reset(hybrid(), scene_of([CUBE] * len(places), places * [1.05, 1.05, 1]))
    shapes = world.packing.world.shapes

    def stepped(budget, steps):
        packing = world.packing._replace(world=world.packing.world._replace(shapes=shapes.replace(budget=budget)))
        own = dataclasses.replace(world, packing=packing)
        return functools.reduce(lambda state, _: rf.step(hybrid(), own, state), range(steps), state)

    largest = shapes.budget._replace(batches=shapes.budget.batches[-1:])  # One shape of batch compiles soonest.
    np.testing.assert_allclose(stepped(largest, 8).positions, state.positions, atol=1e-3)
    with pytest.raises(rf.InputError, match="more of its parts are near"):
        stepped(largest._replace(pairs=32), 1)


@pytest.mark.parametrize("name", ["compact", "hybrid"])
def test_a_state_keeps_its_type_where_float64_is_enabled(name):
    model = rf.load(name)
    with jax.enable_x64():
        world, state = rf.reset(model, scene_of([CUBE] * 2, [[0, 0, 1], [0, 0, 3]]))
        assert jax.eval_shape(rf.step, model, world, state).positions.dtype == state.positions.dtype
