import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax.data.views.casting import depth_camera
from rigidformer_jax.engines import primitives
from rigidformer_jax.geometry.camera import Camera, cast_rays
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.thinning import thin
from rigidformer_jax.viewing.renderer import nearest_triangles

CUBE = primitives.cube()
seeds = st.integers(0, 2**32 - 1)


def test_the_depth_camera_has_the_authors_rays():
    back = np.array([3.0, -4, 12]) / 13
    camera, right = depth_camera(5 * back), np.array([0.8, 0.6, 0])
    expected = (10.5 - 320) / 432.97 * right - (400.5 - 240) / 432.97 * np.cross(back, right) - back
    np.testing.assert_allclose(camera.eye, 12 * back + [0, 0, 1.5])
    np.testing.assert_allclose(camera.rays(np.array([10, 400])), expected, atol=1e-5)


@given(seeds)
def test_rays_hit_what_a_depth_buffer_shows(seed):
    pytest.importorskip("embreex")
    random = np.random.default_rng(seed)
    camera = Camera.aimed(random.uniform(3, 5, 3), np.zeros(3), degrees=40, width=48, height=36)
    meshes = [Mesh(CUBE.vertices + place, CUBE.faces) for place in random.uniform(-1.5, 1.5, (4, 3))]
    drawn = nearest_triangles(camera, np.concatenate([mesh.vertices[mesh.faces] for mesh in meshes]))
    hits, labels = cast_rays(camera, meshes), np.full(drawn.shape, -1)
    labels[hits.pixels[:, 1], hits.pixels[:, 0]] = hits.mesh
    assert (labels != drawn // len(CUBE.faces)).sum() <= 1  # A ray may graze an edge.
    np.testing.assert_allclose(camera.project(hits.points)[:, :2], hits.pixels + 0.5, atol=1e-6)
    assert (np.diff(hits.pixels @ [1, 48]) > 0).all()


def test_a_mesh_behind_the_eye_is_not_hit_and_one_that_reaches_past_it_is():
    pytest.importorskip("embreex")
    camera = Camera.aimed(np.array([0, 0, 1.0]), np.array([5.0, 0, 1]), degrees=40, width=8, height=6)
    assert len(cast_rays(camera, [Mesh(CUBE.vertices - [5, 0, 0], CUBE.faces)]).mesh) == 0
    assert len(cast_rays(camera, [Mesh(CUBE.vertices * [200, 200, 0.1], CUBE.faces)]).mesh) == 8 * 3


@given(seeds, st.lists(st.integers(1, 60), min_size=1, max_size=6))
def test_thinning_takes_the_farthest_point_and_the_first_of_equals(seed, lengths):
    # On a grid, distances are exact and many tie. One far point makes the start unique.
    clouds = [np.random.default_rng([seed, n]).integers(0, 4, (n, 3)).astype(float) for n in lengths]
    for cloud in clouds:
        cloud[-1] = 20
    for cloud, order in zip(clouds, thin(clouds), strict=True):
        expected, squares = [0 if len(cloud) == 2 else len(cloud) - 1], ((cloud[:, None] - cloud) ** 2).sum(axis=-1)
        while len(expected) < len(cloud):
            nearest = squares[expected].min(axis=0)
            nearest[expected] = -1
            expected.append(nearest.argmax())
        assert order.tolist() == expected
