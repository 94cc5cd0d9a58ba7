import os
from pathlib import Path

import pytest
import torch

from porting.settings import author_config
from tests import golden


@pytest.fixture(scope="session")
def small_state():
    return golden.recipe_state("small")


@pytest.fixture
def content(small_state):
    """What a released file holds, for a test to change."""
    return {
        "model_state_dict": {key: torch.tensor(tensor) for key, tensor in small_state.items()},
        "config": author_config(golden.CONFIGS["small"], (1, 5, 10)),
        "epoch": 299,
    }


@pytest.fixture
def save(tmp_path):
    def save(content, name="model.pth"):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def checkout():
    folder = os.environ.get("RIGIDFORMER_AUTHOR_CHECKOUT")
    if not folder:
        pytest.skip("RIGIDFORMER_AUTHOR_CHECKOUT is not set")
    return Path(folder)
