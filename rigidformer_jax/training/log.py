"""A run's figures, in `metrics.jsonl` and for TensorBoard."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from rigidformer_jax.files import atomic


class MetricsLog:
    def __init__(self, folder: Path, *, updates: int) -> None:
        """Continues after `updates`. Later lines are dropped, since those updates will be done again."""
        self._path = folder / "metrics.jsonl"
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        with atomic(self._path, replace=True) as scratch:
            whole = (line for line in lines if line.endswith("}\n"))
            scratch.write_text("".join(line for line in whole if json.loads(line)["update"] <= updates))
        self._events = EventFileWriter(str(folder / "tensorboard"))
        # This makes TensorBoard drop the later figures too.
        self._events.add_event(Event(step=updates + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, update: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps({"update": update, **dict.fromkeys(metrics), **finite}) + "\n")
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in finite.items()])
        self._events.add_event(Event(wall_time=time.time(), step=update, summary=summary))

    def close(self) -> None:
        self._events.close()
