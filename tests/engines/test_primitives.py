import numpy as np
import pytest
import trimesh

from rigidformer_jax.engines import primitives
from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh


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


def test_a_flat_shape_is_refused():
    sheet = Mesh(np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]), np.array([[0, 1, 2], [1, 3, 2]], np.int32))
    with pytest.raises(InputError, match="'sheet' is flat"):
        primitives.convex_parts({"sheet": sheet}, "sheet")
