"""Repeats the update until the run ends, is told to stop, or fails."""

import collections
import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from rigidformer_jax.errors import InputError
from rigidformer_jax.model.network import Tensors
from rigidformer_jax.training.devices import Devices
from rigidformer_jax.training.feed import Feed
from rigidformer_jax.training.keeper import Keeper
from rigidformer_jax.training.update import State

# The host reads an update's report this many updates later, so that the devices always have work in hand.
_LAG = 2


class Outcome(NamedTuple):
    updates: int
    signal: int | None = None  # that stopped the run early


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
    feed: Feed
    keeper: Keeper | None
    checkpoint_every: int
    validate_at: Callable[[int], bool]
    validate: Callable[[Tensors], float]
    show: Callable[[int, dict[str, float]], None]

    def run(self, state: State) -> Outcome:
        """Does the feed's updates, and saves the state that it ends with."""
        devices, keeper, updates = self.devices, self.keeper, self.feed.updates
        stop_flags = [devices.share_out([np.int32(flag)] * len(devices.local)) for flag in (0, 1)]
        reports: collections.deque[tuple[int, Array]] = collections.deque()
        with _deferred_signals() as received, contextlib.closing(keeper) if keeper else contextlib.nullcontext():
            try:
                for done, (capacity, windows) in enumerate(self.feed.batches(), start=updates.start + 1):
                    # The wish to stop travels with the update, so that all hosts stop after the same one.
                    stop = stop_flags[bool(received or (keeper and keeper.error))]
                    state, report = self.feed.program(capacity)(state, windows, stop)
                    report.copy_to_host_async()
                    reports.append((done, report))
                    self._keep(done, state)
                    if len(reports) > _LAG and not self._read(*reports.popleft()):
                        break
                while reports:
                    self._read(*reports.popleft(), last=not reports)
            finally:
                # An update that failed has used up its input, and then there is nothing to save.
                if not state.updates.is_deleted():
                    state = devices.local_copy(state)
                    if keeper:
                        keeper.save(int(state.updates), state)
        done = int(state.updates)
        if not state.healthy:
            raise InputError(
                f"the loss or gradient of update {done + 1:,} is not finite. The run kept its state before that."
            )
        return Outcome(done, None if done == updates.stop else received[0] if received else signal.SIGTERM)

    def _keep(self, done: int, state: State) -> None:
        # Validation comes first: a run that continues from this checkpoint will not go back for it.
        if self.validate_at(done) and self.devices.local_copy(state.healthy):
            raw, ema = self.devices.local_copy((state.weights, state.ema))
            # Every host scores, since one that waited for another that long might take it for dead.
            score = self.validate(ema)
            if self.keeper:
                self.keeper.note_validation(done, score, raw, ema)
        if self.keeper and done % self.checkpoint_every == 0:
            self.keeper.save(done, self.devices.local_copy(state))

    def _read(self, done: int, array: Array, *, last: bool = False) -> bool:
        """Logs one update, and says whether to go on."""
        report = self.devices.read(array)
        if report.healthy and self.keeper:
            self.keeper.note(done, report.metrics, last=last)
            self.show(done, report.metrics)
        return report.healthy and not report.stop_asked
