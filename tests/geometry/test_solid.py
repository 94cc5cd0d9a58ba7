import numpy as np
import pytest

from rigidformer_jax.geometry.mesh import Mesh, joined
from rigidformer_jax.geometry.primitives import cube
from rigidformer_jax.geometry.solid import solid_of, solid_of_mesh


def test_a_box_has_its_textbook_volume_centre_and_spread():
    solid = solid_of(cube().vertices * [1, 2, 3] + [300, 0, 5])
    assert solid.volume == pytest.approx(6)
    np.testing.assert_allclose(solid.centre, [300, 0, 5], atol=1e-9)
    np.testing.assert_allclose(solid.spread, np.diag([1, 4, 9]) / 12, atol=1e-9)


def test_closed_pieces_are_parts_even_as_loose_triangles_and_open_ones_are_not():
    pair = joined([cube(), Mesh(cube().vertices + [3, 0, 0], cube().faces)])
    assert (len(solid_of_mesh(pair).parts), solid_of_mesh(pair).volume) == (2, pytest.approx(2))
    soup = Mesh(pair.vertices[pair.faces].reshape(-1, 3), np.arange(pair.faces.size).reshape(-1, 3))
    assert (len(solid_of_mesh(soup).parts), solid_of_mesh(soup).volume) == (2, pytest.approx(2))
    holed = Mesh(pair.vertices, pair.faces[1:])
    assert (len(solid_of_mesh(holed).parts), solid_of_mesh(holed).volume) == (1, pytest.approx(4))
