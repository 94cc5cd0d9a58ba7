"""The author's recipe on MOVi-Sphere: `movi_a.py`, with another dataset."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a()
    config.name = config.data.name = "movi_sphere"
    return config
