"""Models that many tests share. Using the same shapes lets them share compiled programs too."""

import functools
import tempfile
from pathlib import Path

import jax
import torch

import rigidformer_jax as rf
from porting.convert import convert
from porting.settings import author_config
from tests import golden


def write_pth(size, path):
    state = {key: torch.from_numpy(value) for key, value in golden.recipe_state(size).items()}
    torch.save({"model_state_dict": state, "config": author_config(golden.CONFIGS[size], (1, 5, 10))}, path)


@functools.cache
def converted(size="small"):
    """The golden weights, as a user gets them: from a .pth file through the converter."""
    with tempfile.TemporaryDirectory() as folder:
        write_pth(size, Path(folder, "model.pth"))
        convert(Path(folder, "model.pth"), Path(folder, "model.safetensors"))
        return rf.load(Path(folder, "model.safetensors"), precision="highest")


def tensors_of(model):
    return jax.device_get(model.network.tensors())
