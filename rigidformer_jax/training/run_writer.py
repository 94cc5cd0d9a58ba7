"""Writes a run's record: its log, its validation scores and its checkpoints, which are written in the background."""

import collections
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import atomic
from rigidformer_jax.networks.network import Tensors
from rigidformer_jax.training.run_folder import RunFolder
from rigidformer_jax.training.update import TrainState


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """The `run` section of a config. Intervals are in updates, and all of it may change when a run continues."""

    log_every: int
    checkpoint_every: int
    keep_checkpoints: int
    validate_every_epochs: int  # 0 for never
    patience: int = 0  # validations without a better score, after which the run ends; 0 for no such end


class RunWriter:
    """Only one process of a run has one."""

    def __init__(self, folder: RunFolder, settings: RunSettings, *, updates: int) -> None:
        self._folder, self._settings = folder, settings
        self._log = MetricsLog(folder.path, updates=updates)
        self._thread = ThreadPoolExecutor(1)
        self._saving: list[Future] = []
        self._saved = self._noted = updates
        best = folder.best_update()
        self._best_score = math.inf if best is None else folder.best.about(best)["score"]
        self._recent: dict[str, list[float]] = collections.defaultdict(list)
        self._since = time.perf_counter()
        self.error: BaseException | None = None

    def log(self, update: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._recent[name].append(value)
        self._noted = update
        if update % self._settings.log_every == 0:
            self.flush()

    def flush(self) -> None:
        """Logs the means since the last line."""
        if self._recent:
            now = time.perf_counter()
            means = {name: statistics.fmean(values) for name, values in self._recent.items()}
            means["seconds_per_update"] = (now - self._since) / len(self._recent["loss"])
            self._guarded(lambda: self._log.write(self._noted, means))
            self._recent.clear()
            self._since = now

    def log_validation(self, update: int, errors: Mapping[str, float], raw: Tensors, ema: Tensors) -> None:
        """The first of `errors` is the score."""
        self._guarded(lambda: self._log.write(update, {f"validation_{name}": x for name, x in errors.items()}))
        best, score = self._folder.best, next(iter(errors.values()))

        def write() -> None:
            best.save(update, {"raw": raw, "ema": ema}, {"score": score, **errors}, replace=True)
            best.keep_only([update])

        if score < self._best_score:
            self._best_score = score
            self._submit(write)

    def save(self, update: int, state: TrainState) -> None:
        latest = self._folder.latest

        def write() -> None:
            latest.save(update, {"raw": state.weights, "ema": state.ema, "optimizer": state.optimizer}, {})
            latest.keep_only(latest.updates()[-self._settings.keep_checkpoints :])

        def write_if_healthy() -> None:
            # An unhealthy state stopped at an earlier update. The loop learns of it soon, and saves it as that one.
            if int(state.updates) == update and update > self._saved:
                write()
                self._saved = update

        self._submit(write_if_healthy)

    def _submit(self, write: Callable[[], None]) -> None:
        # Waiting for older saves bounds the copies of the state that a slow disk would pile up.
        while len(self._saving) >= 2:
            self._saving.pop(0).result()
        self._saving.append(self._thread.submit(self._guarded, write))

    def _guarded(self, write: Callable[[], None]) -> None:
        """Keeps a failure for the loop, which has to stop all hosts at the same update."""
        try:
            write()
        except Exception as error:
            self.error = self.error or error

    def close(self) -> None:
        """Waits for the last save, and fails if any write did."""
        self._thread.shutdown()
        if self.error is not None:
            raise InputError(
                f"could not write to {self._folder.path}: {self.error}. "
                f"The same command continues from update {self._saved:,}."
            )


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
