"""The author's recipe on MOVi-B: `movi_a.py`, with these changes."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a()
    config.name = config.data.name = "movi_b"
    config.training.batch_size = 126
    return config
