from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from experiments import convert_contactnets
from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import open_dataset
from tests.recordings import snapshot

torch = pytest.importorskip("torch")
SPIN = np.array([2.0, -5, 3])


def toss(number):
    t = np.arange(-20, 0)[:, None] / 148
    turned = Rotation.from_rotvec(t * SPIN) * Rotation.from_rotvec([1, 0.5, number])
    positions = [number, 0, 0.09] + t * [1, 0, -2] + t**2 * [0, 0, -9.61 / 2]
    velocities = [1, 0, -2] + t * [0, 0, -9.61]
    return np.hstack([turned.as_quat(scalar_first=True), positions, turned.inv().apply(SPIN), velocities])


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(convert_contactnets, "TEST", range(9, 11))
    for number in range(12):
        torch.save(torch.tensor(toss(number)), f"{number}.pt")


def refusal(capsys, *flags):
    before = snapshot(Path())
    with pytest.raises(SystemExit, match="1"):
        convert_contactnets.main([".", "--out", "tosses", *flags])
    assert snapshot(Path()) == before
    return capsys.readouterr().err


def test_tosses_import_with_their_spin_in_the_world_frame(capsys):
    convert_contactnets.main([".", "--out", "tosses", "--train", "7"])
    assert main(["import", "tosses", "--out", "data"]) == 0
    assert capsys.readouterr().err == ""
    for split, numbers in {"train": range(6), "validation": [6], "test": [9, 10]}.items():
        for number, scene in zip(numbers, open_dataset("data", split=split).recordings, strict=True):
            actual = np.dstack([scene.quaternions, scene.positions, scene.velocities])[:, 0]
            np.testing.assert_array_equal(actual, np.float32(np.delete(toss(number), [7, 8, 9], axis=1)))
            np.testing.assert_allclose(scene.angular_velocities[:, 0], [SPIN] * 20, rtol=1e-6)
    assert "never overwritten" in refusal(capsys)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (torch.zeros(5, 15), "shape [5, 15]"),
        (torch.tensor(toss(0) / 0.0524), "must be in metres"),
        (Path("an object"), "one tensor and nothing else"),
    ],
)
def test_another_file_is_named(capsys, content, cause):
    torch.save(content, "3.pt")
    message = refusal(capsys)
    assert "3.pt" in message and cause in message


def test_test_tosses_are_never_trained_on(capsys):
    assert "from 2 to 9" in refusal(capsys, "--train", "10")
