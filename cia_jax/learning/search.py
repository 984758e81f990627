"""From a feasible point to an optimum: choosing the method."""

import dataclasses
from collections.abc import Callable

from . import descent
from .curvature import measured
from .geometry import Geometry
from .newton import newton
from .objective import Objective, Point
from .valley import follow_valley
from .verdict import Ending, judge

# With more parameters than this, L-BFGS gets close for less than the Hessians would cost.
NEWTON_PARAMETERS = 24
_RESTARTS = 4


def search(
    objective: Objective,
    point: Point,
    report: Callable[[Point], None],
    max_iterations: int | None = None,
    optimizer: descent.Optimizer | None = None,
) -> Ending:
    """Minimises the objective, and judges where that ends."""
    report(point)
    if optimizer is not None or point.x.shape[1] > NEWTON_PARAMETERS:
        objective = dataclasses.replace(objective, many_gradients=True)
    ending = _descend(objective, point, report, max_iterations, optimizer)
    for _ in range(_RESTARTS if optimizer is None and len(point.x) == 1 else 0):
        if (lower := _beyond(objective, ending)) is None:
            break
        report(lower)
        ending = _descend(objective, lower, report, max_iterations, None)
    return ending


def _beyond(objective: Objective, ending: Ending) -> Point | None:
    """A lower point far along what looked like an asymptote, if there is one.

    A few huge features, as price an action out, first hide what the others say.
    """
    best = point = ending.found.point
    for power in range(1, 13 if ending.escape.any() else 0):
        trial = objective.at(point.x + 10.0**power * ending.escape)
        rounding = ending.found._replace(point=trial).rounding(objective)
        slack = objective.sample.nats / 10 + point.noise + 8 * rounding
        if trial.loss > best.loss + slack:
            break
        best = trial if trial.loss < best.loss - slack else best
    return None if best is point else best


def _descend(
    objective: Objective,
    point: Point,
    report: Callable[[Point], None],
    max_iterations: int | None,
    optimizer: descent.Optimizer | None,
) -> Ending:
    start, (n_blocks, n) = point.x, point.x.shape
    many, settled = n > NEWTON_PARAMETERS and n_blocks == 1, optimizer is None
    if optimizer is not None:
        point = optimizer.minimise(objective, point, max_iterations or 2000, report)
    elif many:
        point, settled = descent.lbfgs(objective, point, max_iterations or 2000, report)
    found, budget = measured(objective, point, start), max_iterations or (1000 if many else 500)
    if settled and many and Geometry.of(objective, found).is_saddle(objective.sample.total):
        stop = follow_valley(objective, found, start, budget, report)
    else:
        stop = newton(objective, found, start, budget if settled else 0, report)
    return judge(objective, stop, start)
