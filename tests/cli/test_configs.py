import json

import pytest

from rigidformer_jax import InputError, presets
from rigidformer_jax.cli.configs import read_config
from rigidformer_jax.training.recipe import check_config
from tests.programs import ROOT


@pytest.mark.parametrize("name", presets.PRESETS)
def test_each_preset_has_its_file(name):
    config = read_config(str(ROOT / f"configs/{name}.py"), [])
    check_config(config)
    assert config == read_config(name, [])


def test_the_released_presets_hold_the_authors_values(reference_data):
    author, config = json.loads((reference_data / "golden/author_config.json").read_text()), presets.movi_a()
    data, training = author["data"], author["training"]
    assert config.windows.to_dict() == {
        "frames": data["sequence_length"],
        "strides": tuple(data["random_step_size"]["step_sizes"]),
        "stride_weights": tuple(data["random_step_size"]["sampling_weights"]),
        "skip_first_frames": data["skip_first_frames"],
        "rotation_probability": data["augmentation"]["rotation_augmentation"]["prob_use_rotation"],
        "permutation_probability": data["augmentation"]["object_permutation"]["prob_apply"],
    }
    assert (config.training.epochs, config.training.ema_decay) == (training["max_epochs"], training["ema"]["decay"])
    assert config.optimizer.clip_norm == training["gradient_clip"]
    assert config.training.dropout == author["model"]["decoder"]["dropout"]
    batches = [presets.PRESETS[name]().training.batch_size for name in ("movi_a", "movi_sphere", "movi_b")]
    assert batches == [4 * training["train_batch_size"]] * 2 + [6 * 21]


def test_overrides_take_the_type_of_their_setting():
    flags = ["--config.windows.strides=1,2", "--config.optimizer.clip_norm", "2", "--config.data.dir=007"]
    config = read_config("tiny", flags)
    assert (config.windows.strides, config.optimizer.clip_norm, config.data.dir) == ((1, 2), 2.0, "007")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.batch_size=3", "Did you mean training.batch_size"),
        ("--config.training.batch_size=many", "needs a value like 4"),
        ("--config.training.batch_size=0", "training.batch_size is 0"),
        ("--config.training.precision=half", "must be one of highest"),
        ("--config.model.heads=5", "multiple of twice model.heads"),
        ("--config.windows.strides=1", "one positive weight for each"),
        ("--epochs=3", "cannot read --epochs"),
    ],
)
def test_a_bad_override_is_named(flag, message):
    with pytest.raises(InputError, match=message):
        check_config(read_config("tiny", [flag]))


def test_a_misspelt_key_in_a_file_is_not_ignored(tmp_path):
    text = (ROOT / "configs/tiny.py").read_text().replace("    return", "    config.training.epoch = 3\n    return")
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(InputError, match=r"mine.py: there is no setting training.epoch. Did you mean training.epochs"):
        read_config(str(tmp_path / "mine.py"), [])
