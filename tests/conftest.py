import os
from pathlib import Path

import hypothesis
import jax
import pytest

import rigidformer_jax.jax_fixes  # noqa: F401  Some tests import flax.nnx first.

# Compiling takes most of the suite's time, and without these optimisations it takes half as long.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__[:2] == (0, 10):
    # So does this version's older code generator, once more. A test of `predict` runs with none of these flags.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("physics", "training", "dynamics"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests, and the programs they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIGIDFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        # Workers and the programs that tests start share compiled code, for this run alone.
        base = tmp_path_factory.getbasetemp()
        compiled = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
        patch.setenv("JAX_COMPILATION_CACHE_DIR", compiled)
        jax.config.update("jax_compilation_cache_dir", compiled)
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The folder with other people's files: `kubasic/`, `kubric/` and `golden/author_config*.json`."""
    folder = os.environ.get("RIGIDFORMER_REFERENCE_DATA")
    if not folder:
        pytest.skip("RIGIDFORMER_REFERENCE_DATA is not set")
    return Path(folder)
