import dataclasses
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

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


def test_velocities_come_from_two_frames_of_free_flight():
    velocity, spin, times = np.array([[1.0, -2, 3]]), np.array([[2.0, 1, -4]]), np.array([0, 1 / 240])[:, None, None]
    rotations = Rotation.from_rotvec(times * spin) * Rotation.from_rotvec([1, 0.5, 0])
    poses = {
        "positions": times * velocity + times**2 * [0, 0, -4.905],
        "quaternions": rotations.as_quat(scalar_first=True),
    }
    scene = dataclasses.replace(falling(0, shape=("cube",)), gravity=(0, 0, -9.81), **poses)
    np.testing.assert_allclose(scene.initial_velocities(), (velocity, spin), atol=1e-9)
