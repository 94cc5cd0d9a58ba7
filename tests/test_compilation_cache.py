import os

import jax
import pytest

from rigidformer_jax.backend import keep_compiled_programs
from tests import programs

PROGRAM = """
import jax
import rigidformer_jax as rf

jax.monitoring.register_event_listener(lambda name, **_: print(name))
load = rf.load
jax.jit(abs)(1)
print("before:", jax.config.jax_compilation_cache_dir)
model = load("small")
jax.jit(lambda tensors: sum(x.sum() for x in tensors))([*model.params.values()][:2])
"""


def test_a_second_python_process_finds_what_the_first_compiled(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    settings = {"RIGIDFORMER_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (programs.finish(programs.start(["-c", PROGRAM], cwd=tmp_path, **settings)) for _ in range(2))
    assert "before: None" in first and os.listdir(tmp_path / "compiled")
    assert "cache_misses" in first and "cache_hits" not in first
    assert "cache_hits" in second and "cache_misses" not in second


@pytest.mark.parametrize("own", ["elsewhere", ""])
def test_the_users_own_setting_stays(own):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", own)
    try:
        keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir == own
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
