"""A narrow compact network that learns from scratch on two CPU cores: `compact.py`, with these changes."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.compact()
    config.name = "quickstart"
    config.data.update(name="movi_a", source="procedural", limit=24)
    config.model.update(width=64, rounds=1)
    config.windows.dataset_weights = (1.0,)
    config.training.update(batch_size=8, epochs=10, updates_per_epoch=150, precision="highest", capacities=1)
    config.optimizer.update(learning_rate=5e-3, warmup_updates=50)
    config.run.log_every = 50
    return config
