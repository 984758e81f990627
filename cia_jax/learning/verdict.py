"""Deciding whether a fit has reached a finite optimum, in the same way at any size."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .curvature import Curvature
from .geometry import Geometry
from .objective import Objective, Point
from .sensitivity import scale_since, sensitivity

# The share of a step that a probe goes back, short of an origin at which a ratio would be 0 / 0.
_BACK = 0.9


class Verdict(enum.Enum):
    """Why a block's search ended."""

    CONVERGED = "converged"
    UNBOUNDED = "the estimate has no finite optimum: the likelihood keeps rising along"
    SADDLE = "it stopped at a saddle point or on a plateau: start from other parameters"
    EDGE = "the likelihood rises up to the edge of the parameters that have a finite solution"
    IMPRECISE = (
        "there is too little precision for parameters whose effects nearly cancel: use float64, or"
        " centre and scale what they multiply"
    )
    STALLED = (
        "no step improves the fit, yet the gradient is not zero: try the precision of float64, and"
        " keep the model and the penalty smooth"
    )
    UNCONFIRMED = (
        "the gradient is small, but the parameters are too many and too loosely held to show that"
        " this is an optimum: add a penalty, or strengthen it"
    )
    OUT_OF_ITERATIONS = "it ran out of iterations before reaching the optimum"


class Stop(NamedTuple):
    """Where an optimiser stopped."""

    found: Curvature
    shape: Geometry
    reasons: list[Verdict]
    """What to say of each block if it is not at an optimum."""


class Ending(NamedTuple):
    """Where an optimiser stopped, and what that place is."""

    found: Curvature
    verdicts: list[Verdict]
    escape: np.ndarray
    """`[B, n]`: for an unbounded block, the direction in which it runs off, and else zeros."""


def judge(objective: Objective, stop: Stop, start: np.ndarray) -> Ending:
    """Examines the end of a search."""
    (found, shape, reasons), near, total = stop, objective.near, objective.sample.total
    point = found.point
    decrement, saddle = shape.decrement(point.gradient), shape.is_saddle(total)
    if saddle.any():
        # Where many optima are nearly as good, the last digits can make the Hessian indefinite.
        decrement = Geometry.for_valleys(objective, found).decrement(point.gradient)
        saddle &= (decrement <= near) & _leads_down(objective, point, shape)
    arrived = found.sound & (decrement <= near)
    stopped = arrived | np.array([reason is Verdict.STALLED for reason in reasons])
    rounding = found.rounding(objective)

    # On an asymptote the gradient vanishes too. Far along it the loss is no higher, and far back
    # it is. That tells it from a flat direction, and from a true optimum.
    escape, slack = np.zeros_like(point.x), point.noise + 4 * rounding + near / 10
    for way in _ways_out(objective, stop, start):
        way = way * (stopped & ~escape.any(1))[:, None]
        if way.any():
            ahead, behind = (objective.at(point.x + t * way).loss - point.loss for t in (1, -_BACK))
            level = ahead <= slack + np.clip(behind / 1000, 0, 500 * near)
            endless = level & (slack + near < behind) & (behind < np.inf)
            escape = np.where(endless[:, None], way, escape)
            saddle |= behind < -slack - 10 * near

    def verdict(block: int) -> Verdict:
        if escape[block].any():
            return Verdict.UNBOUNDED
        if rounding[block] ** 2 > 1000 * near[block]:
            return Verdict.IMPRECISE
        if not arrived[block]:
            return reasons[block]
        if saddle[block]:
            return Verdict.SADDLE
        return Verdict.CONVERGED if found.complete else Verdict.UNCONFIRMED

    return Ending(found, list(map(verdict, range(len(near)))), escape)


def _leads_down(objective: Objective, point: Point, shape: Geometry) -> np.ndarray:
    """`[B]`: whether the loss falls noticeably along the axis of least curvature."""
    least = np.arange(shape.curvature.shape[1]) == shape.curvature.argmin(1)[:, None]
    error = shape.in_parameters(least / np.sqrt(shape.bend))
    losses = [objective.at(point.x + t * error).loss for t in (-1, -0.3, -0.1, 0.1, 0.3, 1)]
    return np.min(losses, 0) < point.loss - point.noise - 10 * objective.near


def _ways_out(objective: Objective, stop: Stop, start: np.ndarray) -> Iterator[np.ndarray]:
    """Long steps `[B, n]` along which the estimate may be running off.

    As a choice becomes certain, its score and its curvature both fall as `exp(−w)`, and so the
    squared score falls far below the curvature. At a true optimum they are about equal. The steps
    lie in the directions that are *quiet* in this way, flat ones included.
    """
    (found, shape, _), total = stop, objective.sample.total[:, None]
    bends, turn = np.linalg.eigh(found.hessian)
    root = np.sqrt(1e-2 * np.abs(bends) + total * max(100 * objective.eps, 1e-7))[:, None]
    information = objective.sample.outer_product(found.scores) + found.prior
    loudness, axes = np.linalg.eigh((turn / root).mT @ information @ (turn / root))
    x, gradient, scale = found.point.x, found.point.gradient, found.scale
    if not (loudness < 1).any() and found.basis.shape[2] == x.shape[1]:
        return
    if len(x) == 1:
        scale = np.maximum(scale, scale_since(objective, start, x))
    quiet = scale[..., None] * (found.basis @ (turn / root) @ (axes * (loudness < 1)[:, None]))
    quiet /= np.maximum(np.linalg.norm(quiet, axis=1, keepdims=True), 1e-300)
    onward = shape.in_parameters(shape.step(gradient, np.full(len(x), np.inf))[0])
    ways = scale[..., None] * np.stack([20 * onward, x - start, x], -1)
    yield from np.moveaxis(quiet @ (np.linalg.pinv(quiet) @ ways), -1, 0) / scale
    # A parameter may be so far out that it has next to no effect. Going back takes it to 0.
    idle = x**2 * sensitivity(objective, x) < objective.near if len(x) == 1 else found.spread == 0
    yield x * idle / _BACK
