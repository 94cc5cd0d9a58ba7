"""What `make quickstart` runs: a brief fine-tune of the bundled `small`, on two CPU cores."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.small()
    config.name = "small_finetune"
    config.init_from = "small"
    config.data.update(name="movi_a", source="procedural", limit=24)
    config.windows.dataset_weights = (1.0,)
    config.training.update(batch_size=16, epochs=1, updates_per_epoch=100, precision="highest", capacities=1)
    config.training.freeze_statistics = True  # Those of so few scenes would undo what the weights have learned.
    config.optimizer.update(learning_rate=3e-5, warmup_updates=20)
    config.run.update(log_every=10, validate_every_epochs=0)
    return config
