"""From a feasible point to an optimum: choosing the method."""

from collections.abc import Callable

from . import descent
from .curvature import measured
from .geometry import Geometry
from .newton import newton
from .objective import Objective, Point
from .verdict import Ending, Stop, Verdict, judge

# With more parameters than this, L-BFGS gets close for less than the Hessians would cost.
NEWTON_PARAMETERS = 24


def search(
    objective: Objective,
    point: Point,
    report: Callable[[Point], None],
    max_iterations: int | None = None,
    optimizer: descent.Optimizer | None = None,
) -> Ending:
    """Minimises the objective, and judges where that ends."""
    start, (n_blocks, n) = point.x, point.x.shape
    report(point)
    if optimizer is not None:
        point, settled = optimizer.minimise(objective, point, max_iterations or 2000, report), False
    elif n > NEWTON_PARAMETERS and n_blocks == 1:
        point, settled = descent.lbfgs(objective, point, max_iterations or 2000, report)
        max_iterations = 100
    else:
        settled = True
    if settled:
        stop = newton(objective, point, start, max_iterations or 500, report)
    else:
        found = measured(objective, point, start)
        stop = Stop(found, Geometry.of(objective, found), [Verdict.OUT_OF_ITERATIONS] * n_blocks)
    return judge(objective, stop, start)
