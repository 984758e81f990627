"""`cia-jax sweep`."""

import warnings

import numpy as np

import cia_jax as cia

from ..planning.errors import raise_on_failure
from ..planning.options import options_of
from . import outputs, terminal
from .options import Sweep
from .problem import Problem

_FIGURES = ("expected_return", "entropy", "believed_return")


def run(options: Sweep) -> None:
    outputs.check(options)
    problem = Problem.of(options)
    problem.describe()
    results = {backup: _sweep(problem, backup) for backup in problem.backups}

    count = len(problem.temperatures)
    columns = {
        "backup": np.repeat(problem.backups, count),
        "prior": np.repeat(problem.prior or "model", count * len(results)),
        "temperature": np.tile(problem.temperatures, len(results)),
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
    if "exact" in results and (problem.temperatures == 0).any():
        terminal.say(
            "note: at temperature 0 the exact backup assumes the best outcome and has no "
            "posterior, so believed_return is blank"
        )
    outputs.save(options, lambda: columns, lambda: cia.plot.sweep(results), problem.caption)


def _sweep(problem: Problem, backup: str) -> "cia.Sweep":
    """Temperatures with no answer are reported and left blank, unless none has one."""
    temperatures, settings = problem.temperatures, problem.settings(backup)
    with terminal.progress(f"{backup} backup") as report:
        result = cia.sweep(problem.mdp, temperatures, throw=False, progress=report, **settings)
    try:
        checked = options_of(problem.mdp, temperature=temperatures, **settings)
        raise_on_failure(problem.mdp, checked, result.status)
    except cia.ConvergenceError as error:
        if not np.asarray(result.converged).any():
            raise
        warnings.warn(f"some rows of the {backup} backup are blank: {error}", stacklevel=1)
    return result
