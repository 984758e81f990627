"""Pictures of a fit."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import Panels, label_ticks, panel, panels, tidy

if TYPE_CHECKING:
    from .. import Fit


def fit_progress(result: "Fit", *, ax: Axes | None = None) -> Axes:
    """The log-likelihood at each iteration."""
    ax = panel(ax)
    ax.plot(result.history, marker="o" if len(result.history) <= 50 else "", markersize=4)
    outcome = "Converged" if result.converged else "Did not converge"
    title = f"{outcome} at {float(result.log_likelihood):,.2f}"
    ax.set(xlabel="iteration", ylabel="log-likelihood", title=title)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(ax)
    return ax


def fit_intervals(
    result: "Fit", *, kind: Any = "hessian", level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Each estimate with its confidence interval. A hollow dot has no finite interval."""
    summary = result.summary(kind=kind, level=level)
    ax = panel(ax)
    row = np.arange(len(summary.names))
    known = np.isfinite(summary.lower) & np.isfinite(summary.upper)
    ax.axvline(0, color="grey", linewidth=0.8)
    ax.hlines(row[known], summary.lower[known], summary.upper[known], color="C0", linewidth=2)
    ax.scatter(summary.estimate, row, c=np.where(known, "C0", "white"), edgecolors="C0", zorder=3)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    label_ticks(ax.yaxis, summary.names)
    title = f"{100 * level:g}% intervals ({kind})"
    ax.set(xlabel="estimate", ylim=(len(row) - 0.5, -0.5), title=title)
    tidy(ax)
    return ax


def fit(
    result: "Fit", *, kind: Any = "hessian", level: float = 0.95, axes: Panels | None = None
) -> np.ndarray:
    """A fit's progress beside its intervals."""
    drawn = panels(axes, 2)
    fit_progress(result, ax=drawn[0])
    fit_intervals(result, kind=kind, level=level, ax=drawn[1])
    return drawn
