"""What a run shows on the terminal."""

import time

import jax
from ml_collections import ConfigDict
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rigidformer_jax.data.terminal import printable
from rigidformer_jax.training.devices import is_primary

_SECONDS_BETWEEN_LINES = 30


class Display:
    """A progress bar, or a line now and then where the output is a file."""

    def __init__(self, config: ConfigDict, scope: str, updates: range, *, devices: int) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=not is_primary())
        what = f"Fine-tuning {config.init_from}" if config.init_from else f"Training {config.name}"
        device = f"{devices} {jax.default_backend()} device{'s' * (devices > 1)}"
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
