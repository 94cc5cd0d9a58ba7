import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigidformer_jax import InputError, presets
from rigidformer_jax.cli.configs import read_config
from rigidformer_jax.cli.main import main
from rigidformer_jax.training.recipe import check_config, flat
from tests import recordings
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
        "sampler": "uniform",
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
        ("--config.training.batch_size=2.5", "needs a value like 4"),
        ("--config.training.batch_size=True", "needs a value like 4"),
        ("--config.training.teacher_forcing=no", "needs a value like True"),
        ("--config.windows.strides=()", "needs a value like"),
        ("--config.windows.strides=0,1,5", "positive whole numbers"),
        ("--config.windows.rotation_probability=50", "between 0 and 1"),
        ("--config.optimizer.fusion_multiplier=-10", "0 or more"),
        ("--config.optimizer.final_learning_rate=-1", "0 or more"),
        ("--config.optimizer.learning_rate=1e999", "finite"),
        ("--config.optimizer.warmup_epochs=-3", "0 or more"),
        ("--config.optimizer.warmup_updates=3", "no setting optimizer.warmup_updates"),
        ("--config.loss=l2", "must be one of huber"),
        ("--config.optimizer.factory=sgd", "must be one of adamw"),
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


def test_the_folder_of_configs_holds_the_presets_and_nothing_else():
    assert {path.stem for path in (ROOT / "configs").glob("*.py")} == presets.PRESETS.keys()


@pytest.mark.parametrize(("text", "value"), [("False", False), ("false", False), ("TRUE", True)])
def test_a_switch_is_read_as_a_word(text, value):
    assert read_config("tiny", [f"--config.training.teacher_forcing={text}"]).training.teacher_forcing is value


@given(data=st.data(), name=st.sampled_from(["movi_a", "movi_a_fast", "compact"]))
def test_no_number_may_be_negative(data, name):
    numbers = [key for key, value in flat(presets.PRESETS[name]()).items() if not isinstance(value, str | bool)]
    key = data.draw(st.sampled_from(numbers))
    with pytest.raises(InputError, match=key):
        check_config(read_config(name, [f"--config.{key}=-1"]))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.parametrisation=scaled", "compact network takes only standard"),
        ("--config.training.dropout=0.1", "compact network takes only 0"),
        ("--config.optimizer.factory=adamw", "fusion_multiplier is 10"),
        ("--config.training.teacher_forcing=False", "4 or more windows.frames"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(flag, message):
    with pytest.raises(InputError, match=message):
        check_config(read_config("compact", [flag]))


def test_choosing_another_part_keeps_the_keys_that_both_have():
    config = read_config("tiny", ["--config.optimizer.warmup_updates=7", "--config.optimizer.factory=muon"])
    expected = presets.movi_a_fast().optimizer.to_dict() | {"learning_rate": 1e-3, "weight_decay": 0.01}
    assert config.optimizer.to_dict() == expected | {"warmup_updates": 7}


@pytest.mark.parametrize("name", ["movi_a", "small", "compact"])
def test_a_printed_config_reads_back_as_itself(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config", name, "--config.seed=7", "--print-config"]) == 0
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.json").write_text(capsys.readouterr().out)
    assert read_config("mine.json", []) == read_config(name, ["--config.seed=7"]) != read_config(name, [])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"epochs": 10', '"epochs": "10"'), "training.epochs is '10'"),
        (lambda text: text.replace('"seed": 0,', ""), "lacks seed"),
        (lambda text: text[:50], "does not hold a config as JSON"),
        (lambda text: "[1]", "does not hold a config as JSON"),
    ],
)
def test_a_json_file_is_checked_too(edit, message, tmp_path):
    (tmp_path / "mine.json").write_text(edit(presets.tiny().to_json()))
    with pytest.raises(InputError, match=message):
        read_config(str(tmp_path / "mine.json"), [])


def test_only_a_limit_that_the_user_states_cuts_an_existing_dataset_short(tmp_path):
    own = ["--config.data.name=own", f"--config.data.dir={recordings.write_dataset(tmp_path / 'own')}"]
    assert read_config("tiny", own).data.limit == 0
    assert read_config("tiny", [*own, "--config.data.limit=8"]).data.limit == 8
    assert read_config("tiny", [f"--config.data.dir={tmp_path / 'new'}"]).data.limit == 8


def test_starting_weights_replace_a_presets_widths_but_not_the_users(tmp_path):
    def starting_model(config):
        return presets.small().model.to_dict()

    tuning = ["--config.init_from=start"]
    for source in ("tiny", str(ROOT / "configs/movi_a.py")):
        assert read_config(source, tuning, starting_model).model == presets.small().model
    with pytest.raises(InputError, match="start has model.token_width 128, but this config asks for 48"):
        read_config("tiny", [*tuning, "--config.model.token_width=48"], starting_model)
    (tmp_path / "mine.py").write_text((ROOT / "configs/tiny.py").read_text().replace("width=40", "width=44"))
    with pytest.raises(InputError, match="but this config asks for"):
        read_config(str(tmp_path / "mine.py"), tuning, starting_model)


def test_a_misspelt_key_is_refused_in_a_preset_that_the_user_edited_too(tmp_path, monkeypatch):
    text = presets.FILES["movi_a_fast"].read_text().replace("    return", "    training.epoch = 3\n    return")
    (tmp_path / "edited.py").write_text(text)
    monkeypatch.setitem(presets.FILES, "movi_a_fast", tmp_path / "edited.py")
    edited = flat(presets.from_file(tmp_path / "edited.py"))
    monkeypatch.setattr("rigidformer_jax.cli.configs._presets", lambda: [edited])
    with pytest.raises(InputError, match="there is no setting training.epoch"):
        read_config("movi_a_fast", [])
