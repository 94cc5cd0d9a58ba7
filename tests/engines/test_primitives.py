import numpy as np
import pytest
import trimesh

from rigidformer_jax.engines import primitives


@pytest.mark.parametrize(
    ("mesh", "count", "volume"),
    [(primitives.cube(), 56, 1), (primitives.cylinder(), 64, np.pi / 4), (primitives.sphere(), 64, np.pi / 6)],
)
def test_shapes_are_closed_centred_and_about_their_ideal_volume(mesh, count, volume):
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    assert solid.is_volume and solid.is_convex and solid.area_faces.min() > 1e-4
    assert len(np.unique(mesh.faces)) == len(mesh.vertices) == count
    assert 0.9 * volume < solid.volume <= volume + 1e-9
    assert np.abs(mesh.vertices).max() <= 0.5
    np.testing.assert_allclose(solid.center_mass, 0, atol=1e-6)
