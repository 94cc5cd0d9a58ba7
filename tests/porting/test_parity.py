import contextlib
import dataclasses
import json
import sys
from unittest import mock

import numpy as np
import pytest

import rigidformer_jax as rf
from porting.author import author_code, find_root
from porting.checkpoint import as_checkpoint, write_checkpoint
from porting.parity.scenes import author_fields, made_scenes
from porting.synthetic import SIZES, synthetic_checkpoint
from rigidformer_jax.cli.main import main
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import sha256


@pytest.fixture
def parity(tmp_path):
    def parity(checkout, *options):
        status = main(["parity", "--reference", *map(str, (checkout, *options, "--out", tmp_path / "report.json"))])
        report = json.loads((tmp_path / "report.json").read_text())
        assert status == (0 if report["passed"] else 1)
        return report, [(row["section"], row["name"]) for row in report["rows"] if row["verdict"] != "ok"]

    return parity


@pytest.fixture
def plant(monkeypatch):
    """Replaces one function of the author's `train` module in memory, given the right one."""

    def plant(name, replace):
        @contextlib.contextmanager
        def faulty(checkout):
            with author_code(checkout) as author:
                setattr(author.train, name, replace(getattr(author.train, name)))
                yield author

        monkeypatch.setattr("porting.parity.compare.author_code", faulty)

    return plant


def test_a_wrong_folder_is_an_error(tmp_path, capsys):
    assert main(["parity", "--reference", str(tmp_path), "--out", str(tmp_path / "report.json")]) == 1
    assert "is not a checkout" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_incomplete_checkout_is_named_and_leaves_no_trace(tmp_path):
    pytest.importorskip("roma")
    for name in ("src/train.py", "configs/movi_a.yaml"):
        (tmp_path / "RigidFormer" / name).parent.mkdir(parents=True)
        (tmp_path / "RigidFormer" / name).touch()
    assert find_root(tmp_path) == find_root(tmp_path / "RigidFormer")
    with pytest.raises(InputError, match="cannot be imported"), author_code(tmp_path):
        pass
    assert not {"src", "flash_attn"} & sys.modules.keys()


@pytest.mark.parity
def test_synthetic_weights_agree(checkout, parity):
    report, failures = parity(checkout, "--size", "small")
    assert (report["passed"], report["tolerances"], failures) == (True, "fixed", [])
    assert report["sources"]["src/models/decoder.py"] == sha256(find_root(checkout) / "src/models/decoder.py")


@pytest.mark.parity
def test_a_planted_tie_is_reported_and_passes(checkout, parity, tmp_path):
    # Body 1 is mirrored in the plane x = 0, in which every point of body 0 lies: each has two nearest vertices.
    fields = author_fields(made_scenes((1, 5, 10), 240.0))
    rng = np.random.default_rng(1)
    half = rng.uniform([0.1, -0.4, 1.0], [0.4, 0.4, 1.5], (11, 3))
    bodies = rng.uniform([0, -0.5, 1.6], [0, 0.5, 2.0], (40, 3)), np.r_[half, half * [-1, 1, 1], [[0, 0, 0.8]]]
    for slot, points in enumerate(bodies):
        fields["obj_positions"][0, :, slot, : len(points)] = fields["ref_obj_positions"][0, slot, : len(points)] = (
            points
        )
    np.savez(tmp_path / "scene.npz", **fields)
    report, failures = parity(checkout, "--size", "small", "--scene", tmp_path / "scene.npz")
    assert (report["passed"], failures) == (True, [])
    assert all(count["ties"] > 0 and count["mismatches"] == 0 for count in report["nearest"].values())


@pytest.mark.parity
def test_a_planted_wrong_neighbour_is_a_mismatch(checkout, parity, plant):
    plant("distance_2_plane", lambda _: lambda points, plane, axis, to_body: to_body)
    report, failures = parity(checkout, "--size", "small")
    assert not report["passed"]
    assert failures[0] == ("stages", "features")
    assert report["nearest"]["stages"]["ties"] == 0 < report["nearest"]["stages"]["mismatches"]


@pytest.mark.parity
def test_measured_tolerances_find_a_small_fault_at_its_stage(checkout, parity, plant, content, save):
    plant("_object_centered", lambda right: lambda *args: right(*args) + 1e-3)
    report, failures = parity(checkout, "--weights", save(content))
    assert (report["passed"], report["tolerances"]) == (False, "measured")
    assert failures[0] == ("stages", "query")


@pytest.mark.parity
@pytest.mark.parametrize("sharpness", [1, 8], ids=["as trained", "with saturated attention"])
def test_trained_weights_agree(sharpness, checkout, parity, tmp_path):
    model = rf.load("small")
    tensors = {
        n: x * (sharpness if "query_norm" in n or "key_norm" in n else 1) for n, x in model.network.tensors().items()
    }
    network = model.network.of(model.network.config, tensors)
    write_checkpoint(as_checkpoint(dataclasses.replace(model, network=network)), tmp_path / "small.pth")
    report, _ = parity(checkout, "--weights", tmp_path / "small.pth")
    assert report["passed"]
    assert {row["verdict"] for row in report["rows"] if sharpness == 1 or row["section"] != "updates"} == {"ok"}
    assert bool(report["noisy_gradients"]) == (sharpness > 1)


@pytest.mark.parity
def test_the_authors_program_accepts_our_file(checkout, tmp_path, monkeypatch):
    """Its own `main` loads the file, and checks the settings against its own config."""
    import yaml

    ours = as_checkpoint(synthetic_checkpoint(SIZES["released"]).model)
    write_checkpoint(ours, tmp_path / "ours.pth")
    monkeypatch.chdir(tmp_path)
    with author_code(checkout) as author:
        author.train.create_multi_dataloaders = lambda **_: ([], [], [])
        sys.modules["src.data.multi_dataloader"].check_scene_set = str
        evaluate = author.train.Trainer.run_inference = mock.create_autospec(lambda trainer: None)

        def run(config):
            (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"logging": {"use_tensorboard": False}}))
            arguments = "train.py --config config.yaml --checkpoint ours.pth --inference --device cpu"
            monkeypatch.setattr(sys, "argv", arguments.split())
            author.train.main()

        run(author.recipe())
        loaded = evaluate.call_args.args[0].model.state_dict()
        assert all(np.array_equal(loaded[key], tensor) for key, tensor in ours.state.items())

        other = author.recipe()
        other["model"]["rope_center_positions"] = False
        with pytest.raises(ValueError, match="rope_center_positions"):
            run(other)
