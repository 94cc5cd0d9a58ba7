import zipfile

import numpy as np
import pytest

import rigidformer_jax as rf
from rigidformer_jax.cli.main import main
from tests import golden, programs
from tests.models import converted, write_pth


@pytest.fixture
def fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pth("small", "model.pth")
    fields = golden.case("inputs", "trace")
    return fields | {name: fields[name][:, :4] for name in ("obj_positions", "valid_vtx_mask")}


def predict(frames=12):
    return main(["predict", "scene.npz", "--weights", "model.pth", "--frames", str(frames), "--out", "out.npz"])


def test_a_pth_file_gives_the_authors_rollout_with_poses_and_never_overwrites(fields, capsys):
    np.savez_compressed("scene.npz", **fields)
    assert predict() == 0
    result = dict(np.load("out.npz"))
    np.testing.assert_allclose(
        result["obj_positions"], golden.case("expected_small", "trace")["rollout_positions"], atol=1e-4
    )
    np.testing.assert_array_equal(result["quaternions"], rf.rollout(converted(), fields, 12)["quaternions"])
    assert (result["format_version"], result["positions"].shape) == (1, (1, 12, 4, 3))
    assert predict(20) == 1
    assert "already exists" in capsys.readouterr().err
    np.testing.assert_equal(dict(np.load("out.npz")), result)


def test_the_compilers_own_defaults_give_the_authors_rollout_too(fields, tmp_path):
    np.savez("scene.npz", **fields)
    arguments = ["predict", "scene.npz", "--weights", "model.pth", "--frames", 12, "--out", "out.npz"]
    programs.finish(programs.start(["-m", "rigidformer_jax", *arguments], cwd=tmp_path, XLA_FLAGS=""))
    expected = golden.case("expected_small", "trace")["rollout_positions"]
    np.testing.assert_allclose(np.load("out.npz")["obj_positions"], expected, atol=1e-4)


def put(name, index, value):
    return lambda fields: fields[name].__setitem__(index, value)


def one_frame(fields):
    fields.update({name: fields[name][:, :1] for name in ("obj_positions", "valid_vtx_mask")})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("obj_positions", (0, 1, 2, 3), np.nan), "body 2: its path holds nan at frame 1, point 3"),
        (put("obj_positions", (0, 3, 0, 0), 0), "body 0: it is not rigid between frames 0 and 3"),
        (put("ref_obj_positions", (0, 1, 0), 0), "body 1: it is not rigid between its reference and frame 0"),
        (put("phys_params", (0, 1, 0), -1), "body 1: its mass is -1"),
        (put("vtx_rank", (0, 2), 0), "body 2: vtx_rank must hold each of 0 to 8 once"),
        (put("anchor_idx", (0, 2), 0), "body 2: anchor_idx must name 4 different"),
        (put("valid_vtx_mask", (0, 1, 0, 0), False), "valid_vtx_mask changes over time"),
        (put("skip_step_size", 0, 3), "its stride is 3"),
        (one_frame, "a velocity needs at least 2 frames"),
        (lambda fields: fields.update(frame_rate=60), "its frame rate is 60 Hz"),
        (lambda fields: fields.update(framerate=60), "the key 'framerate' is unknown, but it is nearly 'frame_rate'"),
        (lambda fields: fields.update(positions=np.zeros((1, 4, 4, 3))), "a pose needs both"),
        (lambda fields: fields.update(format_version=3), "format version 3 is newer"),
        (lambda fields: fields.update(phys_params=np.ones((1, 3, 3))), "phys_params has shape [1, 3, 3]"),
        (lambda fields: fields.update(phys_params=np.array([None])), "phys_params holds Python objects"),
        (lambda fields: fields.pop("phys_params"), "phys_params missing"),
    ],
)
def test_a_bad_scene_gets_one_message_and_leaves_no_output(fields, change, message, tmp_path, capsys):
    change(fields)
    np.savez("scene.npz", **fields)
    assert predict() == 1
    assert capsys.readouterr().err.startswith(f"error: scene.npz: {message}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pth", "scene.npz"]


@pytest.mark.parametrize("option", ["--out", "--viewer"])
@pytest.mark.parametrize("name", ["folder", "file", "link", "file/below"])
def test_an_output_that_is_taken_is_refused_before_the_scene_is_read(option, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("absent")
    outputs = {"--out": "out.npz"} | {option: name}
    arguments = [f"{key}={value}" for key, value in outputs.items()]
    assert main(["predict", "absent.npz", "--weights", "compact", "--frames", "9", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name.removesuffix("/below") in line
    assert "absent.npz" not in line
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder", "link"]
    assert (tmp_path / "file").read_text() == "mine"


def test_truncated_foreign_and_oversized_files_are_refused(fields, tmp_path, capsys):
    np.savez("scene.npz", **fields)
    assert predict(10**8) == 1
    assert "past the limit" in capsys.readouterr().err
    for content in ((tmp_path / "scene.npz").read_bytes()[:3000], b"v 0 0 0\n", (tmp_path / "model.pth").read_bytes()):
        (tmp_path / "scene.npz").write_bytes(content)
        assert predict() == 1
        assert "scene.npz: not a complete .npz file" in capsys.readouterr().err
    with zipfile.ZipFile("scene.npz", "w") as archive, archive.open("obj_positions.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
    assert predict() == 1
    assert "bytes of arrays are past the limit" in capsys.readouterr().err
