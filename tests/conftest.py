import os
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests, and the programs they start, out of the user's cache and off the network."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIGIDFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The folder with other people's files: `kubasic/`, `kubric/` and `golden/author_config*.json`."""
    folder = os.environ.get("RIGIDFORMER_REFERENCE_DATA")
    if not folder:
        pytest.skip("RIGIDFORMER_REFERENCE_DATA is not set")
    return Path(folder)
