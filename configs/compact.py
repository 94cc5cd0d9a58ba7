"""The recipe of the bundled `compact` weights: `movi_a_fast.py`, with these changes."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a_fast()
    config.name = "compact"
    del config.model
    config.model = model = ConfigDict()
    model.kind = "compact"
    model.width = 128
    model.rounds = 3  # in which contacts hear from each other
    # The sizes of body, in metres, that the training data covers. Scenes far outside are refused.
    model.least_size = 0.1
    model.greatest_size = 3.0
    config.parametrisation = "standard"

    config.data.name = "movi_a,movi_b,movi_sphere,varied"
    config.windows.update(stride_weights=(0.55, 0.25, 0.2), dataset_weights=(0.24, 0.31, 0.08, 0.37))
    config.windows.moment_weights = (0.45, 0.0, 0.25, 0.3)
    config.windows.update(late_share=0.0, rolled_share=0.0, disturbed_share=0.5)
    config.loss = "distance"
    config.training.update(epochs=10, updates_per_epoch=1100, ema_decay=0.998)
    config.optimizer.update(learning_rate=3e-3, warmup_updates=300, hold_share=0.3, final_share=0.01)
    config.run.update(log_every=200, checkpoint_every=10000, validate_every_epochs=0)
    return config
