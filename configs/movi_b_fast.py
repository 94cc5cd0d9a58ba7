"""The fast recipe on MOVi-B: `movi_a_fast.py`, with another dataset."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a_fast()
    config.name = "movi_b_fast"
    config.data.name = "movi_b"
    return config
