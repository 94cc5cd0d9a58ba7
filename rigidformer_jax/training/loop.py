"""Repeats the update until the run ends, is told to stop, or fails."""

import collections
import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.network import Tensors
from rigidformer_jax.terminal import printable
from rigidformer_jax.training.devices import Devices, is_primary
from rigidformer_jax.training.prefetcher import Prefetcher
from rigidformer_jax.training.run_writer import RunWriter
from rigidformer_jax.training.update import TrainState


class Outcome(NamedTuple):
    updates: int
    signal: int | None = None  # that stopped the run early


@dataclasses.dataclass
class Patience:
    """Ends a run whose validation score has stopped improving."""

    updates: int  # that it may do after its best; 0 for any number
    best_update: int = 0
    best_score: float = math.inf

    def note(self, update: int, score: float) -> None:
        if score < self.best_score:
            self.best_update, self.best_score = update, score

    def is_over(self, update: int) -> bool:
        return 0 < self.updates <= update - self.best_update


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first SIGTERM or Ctrl-C instead of ending. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    with contextlib.ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield received


@dataclasses.dataclass
class Loop:
    devices: Devices
    prefetcher: Prefetcher
    writer: RunWriter | None
    checkpoint_every: int
    validate_at: Callable[[int], bool]
    validate: Callable[[Tensors], Mapping[str, float]]  # The first is the score.
    patience: Patience
    show: Callable[[int, dict[str, float]], None]

    def run(self, state: TrainState) -> Outcome:
        """Does the prefetcher's updates, and saves the state that it ends with."""
        devices, writer, updates = self.devices, self.writer, self.prefetcher.updates
        stop_flags = [devices.shard([np.int32(flag)] * len(devices.local)) for flag in (0, 1)]
        reports: collections.deque[tuple[int, Array]] = collections.deque()
        with _deferred_signals() as received, contextlib.closing(writer) if writer else contextlib.nullcontext():
            try:
                for done, (capacity, windows) in enumerate(self.prefetcher.batches(), start=updates.start + 1):
                    # The wish to stop travels with the update, so that all hosts stop after the same one.
                    stop = stop_flags[bool(received or (writer and writer.error))]
                    state, report = self.prefetcher.program(capacity)(state, windows, stop)
                    report.copy_to_host_async()
                    reports.append((done, report))
                    self._validate_and_save(done, state)
                    is_due = len(reports) > devices.lag
                    if self.patience.is_over(done) or (is_due and not self._read(*reports.popleft())):
                        break
                for unread in reports:
                    self._read(*unread)
                if writer:
                    writer.flush()
            finally:
                # An update that failed has used up its input, and then there is nothing to save.
                if not state.updates.is_deleted():
                    state = devices.local_copy(state)
                    if writer:
                        writer.save(int(state.updates), state)
        done = int(state.updates)
        if not state.healthy:
            raise InputError(
                f"the loss or gradient of update {done + 1:,} is not finite. The run kept its state before that."
            )
        has_ended = done == updates.stop or self.patience.is_over(done)
        return Outcome(done, None if has_ended else received[0] if received else signal.SIGTERM)

    def _validate_and_save(self, done: int, state: TrainState) -> None:
        # Validation comes first: a run that continues from this checkpoint will not go back for it.
        if self.validate_at(done) and self.devices.local_copy(state.healthy):
            raw, ema = self.devices.local_copy((state.weights, state.ema))
            # Every host scores, since one that waited for another that long might take it for dead.
            errors = self.validate(ema)
            self.patience.note(done, next(iter(errors.values())))
            if self.writer:
                self.writer.log_validation(done, errors, raw, ema)
        if self.writer and done % self.checkpoint_every == 0:
            self.writer.save(done, self.devices.local_copy(state))

    def _read(self, done: int, array: Array) -> bool:
        """Logs one update, and says whether to go on."""
        report = self.devices.read(array)
        if report.healthy and self.writer:
            self.writer.log(done, report.metrics)
            self.show(done, report.metrics)
        return report.healthy and not report.stop_asked


_SECONDS_BETWEEN_LINES = 30


class Display:
    """A progress bar, or a line now and then where the output is a file."""

    def __init__(self, config: ConfigDict, scope: str, updates: range, devices: Devices) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=not is_primary())
        what = f"Fine-tuning {config.init_from}" if config.init_from else f"Training {config.name}"
        device = f"{devices.count} {devices.unit}{'s' * (devices.count > 1)}"
        self._console.print(
            printable(f"{what} on {scope}, from update {updates.start:,} to {updates.stop:,}:"),
            f"{config.training.batch_size} windows a batch on {device}.",
        )
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._progress = Progress(*columns, console=self._console, refresh_per_second=2)
        self._task = self._progress.add_task("compiling", total=updates.stop, completed=updates.start)
        self._last, self._loss, self._printed = updates.stop, 0.0, 0.0

    def __enter__(self) -> "Display":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def show(self, update: int, metrics: dict[str, float]) -> None:
        self._loss = 0.9 * self._loss + 0.1 * metrics["loss"] if self._loss else metrics["loss"]
        self._progress.update(self._task, completed=update, description=f"loss {self._loss:.3e}")
        if not self._console.is_terminal and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            self._console.print(f"update {update:,} of {self._last:,}: loss {self._loss:.3e}")
