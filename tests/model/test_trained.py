import dataclasses

import pytest

import rigidformer_jax as rf
from rigidformer_jax.engines.primitives import cube
from tests.models import converted
from tests.scenes import MATERIAL

SCENE = rf.Scene.from_meshes([cube()], positions=[[0, 0, 1]], stride=5, **MATERIAL)


@pytest.mark.parametrize("view", ["seen", "completed"])
def test_weights_for_partial_views_refuse_whole_shapes(view):
    model = dataclasses.replace(converted(), view=view)
    for use in (lambda: rf.rollout(model, SCENE, 4), lambda: rf.Start.of(model, SCENE)):
        with pytest.raises(rf.InputError, match="trained on the points that one depth camera sees.* not on whole"):
            use()
    model.check_view(view)
