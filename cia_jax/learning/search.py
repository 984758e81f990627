"""From a start to an optimum: finding feasible parameters, and choosing the method."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..planning.errors import raise_on_failure
from ..planning.solution import ConvergenceError, Status
from . import descent
from .likelihood import require_allowed
from .newton import newton
from .objective import Objective, Point
from .verdict import Ending, Verdict, judge, judge_by_gradients

# Newton's method costs two linear solves a parameter in each iteration, and L-BFGS one in all.
NEWTON_PARAMETERS = 24
# Up to this many, a fit by gradients is finished or checked with the Hessian.
HESSIAN_PARAMETERS = 64


def search(
    objective: Objective,
    start: np.ndarray,
    safer: np.ndarray | None,
    optimizer: Any,
    max_iterations: int | None,
    report: Callable[[Point], None],
) -> Ending:
    """Minimises the objective. `safer` is a direction in which values are known to fall."""
    n = start.shape[1]
    by_newton = optimizer is None and n <= NEWTON_PARAMETERS
    point = _feasible(
        objective, objective.curvature if by_newton else objective.slope, start, safer
    )
    report(point)
    if by_newton:
        return newton(objective, point, max_iterations or 200, report)
    budget, late = max_iterations or 2000, Verdict.OUT_OF_ITERATIONS
    if optimizer is None:
        point, settled = descent.lbfgs(objective, point, budget, report)
        if settled and n <= HESSIAN_PARAMETERS:
            return newton(objective, objective.curvature(point.x), 30, report)
    else:
        point = descent.with_optax(optimizer, objective, point, budget, report)
        if n <= HESSIAN_PARAMETERS:
            return judge(
                objective, objective.curvature(point.x), point.x - start, [late] * len(start)
            )
        settled = descent.has_settled(objective, point)
    return judge_by_gradients(objective, point, point.x - start, settled)


def _feasible(
    objective: Objective,
    evaluate: Callable[[np.ndarray], Point],
    start: np.ndarray,
    safer: np.ndarray | None,
) -> Point:
    point, candidates = evaluate(start), _candidates(start, safer)
    while not np.isfinite(point.loss).all():
        if (point.log_likelihood == -np.inf).any():
            require_allowed(objective.plan(point.x), objective.counts)
            why = "which has probability 0: a fit needs a temperature above 0"
            objective.counts.require_possible(point.log_policy == -np.inf, why)
        if (candidate := next(candidates, None)) is None:
            _give_up(objective, start)
        else:
            point = evaluate(np.where(np.isfinite(point.loss)[:, None], point.x, candidate))
    return point


def _give_up(objective: Objective, start: np.ndarray) -> None:
    plan = objective.plan(start)
    try:
        raise_on_failure(plan.mdp, plan.options, plan.status, plan.error_bound)
    except ConvergenceError as error:
        message = f"no feasible start was found near init. At init: {error}"
        raise ConvergenceError(message, error.status) from None
    raise ConvergenceError(
        "no feasible start was found: the likelihood's derivatives are not finite at init.",
        Status.NO_FINITE_SOLUTION,
    )


def _candidates(start: np.ndarray, safer: np.ndarray | None) -> Iterator[np.ndarray]:
    """Costs and inverse temperatures make values finite when large, so these go ever further."""
    signs = np.random.default_rng(0)
    for size in (0.5, 2.0, 8.0, 32.0, 128.0):
        if safer is not None:
            yield start + 2 * size * safer
        if start.any():
            yield start * (1 + 2 * size)
        yield start - size
        yield start + size
    for size in (2.0, 8.0) * 6:
        yield start + size * signs.choice([-1, 1], start.shape)
