"""The recipe of the bundled `small` weights: `movi_a_fast.py`, with these changes."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a_fast()
    config.name = "small"
    config.model.update(token_width=128, heads=2, point_width=128, anchor_width=64, feedforward_width=320)
    config.data.name = "movi_a,movi_b,movi_sphere"
    config.windows.dataset_weights = (0.4, 0.35, 0.25)
    config.training.updates_per_epoch = 20000  # The bundled weights are those of --stop-after 15978.
    config.run.update(checkpoint_every=5000, validate_every_epochs=0)
    return config
