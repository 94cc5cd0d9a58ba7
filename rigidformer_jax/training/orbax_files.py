"""Writes and reads one Orbax tree of named arrays. Either fails with an `OSError` of a few words."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Notes a failed write and lets the others end. Orbax would abandon them, and each would print a traceback."""

    def __init__(self, failures: list[Exception]) -> None:
        super().__init__()
        self._failures = failures

    async def _open_and_write(self, *args: Any, **options: Any) -> None:
        try:
            await super()._open_and_write(*args, **options)
        except Exception as error:
            self._failures.append(error)


@contextlib.contextmanager
def _checkpointer(**options: Any) -> Iterator[ocp.Checkpointer]:
    # The state is the same on all hosts, so each reads or writes it without waiting for the others.
    this = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, **options)

    def is_news(record: logging.LogRecord) -> bool:
        """Orbax logs an error, with its traceback, and then raises it too."""
        return record.levelno < logging.ERROR

    logging.getLogger("absl").addFilter(is_news)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        logging.getLogger("absl").removeFilter(is_news)


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    failures: list[Exception] = []
    # Orbax warns of a registry with no handler for JAX's arrays, even where there are none.
    handlers = (np.ndarray, _PatientHandler(failures)), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    try:
        with _checkpointer(type_handler_registry=registry) as checkpointer:
            checkpointer.save(path, {name: np.asarray(x) for name, x in arrays.items()})
    except Exception as error:
        failures.append(error)
    if failures:
        raise OSError(_cause(failures[0])) from failures[0]


def read(path: Path) -> dict[str, Any]:
    try:
        with _checkpointer() as checkpointer:
            return checkpointer.restore(path)
    except Exception as error:  # Orbax and TensorStore report damage as any of several types.
        raise OSError(_cause(error)) from error


def _cause(error: Exception) -> str:
    """A few words. TensorStore puts the system's error at the end of a very long line."""
    if found := re.search(r"(?:os_error_code='|\[Errno )(\d+)", str(error)):
        return os.strerror(int(found[1]))
    return str(error).partition("\n")[0][:200] or type(error).__name__
