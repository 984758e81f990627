"""Showing that a fit is moving."""

import sys
import time
from collections.abc import Callable

from .objective import Point

Show = bool | Callable[[int, float], None] | None
_QUIET_SECONDS = 2.0


class Progress:
    """Keeps the history of a fit, and reports it.

    True draws one line on standard error. None does too once a fit is slow, in a terminal or a
    notebook. A function is called with the iteration and the log-likelihood.
    """

    def __init__(self, show: Show) -> None:
        self.history: list[float] = []
        self._callback = show if callable(show) else None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        delay = 0 if show is True else _QUIET_SECONDS if show is None and watched else float("inf")
        self._next, self._drawn = time.monotonic() + delay, False

    def __call__(self, point: Point) -> None:
        self.history.append(float(point.log_likelihood.sum()))
        if self._callback:
            self._callback(len(self.history) - 1, self.history[-1])
        if time.monotonic() >= self._next:
            self._draw("")

    def _draw(self, end: str) -> None:
        line = f"iteration {len(self.history) - 1}, log-likelihood {self.history[-1]:<14.4f}"
        print(f"\rfitting: {line}", end=end, file=sys.stderr, flush=True)
        self._next, self._drawn = time.monotonic() + 0.2, True

    def close(self) -> None:
        """Ends the line."""
        if self._drawn:
            self._draw("\n")
