"""A run's figures, in `metrics.jsonl` and for TensorBoard."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import SummaryWriter

from rigidformer_jax.files import atomic


class MetricsLog:
    def __init__(self, folder: Path, *, updates: int) -> None:
        """Continues after `updates`. Later lines are dropped, since those updates will be done again."""
        self._path = folder / "metrics.jsonl"
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        with atomic(self._path, replace=True) as scratch:
            whole = (line for line in lines if line.endswith("}\n"))
            scratch.write_text("".join(line for line in whole if json.loads(line)["update"] <= updates))
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=updates + 1)

    def write(self, update: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps({"update": update, **dict.fromkeys(metrics), **finite}) + "\n")
        for name, value in finite.items():
            self._events.add_scalar(name, value, update)

    def close(self) -> None:
        self._events.close()
