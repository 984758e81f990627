"""From a feasible point to an optimum: choosing the method."""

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
    many, settled = n > NEWTON_PARAMETERS and n_blocks == 1, optimizer is None
    if optimizer is not None:
        point = optimizer.minimise(objective, point, max_iterations or 2000, report)
    elif many:
        point, settled = descent.lbfgs(objective, point, max_iterations or 2000, report)
    found, budget = measured(objective, point, start), 1000 if many else max_iterations or 500
    if settled and many and Geometry.of(objective, found).is_saddle(objective.sample.total):
        stop = follow_valley(objective, found, start, budget, report)
    else:
        stop = newton(objective, found, start, budget if settled else 0, report)
    return judge(objective, stop, start)
