import dataclasses

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from rigidformer_jax.engines.start import convex_parts, start_velocities
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh
from tests.recordings import falling


def test_velocities_come_from_two_frames_of_free_flight():
    velocity, spin, times = np.array([[1.0, -2, 3]]), np.array([[2.0, 1, -4]]), np.array([0, 1 / 240])[:, None, None]
    turns = Rotation.from_rotvec(times * spin) * Rotation.from_rotvec([1, 0.5, 0])
    poses = {"positions": times * velocity + times**2 * [0, 0, -4.905], "quaternions": turns.as_quat(scalar_first=True)}
    scene = dataclasses.replace(falling(0, shape=("cube",)), gravity=(0, 0, -9.81), **poses)
    np.testing.assert_allclose(start_velocities(scene), (velocity, spin), atol=1e-9)


def test_a_flat_shape_is_refused():
    sheet = Mesh(np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]), np.array([[0, 1, 2], [1, 3, 2]], np.int32))
    with pytest.raises(InputError, match="'sheet' is flat"):
        convex_parts({"sheet": sheet}, "sheet")
