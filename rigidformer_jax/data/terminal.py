"""Progress and notices. They go to standard error, so that a command's result can be piped."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def with_progress(items: Iterable[Item], description: str, *, total: int) -> Iterator[Item]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield from progress.track(items, total=total, description=description)
