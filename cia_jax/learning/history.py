"""The log-likelihood at each iteration of a fit: kept for the result, and shown as it goes."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from .. import display

Show = bool | Callable[[int, float], None] | None
_QUIET_SECONDS = 2.0


class History:
    """Is called with the log-likelihood at each iteration, and reports it as `show` asks.

    True shows progress on standard error. None does too once a fit is slow, in a terminal or a
    notebook. A function is called with the iteration and the log-likelihood.
    """

    def __init__(self, show: Show) -> None:
        self.log_likelihoods: list[float] = []
        self._callback = show if callable(show) else None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        delay = 0 if show is True else _QUIET_SECONDS if show is None and watched else math.inf
        self._shown_from = time.monotonic() + delay
        self._display = ExitStack()
        self._report: display.Report | None = None

    def __call__(self, log_likelihood: float) -> None:
        self.log_likelihoods.append(float(log_likelihood))
        if self._callback:
            self._callback(len(self.log_likelihoods) - 1, self.log_likelihoods[-1])
        if time.monotonic() >= self._shown_from:
            self._report = self._report or self._display.enter_context(display.progress("fitting"))
            self._report(note=self._latest())

    def close(self) -> None:
        """Replaces whatever was shown with a line that says where the fit ended."""
        self._display.close()
        if self._report:
            print("fitting:", self._latest(), file=sys.stderr)

    def _latest(self) -> str:
        return in_words(len(self.log_likelihoods) - 1, self.log_likelihoods[-1])


def in_words(iteration: int, log_likelihood: float) -> str:
    """How far a fit has come."""
    return f"iteration {iteration}, log-likelihood {log_likelihood:.4f}"
