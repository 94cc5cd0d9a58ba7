import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.evaluation.protocol import FRAMES, EvalCase, PoseSequence
from rigidformer_jax.evaluation.relative import angle_between
from rigidformer_jax.evaluation.scores import Scorer
from rigidformer_jax.evaluation.summary import summarise
from tests.golden import arrays

TOLERANCES = {"position_rmse": 1e-5, "rotation_rmse_deg": 1e-3, "rotation_mae_deg": 1e-3}
# Frame 400 of the golden prediction has noise on its vertices, which poses cannot express.
RIGID = slice(0, 6)


def track(values, frames):
    """480 frames, of which only `frames` matter."""
    whole = np.repeat(values[:1], 480, axis=0)
    whole[frames] = values
    return whole


@pytest.mark.parametrize(("row", "stride"), list(enumerate((1, 5, 10))))
def test_errors_are_the_authors(dataset_of, row, stride):
    golden, recordings = arrays("metrics"), []
    for name in ("scene0", "scene1", "scene2"):
        size = golden[f"{name}_size"]
        recordings.append(
            Recording(
                name=name,
                positions=track(golden[f"{name}_true_position"], golden["frames"]),
                quaternions=track(golden[f"{name}_true_quaternion"], golden["frames"]),
                shape=("cube",) * len(size),
                frame_rate=240,
                **dict.fromkeys(("size", "mass", "friction", "restitution"), size),
            )
        )
    dataset = dataset_of(*recordings)
    predicted = (
        track(np.concatenate([golden[f"scene{i}_pred_{key}"] for i in range(3)], axis=1), golden["checkpoints"])
        for key in ("position", "quaternion")
    )
    scores = Scorer({}).score(EvalCase.of(dataset, stride), [PoseSequence(*(each[:401:stride] for each in predicted))])
    cells = summarise(None, dataset, [scores], [])["metrics"][str(stride)]

    assert list(cells) == [str(frame) for frame in golden["checkpoints"][golden["evaluated"][row]]]
    for name, tolerance in TOLERANCES.items():
        actual = [cells.get(str(frame), {name: np.nan})[name] for frame in FRAMES[RIGID]]
        np.testing.assert_allclose(actual, golden[name][row, RIGID], atol=tolerance, rtol=0)
        for column in np.flatnonzero(golden["evaluated"][row, RIGID]):
            by_scene = [row[FRAMES[column] // stride] for row in scores.columns[name]]
            np.testing.assert_allclose(by_scene, golden[f"per_scene_{name}"][:, column], atol=tolerance, rtol=0)


@given(st.integers(0, 999), st.floats(0, 180), st.sampled_from([-1.02, -1, 0.98, 1]))
def test_the_angle_ignores_a_quaternions_sign_and_length(seed, degrees, factor):
    start, axis = Rotation.random(rng=seed), Rotation.random(rng=seed + 1).apply([1, 0, 0])
    rotated = Rotation.from_rotvec(degrees * axis, degrees=True) * start
    angle = angle_between(factor * start.as_quat(scalar_first=True), rotated.as_quat(scalar_first=True))
    assert angle == pytest.approx(degrees, abs=1e-9)
