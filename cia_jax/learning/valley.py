"""Following a long curved valley, as many parameters make if they act nonlinearly.

This is the method of Levenberg and Marquardt, with steps that bend. In a small neural network it
takes a few hundred iterations where Newton's method takes a thousand or more.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from .curvature import Curvature, measured
from .geometry import Geometry
from .newton import resized
from .objective import Objective, Point
from .verdict import Stop, Verdict

_CORRECTIONS = 6
_WINDOW = 40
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
    radius, spent, gains = np.ones(1), 0, deque([np.inf], maxlen=_WINDOW)
    shape = Geometry.for_valleys(objective, found)
    for _ in range(max_iterations):
        point, stalled = found.point, sum(gains) < objective.near[0] / 10
        if stalled or shape.decrement(point.gradient) <= objective.near:
            break
        move, expected = shape.step(point.gradient, radius)
        trial = _bent(objective, shape, point, move, 0.7 * expected[0])
        gain = _gain(point, trial)
        accepted, radius = resized(radius, move, expected, np.array([gain]))
        gains.append(gain if accepted else 0)
        report(trial if accepted else point)
        if accepted:
            _, n, m = found.basis.shape
            # A subspace that needs half of the directions costs more than all of them.
            found, spent = measured(objective, trial, start if 2 * m < n else None), spent + m
            shape = Geometry.for_valleys(objective, found)
            if not (found.complete and found.sound) or spent > _MOST_DIRECTIONS:
                break
    reason = Verdict.STALLED if stalled else Verdict.OUT_OF_ITERATIONS
    reason = reason if found.complete else Verdict.UNCONFIRMED
    return Stop(found, Geometry.of(objective, found), [reason])


def _gain(point: Point, trial: Point) -> float:
    """The fall in the loss. Where rounding could hide it, the gradients at both ends still tell."""
    fall = (point.loss - trial.loss)[0]
    if not abs(fall) < point.noise[0] / 2:
        return fall
    by_slope = (point.x - trial.x)[0] @ (point.gradient + trial.gradient)[0] / 2
    return by_slope if abs(by_slope - fall) < point.noise[0] / 2 else fall


def _bent(
    objective: Objective, shape: Geometry, point: Point, move: np.ndarray, enough: float
) -> Point:
    """The end of a step, moved back towards the floor of the valley until it gains `enough`.

    Each correction is the damped step for the part of the gradient that the model did not foresee.
    """
    slope = shape.along_axes(point.gradient)
    give = np.divide(move, -slope, np.zeros_like(move), where=slope != 0)
    trial = objective.at(point.x + shape.in_parameters(move))
    for _ in range(_CORRECTIONS):
        if not -np.inf < _gain(point, trial) < enough:
            break
        fix = give * (slope + shape.curvature * move - shape.along_axes(trial.gradient))
        if np.linalg.norm(fix) > np.linalg.norm(move):
            break
        again = objective.at(trial.x + shape.in_parameters(fix))
        if _gain(trial, again) <= 0:
            break
        trial = again
    return trial
