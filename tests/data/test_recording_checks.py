import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.data.importing import checks
from rigidformer_jax.data.importing.checks import check_recording
from rigidformer_jax.data.importing.velocities import check_velocities, with_both_velocities
from rigidformer_jax.engines.recording import VELOCITIES, Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.quaternions import conjugate, rotate
from tests.recordings import MESHES

TIME = np.arange(120)[:, None, None] / 240


def cubes(positions, *, size=1.0, wxyz=(1.0, 0, 0, 0), frame_rate=240):
    frames, bodies, _ = positions.shape
    return Recording(
        name="cubes",
        positions=positions.astype(np.float32),
        quaternions=np.broadcast_to(np.float32(wxyz), (frames, bodies, 4)),
        shape=("cube",) * bodies,
        frame_rate=frame_rate,
        size=np.full(bodies, size),
        **dict.fromkeys(("mass", "friction", "restitution"), np.ones(bodies)),
    )


def still(*heights):
    return 0 * TIME + [[0, 0, height] for height in heights]


@given(st.integers(0, 999), st.floats(0.01, 10), st.floats(-0.09, 0.09), st.floats(-1, 1))
def test_a_body_at_rest_must_touch_the_floor_however_it_is_rotated(seed, size, fraction, floor):
    rotation = Rotation.random(rng=seed)
    height = -size * rotation.apply(MESHES["cube"].vertices)[:, 2].min()

    def check(gap):
        scene = cubes(still(floor + height + gap), size=size, wxyz=rotation.as_quat(scalar_first=True))
        return check_recording(dataclasses.replace(scene, floor_height=floor), MESHES)

    too_far = size * (0.11 if size > 0.1 else 0.31)
    assert check(fraction * size) is None
    with pytest.raises(InputError, match="into the floor"):
        check(-too_far)
    with pytest.raises(InputError, match="above the floor"):
        check(too_far)


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        (cubes(still(2), size=1000), "498 m into the floor at frame 0. It is 1000 m long.* 0.001 for one in mill"),
        (cubes(still(0.5, 0)), "body 1: it is 0.5 m into the floor.* those of the mesh's origin"),
        (cubes(still(1.25, 2.25)), "come to rest 0.75 m above the floor. Their `floor_height` may be 0.75"),
    ],
)
def test_a_misfit_is_named_with_its_likely_cause(monkeypatch, scene, cause):
    monkeypatch.setattr(checks, "_HEIGHTS_AT_ONCE", 100)
    with pytest.raises(InputError, match=cause):
        check_recording(scene, MESHES)


def test_a_stack_a_held_body_and_an_impact_that_an_engine_sees_late_fit():
    assert check_recording(cubes(still(0.5, 1.5)), MESHES) is None
    dropped = still(2) + np.maximum(TIME - 0.3, 0) ** 2 * [0, 0, -5]
    assert check_recording(cubes(dropped), MESHES) is None
    # At 8 m/s, one step of 1/240 s takes a cube of 10 cm a third of the way in.
    sunk = np.concatenate([0.05 + 8 * TIME[60::-1], 0.05 - 0.033 * 0.8 ** np.arange(99)[:, None, None]]) * [0, 0, 1]
    assert check_recording(cubes(sunk, size=0.1), MESHES) is None


@pytest.mark.parametrize(
    "positions",
    [
        still(0.5) + (3 * TIME - TIME**2) * [1, 0, 0],
        still(0.5) + TIME**2 * [3, 0, 0],
        still(0.5, 1.5) + (TIME - TIME**2) * [[0, 0, 0], [3, 0, 0]],
        still(0.5, 1.5) + TIME**2 * [[0, 0, 0], [0.2, 0, 0]],
    ],
    ids=["slides", "is pushed", "slides on another", "rolls on another"],
)
def test_a_supported_body_raises_no_warning_about_gravity(positions):
    assert check_recording(cubes(positions), MESHES) is None


@pytest.mark.parametrize("driven", [{"kinematic": np.array([False, True])}, {"forces": still(0, 1)}])
def test_only_a_driven_body_may_hover_or_pass_through_the_floor(driven):
    for positions in (still(3, 2), still(0.5, 2) + TIME**2 * [[0, 0, 0], [0, 0, -20]]):
        assert check_recording(dataclasses.replace(cubes(positions), **driven), MESHES) is None
        with pytest.raises(InputError, match="the floor"):
            check_recording(cubes(positions), MESHES)


@pytest.mark.parametrize("gravity", [(0, 0, -1.62), (3, 0, -24), (0, 0, 0)])
def test_flight_is_judged_by_the_stated_gravity(gravity):
    scene = cubes(still(9) + TIME * [1, 0, 0] + TIME**2 * gravity / 2)
    assert check_recording(dataclasses.replace(scene, gravity=gravity), MESHES) is None
    assert "none falls freely" in check_recording(
        dataclasses.replace(cubes(still(9) - TIME**2 * [0, 0, 5]), gravity=gravity), MESHES
    )


def thrown(rate=240, spin=(2.0, -5, 3)):
    """With its centre of mass away from its origin, and the velocities of each instant."""
    time, centre = np.arange(rate // 2)[:, None] / rate, [0.3, 0.2, 0]
    turned = Rotation.from_rotvec(time * spin) * Rotation.from_rotvec([1, 2, 0])
    path = [0, 0, 9] + time * [2, 0, 1] + time**2 * [0, 0, -5] - turned.apply(centre)
    return dataclasses.replace(
        cubes(path[:, None], wxyz=turned.as_quat(scalar_first=True)[:, None], frame_rate=rate),
        centres_of_mass=np.array([centre]),
        velocities=([2, 0, 1] + time * [0, 0, -10])[:, None],
        angular_velocities=(spin + 0 * time)[:, None],
    )


@given(st.sampled_from([10, 30, 240, 1000]), st.floats(-100, 100), st.floats(-0.5, 0.5), st.floats(0, 1e-3))
def test_velocities_may_be_instant_or_differences_of_noisy_poses(rate, spin, lag, noise):
    scene = thrown(rate, (spin, 1, 0))
    positions = scene.positions + np.random.default_rng(0).normal(0, noise, scene.positions.shape)
    velocities = scene.velocities + [0, 0, 10 * lag / rate]
    check_velocities(dataclasses.replace(scene, positions=positions, velocities=velocities), MESHES)


@pytest.mark.parametrize(
    ("key", "written", "cause"),
    [
        ("angular_velocities", lambda v, s: np.degrees(v), "in degrees per second. Give"),
        ("angular_velocities", lambda v, s: rotate(v, conjugate(s.quaternions)), "in the body's own frame"),
        ("velocities", lambda v, s: rotate(v, conjugate(s.quaternions)), "in the body's own frame"),
        ("velocities", lambda v, s: 1000 * v, "in mm/s"),
        ("velocities", lambda v, s: v / 240, "per frame"),
        ("velocities", lambda v, s: np.gradient(s.positions, 1 / 240, axis=0), "the mesh's origin"),
        ("velocities", lambda v, s: 2 * v, "mean length is 5.*, and the poses give 2."),
    ],
)
def test_velocities_in_another_convention_are_named(key, written, cause):
    scene = thrown()
    with pytest.raises(InputError, match=f"body 0: its {key} disagree.*{cause}"):
        check_recording(dataclasses.replace(scene, **{key: written(getattr(scene, key), scene)}), MESHES)


def test_a_body_may_rattle_between_slow_frames():
    scene = cubes(still(0.05)[:20] + 0.01 * (np.arange(20) % 2)[:, None, None], size=0.1, frame_rate=10)
    at_rest = dataclasses.replace(scene, velocities=0 * scene.positions)
    check_velocities(at_rest, MESHES)
    with pytest.raises(InputError, match="disagree"):
        check_velocities(dataclasses.replace(at_rest, positions=still(0.05)[:20] + TIME[:20] * [99, 0, 0]), MESHES)


@pytest.mark.parametrize("key", VELOCITIES)
def test_the_velocities_that_are_left_out_come_from_the_poses(key):
    scene = thrown()
    completed = with_both_velocities(dataclasses.replace(scene, **{key: None}), MESHES)
    for name in VELOCITIES:
        np.testing.assert_allclose(getattr(completed, name), getattr(scene, name), atol=2e-3 * (name == key))


def test_real_tosses_pass_and_at_a_wrong_frame_rate_most_get_a_warning(reference_data):
    data = dict(np.load(reference_data / "tosses/tosses.npz"))
    tosses = []
    for start, stop in itertools.pairwise(data.pop("offsets")):
        own = {key: values[start:stop, None] for key, values in data.items()}
        tosses.append(cubes(own["positions"], size=0.1048, wxyz=own["quaternions"], frame_rate=148))
        assert check_recording(dataclasses.replace(tosses[-1], **own), MESHES) is None
    assert sum(bool(check_recording(dataclasses.replace(toss, frame_rate=74), MESHES)) for toss in tosses) > 225
