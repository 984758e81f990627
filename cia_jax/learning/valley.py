"""Following a long curved valley, as many parameters make if they act nonlinearly.

This is the method of Levenberg and Marquardt, with steps that bend. In a small neural network it
takes a few hundred iterations where Newton's method takes a thousand or more.
"""

from collections.abc import Callable

import numpy as np

from .curvature import Curvature, measured
from .geometry import Geometry
from .newton import resized
from .objective import Objective, Point
from .verdict import Stop, Verdict

_CORRECTIONS = 6
_IDLE = 40
# The second derivatives that it may measure in all, counted in directions.
_MOST_DIRECTIONS = 80_000


def follow_valley(
    objective: Objective,
    found: Curvature,
    start: np.ndarray,
    max_iterations: int,
    report: Callable[[Point], None],
) -> Stop:
    """Minimises one block from a measured point, and measures again after every step."""
    radius, idle, best, spent = np.ones(1), 0, found.point.loss[0], 0
    shape = Geometry.for_valleys(objective, found)
    for _ in range(max_iterations):
        # Gains are small here, so they are held against the usual rounding and not its bound.
        point, noise = found.point, found.point.noise / 16
        if shape.decrement(point.gradient) <= objective.near or idle == _IDLE:
            break
        move, expected = shape.step(point.gradient, radius)
        trial = _bent(objective, shape, point, move, (point.loss - 0.7 * expected + noise)[0])
        accepted, radius = resized(radius, move, expected, point.loss - trial.loss + noise)
        report(trial if accepted else point)
        if accepted:
            _, n, m = found.basis.shape
            # A subspace that needs half of the directions costs more than all of them.
            found, spent = measured(objective, trial, start if 2 * m < n else None), spent + m
            shape = Geometry.for_valleys(objective, found)
            if not (found.complete and found.sound) or spent > _MOST_DIRECTIONS:
                break
        gained = trial.loss[0] < best - noise[0]
        best, idle = (trial.loss[0], 0) if gained else (best, idle + 1)
    reason = Verdict.STALLED if idle == _IDLE else Verdict.OUT_OF_ITERATIONS
    reason = reason if found.complete else Verdict.UNCONFIRMED
    return Stop(found, Geometry.of(objective, found), [reason])


def _bent(
    objective: Objective, shape: Geometry, point: Point, move: np.ndarray, enough: float
) -> Point:
    """The end of a step, moved back towards the floor of the valley until its loss is low `enough`.

    Each correction is the damped step for the part of the gradient that the model did not foresee.
    """
    slope, trial = (
        shape.along_axes(point.gradient),
        objective.at(point.x + shape.in_parameters(move)),
    )
    give = np.divide(move, -slope, np.zeros_like(move), where=slope != 0)
    for _ in range(_CORRECTIONS):
        if not enough < trial.loss[0] < np.inf:
            break
        fix = give * (slope + shape.curvature * move - shape.along_axes(trial.gradient))
        if np.linalg.norm(fix) > np.linalg.norm(move):
            break
        again = objective.at(trial.x + shape.in_parameters(fix))
        if again.loss[0] >= trial.loss[0]:
            break
        trial = again
    return trial
