"""Fine-tunes on your own recordings, through rollouts. It needs only `--config.data.dir`."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config(kind: str = "hybrid") -> ConfigDict:
    """`kind` is that of the starting weights. On the command line it follows from `init_from`."""
    config = presets.compact() if kind == "compact" else presets.small()
    config.name = "finetune"
    config.data.name = ""  # the one dataset in data.dir

    del config.windows, config.optimizer
    config.windows = windows = ConfigDict()
    windows.sampler = "rollouts"
    windows.steps = 96  # that are predicted from one state, or fewer where the recording ends
    windows.stride = 0  # frames in a step. With 0, it follows from the frame rate and the bodies' size.
    windows.start_share = 0.3  # of the windows begin where their recording does, and the others anywhere
    config.loss = "rollout"  # the centre's error in % of the body's size, plus the rotation's in degrees

    training = config.training
    training.update(batch_size=32, precision="highest", ema_decay=0.99, capacities=1)
    training.update(epochs=10, updates_per_epoch=0)  # An epoch then has 25 or 50 updates, by the amount of data.

    config.optimizer = optimizer = ConfigDict()
    optimizer.factory = "adamw"
    optimizer.learning_rate = 3e-3
    optimizer.fusion_multiplier = 1.0
    optimizer.final_learning_rate = 1e-6
    optimizer.warmup_epochs = 0
    optimizer.weight_decay = 0.01
    optimizer.clip_norm = 100.0

    # The run ends after `patience` validations without a better score, and its result is the best weights.
    config.run.update(log_every=25, checkpoint_every=100, validate_every_epochs=1, patience=5)

    if kind == "hybrid":
        del config.model
        config.update(init_from="hybrid", model={"kind": "hybrid", "width": 32}, parametrisation="standard")
    else:
        config.init_from = "compact" if kind == "compact" else "small"
        windows.steps, training.batch_size, optimizer.learning_rate = 12, 16, 2e-4
        training.freeze_statistics = kind != "compact"
    return config
