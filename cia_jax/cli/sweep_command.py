"""`cia-jax sweep`."""

import warnings

import numpy as np

import cia_jax as cia

from .. import display
from ..planning.errors import raise_on_failure
from ..planning.options import options_of
from . import destinations, terminal
from .flags import SweepFlags
from .request import Request

_FIGURES = ("expected_return", "entropy", "believed_return")


def run(flags: SweepFlags) -> None:
    destinations.check(flags)
    request = Request.of(flags)
    request.describe()
    results = {backup: _sweep(request, backup) for backup in request.backups}

    count = len(request.temperatures)
    columns = {
        "backup": np.repeat(request.backups, count),
        "prior": np.repeat(request.prior or "model", count * len(results)),
        "temperature": np.tile(request.temperatures, len(results)),
        **{name: np.concatenate([getattr(r, name) for r in results.values()]) for name in _FIGURES},
    }
    stride = -(-count // terminal.MOST_ROWS)
    shown = np.arange(count) % stride == 0
    shown[-1] = True
    rows = np.tile(shown, len(results))
    printed = {name: column[rows] for name, column in columns.items() if name != "prior"}
    terminal.table(printed, aligned=_FIGURES)
    if not shown.all():
        terminal.say(f"{shown.sum()} of {count} temperatures shown; --out writes them all")
    if "exact" in results and (request.temperatures == 0).any():
        terminal.say(
            "note: at temperature 0 the exact backup assumes the best outcome and has no "
            "posterior, so believed_return is blank"
        )
    destinations.save(flags, lambda: columns, lambda: cia.plot.sweep(results), request.caption)


def _sweep(request: Request, backup: str) -> "cia.Sweep":
    """Temperatures with no answer are reported and left blank, unless none has one."""
    temperatures, settings = request.temperatures, request.settings(backup)
    with display.progress(f"{backup} backup") as report:
        result = cia.sweep(request.mdp, temperatures, throw=False, progress=report, **settings)
    try:
        checked = options_of(request.mdp, temperature=temperatures, **settings)
        raise_on_failure(request.mdp, checked, result.status)
    except cia.ConvergenceError as error:
        if not np.asarray(result.converged).any():
            raise
        warnings.warn(f"some rows of the {backup} backup are blank: {error}", stacklevel=1)
    return result
