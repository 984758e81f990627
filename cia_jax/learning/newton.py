"""Newton's method in a trust region: the default for a few parameters, or many separate ones."""

from collections.abc import Callable

import numpy as np

from .geometry import Geometry
from .objective import Objective, Point
from .verdict import Ending, Verdict, judge, nats, near


def newton(
    objective: Objective, point: Point, max_iterations: int, report: Callable[[Point], None]
) -> Ending:
    """Minimises from a feasible point with second derivatives. Each block has its own region."""
    unit, enough = nats(objective), near(objective)
    radius, stride = np.ones(objective.n_blocks), np.zeros_like(point.x)
    previous = np.full(objective.n_blocks, np.inf)
    blocked, done = np.zeros((2, objective.n_blocks), bool)
    for _ in range(max_iterations):
        shape = Geometry.at(objective, point)
        decrement = shape.decrement(point.gradient)
        # Near a true optimum the decrement squares at each step, until rounding stops it.
        done |= (decrement <= enough) & (decrement > previous / 8)
        done |= (decrement <= unit * max(objective.eps / 8, 1e-13)) | (radius < 8 * objective.eps)
        if done.all():
            break
        step, length, expected = shape.step(point.gradient, radius)
        trial = objective.curvature(point.x + step * ~done[:, None])
        gain = point.loss - trial.loss
        accepted = ~done & (gain >= 0.05 * expected - point.noise)
        quality = np.divide(gain, expected, np.full(len(gain), 0.5), where=expected > point.noise)
        radius = np.where(quality > 0.7, np.maximum(radius, 3 * length), radius)
        radius = np.where(accepted, np.where(quality < 0.2, length / 2, radius), length / 4)
        radius = np.maximum(radius, objective.eps)
        blocked = (trial.loss == np.inf) | (blocked & (expected < decrement / 4))
        stride = np.where((accepted & (gain > 1e-3 * unit + point.noise))[:, None], step, stride)
        point, previous = _merge(objective, accepted, trial, point), decrement
        report(point)
    reasons = [
        Verdict.EDGE if edge else Verdict.STALLED if stuck else Verdict.OUT_OF_ITERATIONS
        for edge, stuck in zip(blocked, done, strict=True)
    ]
    return judge(objective, point, stride, reasons)


def _merge(objective: Objective, accepted: np.ndarray, new: Point, old: Point) -> Point:
    """`new` in the accepted blocks and `old` in the others."""
    if accepted.all() or not accepted.any():
        return new if accepted.all() else old
    merged = {}
    for name in Point._fields:
        by_situation = name in ("log_policy", "scores", "value_jacobian")
        chosen = accepted[objective.block] if by_situation else accepted
        merged[name] = np.where(chosen, getattr(new, name).T, getattr(old, name).T).T
    return Point(**merged)
