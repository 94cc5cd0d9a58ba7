import numpy as np
import pytest

from porting.parity.scenes import author_fields, made_scenes
from rigidformer_jax.errors import InputError
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.scene.scene import Scene
from tests import golden

PROPERTIES = {"mass": 1.0, "friction": 0.5, "restitution": 0.5}


def test_fields_are_the_authors_again():
    given = golden.case("inputs", "mixed")
    fields = author_fields(as_batch(given).scenes, body_slots=8)
    assert fields.keys() == given.keys()
    real = fields["valid_vtx_mask"][:, 0]
    assert np.array_equal(fields["valid_obj_mask"], given["valid_obj_mask"])
    assert np.array_equal(fields["anchor_idx"][real.any(-1)], given["anchor_idx"][real.any(-1)])
    for name in ("ref_obj_positions", "vtx_rank"):
        assert np.array_equal(fields[name][real], given[name][given["valid_vtx_mask"][:, 0]])
    assert np.array_equal(*(x["obj_positions"][x["valid_vtx_mask"]] for x in (fields, given)))


def test_made_scenes_have_the_weights_strides_and_reach_the_floor():
    fields = author_fields(made_scenes((2, 7), 240.0))
    assert fields["skip_step_size"].tolist() == [2, 7, 2, 7]
    assert fields["obj_positions"][..., 2].min() < -0.01


def test_two_far_frames_become_three_near_the_origin():
    paths = [body.points for body in made_scenes((5,), 240.0)[0].bodies]
    scene = Scene.from_points([path[:2] + np.array([300, 0, 0]) for path in paths], **PROPERTIES)
    fields = author_fields([scene])
    assert np.abs(fields["obj_positions"]).max() < 3
    body = as_batch(fields).scenes[0].bodies[0]
    assert np.abs(np.diff(body.positions, 2, axis=0)).max() < 1e-6
    assert np.allclose(body.rotations[2], body.rotations[1] @ body.rotations[1], atol=1e-5)


def test_one_body_is_refused():
    with pytest.raises(InputError, match="at least two"):
        author_fields([Scene.from_points([made_scenes((1,), 240.0)[0].bodies[0].points], **PROPERTIES)])
