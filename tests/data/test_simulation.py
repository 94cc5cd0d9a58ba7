import shutil

import pyarrow.parquet as pq
import pytest

from rigidformer_jax.data.dataset import open_dataset
from rigidformer_jax.data.sources import prepare
from rigidformer_jax.data.sources.prepare import simulate_dataset
from rigidformer_jax.engines.kubasic import SHA256, read_kubasic
from rigidformer_jax.engines.movi import VARIANTS, simulate_scene
from rigidformer_jax.engines.primitives import primitive_objs
from rigidformer_jax.errors import InputError
from tests.recordings import OFFICIAL_TYPES, assert_same, snapshot


def test_procedural_scenes_have_the_official_layout_and_say_what_they_are(tmp_path, monkeypatch):
    simulate_dataset("movi_b", tmp_path, meshes=None, limit_per_split=1)
    dataset = open_dataset(tmp_path, split="validation")
    assert [scene.name for scene in dataset.recordings] == ["movi_15"]
    assert dataset.scope == "procedural, not the benchmark; a subset, 1 of 120 validation scenes"
    assert dataset.is_subset and not dataset.is_benchmark
    table = pq.read_table(tmp_path / "data/movi_b/test-00000-of-00001.parquet")
    assert {name: table[name].type for name in OFFICIAL_TYPES} == OFFICIAL_TYPES
    assert not any(column.null_count for column in table.columns)

    before = snapshot(tmp_path)
    monkeypatch.delattr(prepare, "parallel_map")
    simulate_dataset("movi_b", tmp_path, meshes=None, limit_per_split=1)
    with pytest.raises(InputError, match="already holds movi_b"):
        simulate_dataset("movi_b", tmp_path, meshes=None, limit_per_split=2)
    assert snapshot(tmp_path) == before


def test_the_true_meshes_give_the_benchmark_and_travel_with_their_licence(tmp_path, reference_data):
    objs = read_kubasic(reference_data / "kubasic")
    simulate_dataset("movi_sphere", tmp_path, meshes=reference_data / "kubasic", limit_per_split=1)
    dataset = open_dataset(tmp_path, split="test")
    assert dataset.is_benchmark and dataset.scope.startswith("simulated from the official meshes")
    assert_same(dataset.recordings[0], simulate_scene(VARIANTS["movi_sphere"], objs, 4))
    assert read_kubasic(tmp_path) == objs
    assert "CC BY-SA 4.0" in (tmp_path / "data/movi_sphere/LICENSE.txt").read_text()


def test_other_meshes_under_the_same_names_are_not_the_benchmark(tmp_path, capsys):
    objs = primitive_objs()
    for shape in SHA256:
        (tmp_path / shape).mkdir()
        (tmp_path / shape / "collision_geometry.obj").write_bytes(objs.get(shape, objs["cube"]))
    out = simulate_dataset("movi_sphere", tmp_path / "out", meshes=tmp_path, limit_per_split=1, workers=1)
    assert not open_dataset(out, split="test").is_benchmark
    assert "differ from KuBasic's" in capsys.readouterr().err

    shutil.rmtree(tmp_path / "gear")
    with pytest.raises(InputError, match=r"gear/collision_geometry\.obj is missing"):
        simulate_dataset("movi_b", tmp_path / "other", meshes=tmp_path)
    assert not (tmp_path / "other").exists()
