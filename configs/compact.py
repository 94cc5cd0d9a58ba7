"""The `compact` recipe. Copy this file and change values before the return to make your own."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.compact()
    return config
