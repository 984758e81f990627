"""Showing on standard error that long work is moving, for fits and for the commands."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

SECONDS_BETWEEN_LINES = 5


class Report(Protocol):
    """Says how far the work has come: `done` of `total`, or in words if its end is unknown."""

    def __call__(self, done: int = 0, total: int | None = None, note: str = "") -> None: ...


@contextmanager
def progress(label: str) -> Iterator[Report]:
    """Shows a bar in a terminal until the block ends, and elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn, TimeElapsedColumn

    class CursorKept(Console):
        """A signal may end the process with no chance to show a hidden cursor again."""

        def show_cursor(self, show: bool = True) -> bool:
            return False

    console = CursorKept(stderr=True)
    # In a notebook rich needs ipywidgets, and warns without it.
    if console.is_jupyter or not console.is_terminal:
        yield _lines(label)
        return
    columns = *Progress.get_default_columns()[:3], TextColumn("{task.fields[note]}")
    # What a user's model prints must stay on standard output.
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=None, note="")
        yield lambda done=0, total=None, note="": bar.update(
            task, completed=done, total=total, note=note
        )


def _lines(label: str) -> Report:
    last = time.monotonic()

    def report(done: int = 0, total: int | None = None, note: str = "") -> None:
        nonlocal last
        if done != total and time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            print(f"{label}:", note or f"{done:,} of {total:,}", file=sys.stderr)
            last = time.monotonic()

    return report
