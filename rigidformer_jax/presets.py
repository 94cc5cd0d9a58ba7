"""The named recipes. `docs/training.md` explains each key."""

import dataclasses
from collections.abc import Callable

from ml_collections import ConfigDict

from rigidformer_jax.model.compact.network import CompactConfig
from rigidformer_jax.model.config import NetworkConfig


def _released(name: str, *, batch_size: int) -> ConfigDict:
    return ConfigDict(
        {
            "name": name,
            "seed": 0,
            "init_from": "",
            "model": {"kind": "released", **dataclasses.asdict(NetworkConfig())},
            "data": {"name": name, "dir": "", "source": "hub", "limit": 0},
            "windows": {
                "frames": 8,
                "strides": (1, 5, 10),
                "stride_weights": (0.34, 0.33, 0.33),
                "skip_first_frames": 2,
                "rotation_probability": 0.5,
                "permutation_probability": 0.5,
            },
            "training": {
                "batch_size": batch_size,
                "epochs": 300,
                "updates_per_epoch": 0,
                "precision": "bfloat16",
                "dropout": 0.1,
                "ema_decay": 0.9999,
                "capacities": 3,
            },
            "optimizer": {
                "learning_rate": 1e-4,
                "fusion_multiplier": 10.0,
                "final_learning_rate": 1e-6,
                "warmup_epochs": 10,
                "weight_decay": 0.01,
                "clip_norm": 1.0,
            },
            "run": {"log_every": 50, "checkpoint_every": 5000, "keep_checkpoints": 3, "validate_every_epochs": 1},
        }
    )


def movi_a() -> ConfigDict:
    return _released("movi_a", batch_size=128)


def movi_b() -> ConfigDict:
    return _released("movi_b", batch_size=126)


def movi_sphere() -> ConfigDict:
    return _released("movi_sphere", batch_size=128)


def tiny() -> ConfigDict:
    """The released network and recipe, narrow and short enough for a CPU, on a few procedural scenes."""
    config = movi_a()
    config.name = "tiny"
    config.model.update(token_width=48, heads=2, rope_frequencies=3, point_width=40, anchor_width=20)
    config.model.feedforward_width = 120
    config.data.update(source="procedural", limit=8)
    config.training.update(batch_size=4, epochs=10, updates_per_epoch=60, precision="highest", capacities=1)
    config.optimizer.update(learning_rate=1e-3, fusion_multiplier=1.0, warmup_epochs=1)
    config.run.update(log_every=10, checkpoint_every=200, validate_every_epochs=10)
    return config


def compact() -> ConfigDict:
    """The recipe of the bundled weights."""
    config = movi_a()
    config.name = "compact"
    config.data.name = "movi_a,movi_b,movi_sphere,varied"
    del config.model, config.windows, config.training.dropout, config.optimizer
    config.model = ConfigDict({"kind": "compact", **dataclasses.asdict(CompactConfig())})
    config.windows = ConfigDict(
        {
            "strides": (1, 5, 10),
            "stride_weights": (0.55, 0.25, 0.2),
            "dataset_weights": (0.24, 0.31, 0.08, 0.37),
            "disturbed_share": 0.5,
        }
    )
    config.training.update(batch_size=256, epochs=10, updates_per_epoch=1100, ema_decay=0.998, capacities=2)
    config.optimizer = ConfigDict({"learning_rate": 3e-3, "warmup_updates": 300, "weight_decay": 0.1, "clip_norm": 1.0})
    config.run.update(log_every=200, checkpoint_every=10000, validate_every_epochs=0)
    return config


def quickstart() -> ConfigDict:
    """A small compact network, for two CPU cores and a few procedural scenes."""
    config = compact()
    config.name = "quickstart"
    config.data.update(name="movi_a", source="procedural", limit=24)
    config.model.update(width=64, rounds=1)
    config.windows.dataset_weights = (1.0,)
    config.training.update(batch_size=8, epochs=10, updates_per_epoch=150, precision="highest", capacities=1)
    config.optimizer.update(learning_rate=5e-3, warmup_updates=50)
    config.run.log_every = 50
    return config


PRESETS: dict[str, Callable[[], ConfigDict]] = {
    preset.__name__: preset for preset in (movi_a, movi_b, movi_sphere, tiny, compact, quickstart)
}
