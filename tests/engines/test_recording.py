import dataclasses
from pathlib import Path

import numpy as np

from rigidformer_jax.geometry.mesh import Mesh
from tests.recordings import falling


def test_points_are_rounded_as_the_authors_are():
    golden = np.load(Path(__file__).parents[1] / "golden" / "fps.npz")
    recording = dataclasses.replace(
        falling(0, shape=["lattice"]),
        positions=golden["posed_position"][None, None],
        quaternions=golden["posed_quaternion"][None, None],
        size=golden["posed_size"][None],
    )
    mesh = Mesh(golden["posed_mesh"])
    np.testing.assert_array_equal(recording.unscaled_points(0, mesh, [0])[0], golden["posed_points"], strict=True)
    np.testing.assert_array_equal(recording.world_points(0, mesh, [0])[0], golden["posed_world"], strict=True)
