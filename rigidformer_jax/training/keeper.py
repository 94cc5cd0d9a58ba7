"""Keeps a run's record: its log, its validation scores and its checkpoints, which are written in the background."""

import collections
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from rigidformer_jax.errors import InputError
from rigidformer_jax.model.network import Tensors
from rigidformer_jax.training.log import MetricsLog
from rigidformer_jax.training.run_folder import RunFolder
from rigidformer_jax.training.update import State


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """The `run` section of a config. Intervals are in updates, and all of it may change when a run continues."""

    log_every: int
    checkpoint_every: int
    keep_checkpoints: int
    validate_every_epochs: int  # 0 for never

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value < (least := 0 if name == "validate_every_epochs" else 1):
                raise InputError(f"run.{name} is {value}, but it must be {least} or more.")


class Keeper:
    """Only one process of a run has one."""

    def __init__(self, folder: RunFolder, settings: RunSettings, *, updates: int) -> None:
        self._folder, self._settings = folder, settings
        self._log = MetricsLog(folder.path, updates=updates)
        self._writer = ThreadPoolExecutor(1)
        self._saving: list[Future] = []
        self._saved = updates
        best = folder.best_update()
        self._best_score = math.inf if best is None else folder.best.about(best)["score"]
        self._recent: dict[str, list[float]] = collections.defaultdict(list)
        self._since = time.perf_counter()
        self.error: BaseException | None = None

    def note(self, update: int, metrics: Mapping[str, float], *, last: bool = False) -> None:
        """Logs the means since the last line, when one is due."""
        for name, value in metrics.items():
            self._recent[name].append(value)
        if update % self._settings.log_every == 0 or last:
            now = time.perf_counter()
            means = {name: statistics.fmean(values) for name, values in self._recent.items()}
            means["seconds_per_update"] = (now - self._since) / len(self._recent["loss"])
            self._guarded(lambda: self._log.write(update, means))
            self._recent.clear()
            self._since = now

    def note_validation(self, update: int, score: float, raw: Tensors, ema: Tensors) -> None:
        self._guarded(lambda: self._log.write(update, {"validation_position_rmse": score}))
        best = self._folder.best

        def write() -> None:
            best.save(update, {"raw": raw, "ema": ema}, {"score": score}, replace=True)
            best.keep_only([update])

        if score < self._best_score:
            self._best_score = score
            self._submit(write)

    def save(self, update: int, state: State) -> None:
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
        self._saving.append(self._writer.submit(self._guarded, write))

    def _guarded(self, write: Callable[[], None]) -> None:
        """Keeps a failure for the loop, which has to stop all hosts at the same update."""
        try:
            write()
        except Exception as error:
            self.error = self.error or error

    def close(self) -> None:
        """Waits for the last save, and fails if any write did."""
        self._writer.shutdown()
        if self.error is not None:
            raise InputError(
                f"could not write to {self._folder.path}: {self.error}. "
                f"The same command continues from update {self._saved:,}."
            )
