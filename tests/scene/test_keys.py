import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax.errors import InputError
from rigidformer_jax.scene.checks import refuse_near_misses

SCENE_KEYS = [
    "obj_positions",
    "phys_params",
    "skip_step_size",
    "ref_obj_positions",
    "valid_obj_mask",
    "valid_vtx_mask",
    "vtx_rank",
    "anchor_idx",
    "vtx_part",
    "positions",
    "quaternions",
    "frame_rate",
    "format_version",
]


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("framerate", "frame_rate"),
        ("frameRate", "frame_rate"),
        ("Frame-Rate ", "frame_rate"),
        ("position", "positions"),
        ("quarternions", "quaternions"),
        ("valid_vertex_mask", "valid_vtx_mask"),
        ("ref_object_positions", "ref_obj_positions"),
        ("anchor_index", "anchor_idx"),
    ],
)
def test_a_misspelt_key_is_named_with_the_right_one(key, meant):
    with pytest.raises(InputError, match=f"{key!r} is unknown, but it is nearly {meant!r}"):
        refuse_near_misses(["obj_positions", key], SCENE_KEYS)


@given(st.sampled_from(SCENE_KEYS), st.integers(0, 6), st.sampled_from(["drop", "add", "change", "swap"]))
def test_any_one_slip_is_refused(name, place, slip):
    first, second = name[place : place + 2]
    middle = {"drop": second, "add": first + "z" + second, "change": "z" + second, "swap": second + first}[slip]
    with pytest.raises(InputError, match=f"nearly {name!r}"):
        refuse_near_misses([name[:place] + middle + name[place + 2 :]], SCENE_KEYS)


def test_unrelated_keys_pass():
    others = [
        "anchor_mask",
        "dt",
        "frame_ids",
        "time_step_id",
        "anchor_accelerations",
        "warmup_frames",
        "scene",
        "faces",
        "velocities",
        "rotations",
        "camera_positions",
        "prev_obj_positions",
        "gt_obj_positions",
        "vtx_normal",
    ]
    assert refuse_near_misses([*others, 7], SCENE_KEYS) is None


def test_beside_the_right_key_only_another_spelling_of_it_is_refused():
    refuse_near_misses(["mass", "mask"], ["mass"])
    with pytest.raises(InputError, match="'framerate' is unknown"):
        refuse_near_misses(["frame_rate", "framerate"], SCENE_KEYS)
