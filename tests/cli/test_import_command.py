import dataclasses
import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import available_splits, open_dataset
from rigidformer_jax.data.importing import readers as kubric_files
from rigidformer_jax.geometry.mesh import Mesh, format_obj
from rigidformer_jax.geometry.quaternions import product, rotation_matrix
from rigidformer_jax.scene.checks import MAX_BODIES, MAX_FRAMES
from tests.recordings import COLUMNS, MESHES, assert_same, falling, snapshot

SCENE = falling(0)


@pytest.fixture(autouse=True)
def meshes_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, mesh in MESHES.items():
        Path(f"{name}.obj").write_bytes(format_obj(mesh))
    Path("line.obj").write_text("".join(f"v {i} {i} 0\n" for i in range(5)))
    Path("triangle.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0")


def save(path, scene=SCENE, **changes):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    arrays = {key: getattr(scene, key) for key in COLUMNS} | changes
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})


def kubric(scene=SCENE, **settings):
    instances = [
        {key: np.asarray(getattr(scene, key))[body].item() for key in COLUMNS[2:-1]}
        | {key: getattr(scene, key)[:, body].tolist() for key in COLUMNS[:2]}
        for body in range(scene.num_bodies)
    ]
    return {"flags": {"objects_set": "clevr"}, "metadata": {"frame_rate": 240, **settings}, "instances": instances}


def changed(key, index, value):
    array = getattr(SCENE, key).copy()
    array[index] = value
    return {key: array}


def run(*args):
    return main(["import", *args, "--out", "out"])


def names():
    splits = available_splits("out", "imported")
    return {split: [scene.name for scene in open_dataset("out", split=split).recordings] for split in splits}


def refusal(capsys, *args):
    assert run(*args) == 1
    assert not Path("out").exists() and not list(Path().glob(".*"))
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_scenes_of_any_length_are_divided_in_the_order_of_their_numbers(capsys):
    scenes = [falling(i, shape=["cube"] * (1 + i % 2), frames=3 + i, frame_rate=29.97) for i in range(20)]
    for index, scene in enumerate(scenes):
        save(f"runs/{index}.npz", scene)
    Path("runs/._0.npz").write_text("left by macOS")
    assert run("runs", "runs/3.npz", "--meshes", ".") == run("runs", "--meshes", ".") == 0
    assert names() == {"train": [str(i) for i in range(16)], "validation": ["16", "17"], "test": ["18", "19"]}
    assert_same(open_dataset("out", split="test").recordings[1], scenes[19])
    assert capsys.readouterr().err == ""


def test_folders_named_after_splits_decide_and_repeated_names_stay_apart(capsys):
    for path in ("train/a.npz", "val/a.npz", "stray.npz"):
        save(path)
    assert "stray.npz is in no folder" in refusal(capsys, ".")
    assert run("train", "val") == 0
    assert names() == {"train": ["train/a"], "validation": ["val/a"]}


def test_one_scene_serves_all_splits_and_says_so(capsys):
    save("a.npz", gravity=[0, 0, -9.81], shape=np.array([b"cube", b"sphere.obj"]))
    assert run("a.npz") == 0
    assert names() == {"train": ["a"], "validation": ["a"], "test": ["a"]}
    assert "none is held out" in capsys.readouterr().err
    assert "all splits hold the same scenes" in open_dataset("out", split="test").scope
    assert run("a.npz", "--split", "test", "--dataset", "second") == 0
    assert available_splits("out", "second") == ("test",)


def test_movi_scenes_keep_the_benchmarks_split():
    for seed in (4, 15, 17):
        Path(str(seed)).mkdir()
        Path(f"{seed}/metadata.json").write_text(json.dumps(kubric(falling(seed, frames=480), seed=seed)), "utf-8-sig")
        Path(f"{seed}/events.json").write_text("{}")
    assert run(".") == 0
    assert names() == {"train": ["movi_17"], "validation": ["movi_15"], "test": ["movi_4"]}
    assert_same(open_dataset("out", split="test").recordings[0], falling(4, frames=480))


def test_a_real_kubric_recording(reference_data, capsys):
    assert run(str(reference_data / "kubric"), "--meshes", str(reference_data / "kubasic"), "--split", "test") == 0
    assert capsys.readouterr().err == ""
    batch = open_dataset("out", split="test").window("movi_8", start=0, frames=480, stride=1)
    assert batch["anchor_idx"][0].tolist() == [[11, 58, 12, 44], [18, 22, 26, 44], [16, 0, 5, 19]]
    assert abs(batch["obj_positions"][..., 2][batch["valid_vtx_mask"]].min()) < 0.02


@pytest.mark.parametrize(
    ("changes", "seen"),
    [
        ({"positions": SCENE.positions[..., [0, 2, 1]]}, "(0, -10, 0)"),
        ({"positions": SCENE.positions * 2}, "(0, 0, -20)"),
        ({"frame_rate": 120}, "(0, 0, -2.5)"),
    ],
)
def test_other_axes_units_or_rates_get_a_warning(capsys, changes, seen):
    save("a.npz", **changes)
    assert run("a.npz", "--split", "test") == 0
    assert seen in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (changed("positions", (7, 1, 2), np.nan), "body 1: positions holds nan at frame 7"),
        (changed("quaternions", (5, 0), np.inf), "body 0: quaternions holds inf at frame 5"),
        (changed("quaternions", (5, 1), 0), "body 1: its quaternion at frame 5 has length 0"),
        (changed("positions", (9, 1, 2), -3), "body 1: it is wholly under the floor at frame 9"),
        (changed("mass", 1, 0), "body 1: its mass is 0"),
        (changed("size", 0, -1), "body 0: its size is -1"),
        (changed("friction", 1, np.nan), "body 1: its friction is nan"),
        ({"shape": ["cube", "line"]}, "line.obj: its points are collinear"),
        ({"shape": ["cube", "triangle"]}, "triangle.obj: it has 3 points"),
        ({"shape": ["cube", "teapot"]}, "no mesh for its shape 'teapot'"),
        ({"shape": ["cube", "../cube"]}, "body 1: its shape is '../cube'"),
        ({"shape": [0, 1]}, "one string for each"),
        ({"shape": np.array(["cube", None])}, "Python objects"),
        ({"mass": [1.0]}, "mass has shape [1]"),
        ({"mass": None}, "it lacks mass"),
        ({"quaternions": SCENE.quaternions[1:]}, "quaternions has shape [39, 2, 4]"),
        ({"positions": SCENE.positions[:2], "quaternions": SCENE.quaternions[:2]}, "it has 2 frames"),
        ({"positions": np.zeros((5, 0, 3))}, "no bodies"),
        ({"positions": np.zeros((1, MAX_BODIES + 1, 3))}, "bodies are past the limit"),
        ({"positions": np.zeros((MAX_FRAMES + 1, 1, 3))}, "frames are past the limit"),
        ({"frame_rate": 0}, "frame rate is 0"),
        ({"gravity": -9.81}, "one number points downwards. Give 9.81"),
        ({"gravity": [0, -9.81]}, "gravity has shape [2]"),
        ({"gravity": np.nan}, "gravity holds nan"),
        ({"floor_height": np.inf}, "floor_height holds inf"),
        ({"floor_height": 40}, "wholly under the floor at frame 0. Lengths are read in metres with z up"),
        ({"velocities": SCENE.positions[1:]}, "velocities has shape [39, 2, 3], but [40, 2, 3]"),
        ({"angular_velocities": np.nan * SCENE.positions}, "body 0: angular_velocities holds nan at frame 0"),
        ({"forces": SCENE.positions[2:]}, "forces has 38 rows, but 40 frames need 39 or 40"),
        ({"torques": np.inf * SCENE.positions}, "body 0: torques holds inf"),
        ({"force": SCENE.positions}, "nearly 'forces'"),
        ({"kinematic": [0, 2]}, "True or False"),
        ({"inertia": np.ones((2, 3))}, "inertia has shape [2, 3], but [2, 3, 3]"),
        ({"inertia": [0.01 * np.eye(3), -np.eye(3)]}, "body 1: no body has its inertia"),
        ({"inertia": [810 * np.eye(3)] * 2}, "body 0: its inertia of 810 is too large"),
        ({"centres_of_mass": [[0, 0, 0], [0, 0, 26]]}, "body 1: its centre of mass [0.0, 0.0, 26.0] lies outside"),
        ({"format_version": 2}, "format version 2"),
        ({"frame_rate": None, "framerate": 60}, "'framerate' is unknown, but it is nearly 'frame_rate'"),
        ({"gravty": [0, 0, -3.7]}, "'gravty' is unknown, but it is nearly 'gravity'"),
        ({"floorFriction": 1}, "nearly 'floor_friction'"),
        ({"floor_friction": -1}, "its floor_friction is -1"),
        ({"floor_restitution": [0.1, 0.2]}, "floor_restitution has shape [2]"),
        ({"size": [1000, 1]}, "probably not in metres"),
    ],
)
def test_a_bad_npz_gets_one_message_and_leaves_nothing(capsys, changes, cause):
    save("a_good.npz")
    save("bad.npz", **changes)
    line = refusal(capsys, "a_good.npz", "bad.npz")
    assert line.startswith("error: bad.npz: ") and cause in line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mass": None}, "body 1: it lacks `mass`"),
        ({"Scale": 2}, "body 1: the key 'Scale' is unknown"),
        ({"size": 1, "scale": 2}, "body 1: its `size` 1 and `scale` 2 disagree"),
        ({"bboxes_3d": [[0, 0, 1]]}, "body 1: bboxes_3d has shape [1, 3]"),
        ({"size": None}, "body 1: it lacks `size` or `scale`"),
        ({"mass": "heavy"}, "body 1: mass must hold real numbers"),
        ({"size": [1, 2, 3]}, "body 1: size has shape [3]"),
        ({"positions": [[0, 0, 1]] * 5}, "body 1: positions has shape [5, 3]"),
        ({"positions": [[0, 0, 1], [0]]}, "body 1: positions is not an array"),
    ],
)
def test_a_bad_kubric_body_is_named(capsys, changes, cause):
    content = kubric()
    content["instances"][1] |= changes
    Path("scene.json").write_text(json.dumps(content))
    assert f"scene.json: {cause}" in refusal(capsys, "scene.json")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(kubric()).encode()[:-9], "complete and valid JSON"),
        ("a.json.gz", gzip.compress(json.dumps(kubric()).encode())[:-9], "complete and valid JSON"),
        ("a.json.gz", gzip.compress(b" " * 2**21), "past the limit"),
        ("a.json", b"[1, 2]", "lacks `instances`"),
        ("a.json", json.dumps(kubric(gravity=[0, 0])).encode(), "gravity has shape [2]"),
        ("a.json", json.dumps(kubric(Gravity=[0, 0, 0])).encode(), "nearly 'gravity'"),
        ("a.json", b'{"metadata": {"frame_rate": 240, "frame_rate": 60}}', "'frame_rate' is given twice"),
        ("a.npz", b"PK\3\4 cut short", "not a complete .npz"),
        ("a.xlsx", b"x,y,z", "must end in"),
    ],
    ids=range(9),
)
def test_a_truncated_or_foreign_file_is_named(capsys, monkeypatch, name, content, cause):
    monkeypatch.setattr(kubric_files, "MAX_JSON_BYTES", 2**20)
    Path(name).write_bytes(content)
    line = refusal(capsys, name)
    assert name in line and cause in line


def test_inputs_that_do_not_fit_together_are_refused(capsys):
    save("a.npz")
    save("b.npz", frame_rate=60)
    assert "b.npz: its frame rate is 60" in refusal(capsys, "a.npz", "b.npz")
    assert "no such file" in refusal(capsys, "a.npz", "c.npz")
    Path("cube.stl").touch()
    assert "could be" in refusal(capsys, "a.npz")


def test_the_stated_world_is_kept_and_other_keys_pass():
    save("a.npz", gravity=[0, 0, -9.81], floor_friction=0.9, mask=[1, 1], speed=3)
    content = kubric(gravity=[0, 0, -9.7], speed=3)
    content["flags"] |= {"floor_friction": 0.6, "floor_restitution": 0}
    Path("b.json").write_text(json.dumps(content))
    assert run("a.npz", "b.json", "--split", "test") == run("a.npz", "b.json", "--split", "test") == 0
    worlds = [scene.environment for scene in open_dataset("out", split="test").recordings]
    assert worlds == [((0, 0, -9.81), 0.9, 0.5, 0), ((0, 0, -9.7), 0.6, 0, 0)]


def test_what_a_lab_states_is_read_back_and_tells_imports_apart(capsys):
    stated = {
        "velocities": np.gradient(SCENE.positions, 1 / 240, axis=0),
        "forces": SCENE.positions,
        "inertia": np.array([0.01 * np.eye(3)] * 2),
        "centres_of_mass": np.full((2, 3), 0.01),
        "kinematic": np.array([True, False]),
        "floor_height": 0.75,
    }
    save("train/a.npz", **stated, torques=SCENE.positions[1:], gravity=3.7)
    assert run(".") == run(".") == 0
    assert (names(), capsys.readouterr().err) == ({"train": ["a"]}, "")
    (scene,) = open_dataset("out", split="train").recordings
    for key, value in stated.items():
        np.testing.assert_array_equal(getattr(scene, key), value, strict=True)
    np.testing.assert_array_equal(scene.controls().torques, SCENE.positions[1:])
    assert scene.gravity == (0, 0, -3.7) and scene.angular_velocities.any()

    save("train/a.npz", **stated, gravity=3.7)
    assert run(".") == 1
    assert "made from other files" in capsys.readouterr().err


def test_a_repeated_import_with_nearly_the_same_gravity_is_refused(capsys):
    save("a.npz", gravity=9.81)
    assert run("a.npz", "--split", "test") == 0
    before = snapshot(Path("out"))
    save("a.npz")
    assert run("a.npz", "--split", "test") == 1
    assert "scene a has gravity (0, 0, -9.81)" in capsys.readouterr().err
    assert snapshot(Path("out")) == before


def test_quaternions_with_w_last_are_refused_and_can_be_declared(capsys):
    turn = np.linspace(0, 0.4, 40)[:, None, None]
    wxyz = product(np.cos(turn) * [1, 0, 0, 0] + np.sin(turn) * [0, 0, 0, 1], np.sqrt([0.5, 0.5, 0, 0]))
    flat = dataclasses.replace(
        falling(0, shape=["cube"]),
        positions=np.tile(np.float32([0, 0, 0.5]), (40, 1, 1)),
        quaternions=wxyz.astype(np.float32),
        size=np.ones(1),
    )
    save("a.npz", flat, quaternions=flat.quaternions[..., [1, 2, 3, 0]])
    save("b.npz", flat)
    assert "with --quaternions xyzw last" in refusal(capsys, "a.npz")
    assert "in another order" in refusal(capsys, "b.npz", "--quaternions", "xyzw")
    assert run("a.npz", "--quaternions", "xyzw", "--split", "test") == 0
    assert_same(open_dataset("out", split="test").recordings[0], flat)


SIDES = np.array([0.04, 0.1, 0.07])


def scanned(*, box, **sizes):
    """A Kubric scene of one small mesh, with a box of these sides in every frame."""
    Path("shoe.obj").write_bytes(format_obj(Mesh(MESHES["cube"].vertices * SIDES, MESHES["cube"].faces)))
    scene = falling(0, shape=["shoe"])
    content = kubric(scene)
    content["instances"][0] |= {"size": None, "asset_id": "shoe", "shape": None, **sizes}
    if box is not None:
        corners = np.array(list(itertools.product((-0.5, 0.5), repeat=3))) * box
        boxes = scene.positions + corners @ rotation_matrix(scene.quaternions[:, 0]).mT
        content["instances"][0]["bboxes_3d"] = boxes.tolist()
    Path("scene.json").write_text(json.dumps(content))
    return "scene.json"


@pytest.mark.parametrize(
    ("sizes", "box", "factor"),
    [
        ({"scale": 2.64}, 26.4 * SIDES, 26.4),
        ({"scale": 2.64}, 26.4 * SIDES * [1.04, 1, 0.96], 26.4),
        ({"scale": 2.64}, None, 26.4),
        ({"scale": 2.64}, 0 * SIDES, 26.4),
        ({"scale": 2.64}, 2.64 * SIDES, 2.64),
        ({"size": 2.64}, 2.64 * SIDES, 2.64),
        ({"size": 2.64}, None, 2.64),
        ({"size": 26, "scale": 2.64}, None, 26),
    ],
)
def test_kubrics_scale_is_a_length_and_its_size_a_factor(sizes, box, factor):
    assert run(scanned(box=box, **sizes), "--split", "test") == 0
    assert open_dataset("out", split="test").recordings[0].size == pytest.approx([factor], rel=1e-12)


@pytest.mark.parametrize(
    ("sizes", "box", "cause"),
    [
        ({"size": 10}, 20 * SIDES, "`size` 10 it measures 0.4 x 1 x 0.7 m, but its `bboxes_3d` measures 0.8 x 2 x 1.4"),
        ({"scale": 1}, 10 * SIDES[[0, 2, 1]], "`bboxes_3d` measures 0.4 x 0.7 x 1 m"),
    ],
)
def test_a_mesh_that_does_not_fill_kubrics_box_is_refused(capsys, sizes, box, cause):
    assert cause in refusal(capsys, scanned(box=box, **sizes))


def test_escape_codes_in_names_never_reach_the_terminal(capsys):
    name = "e\x1b[31m\r\x9b\u202e"
    save(f"{name}.npz", frame_rate=120)
    save("b.npz", shape=["cube", name])
    assert main(["import", f"{name}.npz", "--out", name, "--split", "test"]) == 0  # a warning, and the result
    assert run("b.npz") == 1
    with pytest.raises(SystemExit):
        run("b.npz", f"--{name}")
    printed = capsys.readouterr()
    assert all(line.isprintable() for line in (printed.out + printed.err).split("\n"))
    assert printed.out.count(ascii(name)[1:-1]) == 1 and printed.err.count(ascii(name)[1:-1]) >= 3


def test_a_file_name_that_is_no_utf_8_names_a_scene():
    save("caf\udce9.npz")
    assert run(".", "--split", "test") == 0
    assert names() == {"test": ["caf\\udce9"]}
