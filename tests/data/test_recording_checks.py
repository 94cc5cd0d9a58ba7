import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.data.importing import checks
from rigidformer_jax.data.importing.checks import check_recording
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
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


@given(st.integers(0, 999), st.floats(0.2, 3), st.floats(-0.09, 0.09))
def test_a_body_at_rest_must_touch_the_floor_however_it_is_rotated(seed, size, fraction):
    rotation = Rotation.random(rng=seed)
    height = -size * rotation.apply(MESHES["cube"].vertices)[:, 2].min()

    def check(gap):
        return check_recording(cubes(still(height + gap), size=size, wxyz=rotation.as_quat(scalar_first=True)), MESHES)

    assert check(fraction * size) is None
    with pytest.raises(InputError, match="into the floor"):
        check(-0.11 * size)
    with pytest.raises(InputError, match="above the floor"):
        check(0.11 * size)


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        (cubes(still(2), size=1000), "498 m into the floor at frame 0. It is 1000 m long.* 0.001 for one in mill"),
        (cubes(still(0.5, 0)), "body 1: it is 0.5 m into the floor.* those of the mesh's origin"),
        (cubes(still(1.25, 2.25)), "come to rest 0.75 m above the floor"),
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


def test_real_tosses_pass_and_at_a_wrong_frame_rate_most_get_a_warning(reference_data):
    data = dict(np.load(reference_data / "tosses/tosses.npz"))
    tosses = [
        cubes(
            data["positions"][start:stop, None], size=0.1048, wxyz=data["quaternions"][start:stop, None], frame_rate=148
        )
        for start, stop in itertools.pairwise(data["offsets"])
    ]
    assert [check_recording(toss, MESHES) for toss in tosses] == [None] * 450
    assert sum(bool(check_recording(dataclasses.replace(toss, frame_rate=74), MESHES)) for toss in tosses) > 225
