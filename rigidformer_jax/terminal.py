"""What is shown in the terminal. Progress and notices go to standard error, so that a result can be piped."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# Control codes, what breaks or reorders a line, and what stands for a file name's bytes that are no text.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    """Spells out what a terminal would obey. Names in users' files can hold anything."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], line)


def say(line: str) -> None:
    """Prints one line of a command's result."""
    print(printable(line), flush=True)


def notify(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def with_progress(items: Iterable[Item], description: str, *, total: int | None = None) -> Iterator[Item]:
    from rich.console import Console  # Not needed for `--help`.
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield from progress.track(items, total=total, description=description)
