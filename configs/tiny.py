"""The author's recipe, narrow and short enough to try on a CPU: `movi_a.py`, with these changes."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a()
    config.name = "tiny"
    config.model.update(token_width=48, heads=2, rope_frequencies=3)
    config.model.update(point_width=40, anchor_width=20, feedforward_width=120)
    config.data.update(source="procedural", limit=8)
    config.training.update(batch_size=4, epochs=10, updates_per_epoch=60, precision="highest", capacities=1)
    config.optimizer.update(learning_rate=1e-3, fusion_multiplier=1.0, warmup_epochs=1)
    config.run.update(log_every=10, checkpoint_every=200, validate_every_epochs=10)
    return config
