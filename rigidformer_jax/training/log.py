"""A run's figures, in `metrics.jsonl` and for TensorBoard."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rigidformer_jax.files import atomic


class MetricsLog:
    def __init__(self, folder: Path, *, updates: int) -> None:
        """Continues after `updates`. Later lines are dropped, since those updates will be done again."""
        self._path = folder / "metrics.jsonl"
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        with atomic(self._path, replace=True) as scratch:
            scratch.write_bytes(b"".join(line for line in lines if _stays(line, updates)))
        # TensorBoard reads a folder's files in the order of their names.
        self._events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._events.parent.mkdir(exist_ok=True)
        self._add(file_version="brain.Event:2")
        # This makes TensorBoard drop the later figures too.
        self._add(step=updates + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, update: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps({"update": update, **dict.fromkeys(metrics), **finite}) + "\n")
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in finite.items()])
        self._add(step=update, summary=summary)

    def _add(self, **fields: object) -> None:
        # Not TensorBoard's own writer, whose thread meets a full disk with a traceback.
        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _stays(line: bytes, updates: int) -> bool:
    """A line that cannot be read is left as it is, unless it is a last one that was cut short."""
    try:
        return line.endswith(b"\n") and json.loads(line)["update"] <= updates
    except (ValueError, KeyError, TypeError):
        return True
