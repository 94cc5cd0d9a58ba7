import numpy as np
import pytest

from rigidformer_jax.engines import varied
from rigidformer_jax.engines.varied import varied_meshes
from rigidformer_jax.geometry.solid import solid_of_mesh


def test_shapes_are_centred_and_cover_long_flat_and_concave_bodies():
    solids = [solid_of_mesh(mesh) for mesh in varied_meshes().values()]
    assert max(np.abs(solid.centre).max() for solid in solids) < 1e-5
    low, middle, high = np.sqrt([np.linalg.eigvalsh(solid.spread) for solid in solids]).T
    assert (high / middle).max() > 7
    assert (middle / low).max() > 7
    assert max(len(solid.parts) for solid in solids) >= 8


@pytest.mark.parametrize(("number", "kind"), [(4, "toss"), (11, "pile"), (12, "stack"), (3, "rest")])
def test_scenes_stay_in_range_and_above_the_floor(number, kind):
    scene = varied.simulate_varied(varied.varied_objs(), number)
    assert scene.name == f"{kind}_{10000 + number}"
    for values, (least, greatest) in (
        (scene.size, varied.SIZES),
        (scene.friction, varied.FRICTIONS),
        (scene.restitution, varied.RESTITUTIONS),
    ):
        assert least <= values.min() <= values.max() <= greatest
    for body, shape in enumerate(scene.shape):
        assert scene.world_points(body, varied_meshes()[shape], [0, 479])[..., 2].min() > -0.005
    if kind == "stack":
        assert np.all(np.diff(scene.positions[-1, :, 2]) > 0)
