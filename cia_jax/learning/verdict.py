"""Deciding whether a fit has reached a finite optimum."""

import enum
from typing import NamedTuple

import numpy as np

from .geometry import Geometry
from .objective import Objective, Point
from .sensitivity import Sensitivity, squared_scores

# A fit has converged once it is within 1% of a standard error of the optimum.
NEAR = 1e-4
# With less than this share of its effect on likely choices, a parameter may be on an asymptote.
_SATURATED = 1e-3


class Verdict(enum.Enum):
    """Why a block's search ended."""

    CONVERGED = "converged"
    UNBOUNDED = "the estimate has no finite optimum: the likelihood keeps rising along"
    SADDLE = "it stopped at a saddle point: start from other parameters"
    EDGE = "the likelihood rises up to the edge of the parameters that have a finite solution"
    STALLED = (
        "no step improves the fit, yet the gradient is not zero: try float64, and keep the model"
        " and the penalty smooth"
    )
    OUT_OF_ITERATIONS = "it ran out of iterations before reaching the optimum"


class Ending(NamedTuple):
    """Where an optimiser stopped."""

    point: Point
    verdicts: list[Verdict]
    escape: np.ndarray
    """`[B, n]`: for an unbounded block, the direction in which it runs off."""


def nats(objective: Objective) -> np.ndarray:
    """`[B]`: what one choice adds to the loss. It is 1 unless the weights are fractions."""
    times = objective.counts.times
    cells = np.maximum(objective.by_block((times > 0).sum(1)), 1)
    return np.minimum(1, objective.by_block(times.sum(1)) / cells)


def near(objective: Objective) -> np.ndarray:
    """`[B]`: the decrement that counts as converged, allowing for rounding in huge counts."""
    total = objective.by_block(objective.counts.times.sum(1))
    return np.maximum(NEAR * nats(objective), total * (30 * objective.eps) ** 2)


def judge(
    objective: Objective, point: Point, stride: np.ndarray, otherwise: list[Verdict]
) -> Ending:
    """Examines the end of a search. `stride` is each block's last step that gained much."""
    assert point.hessian is not None and point.scores is not None
    shape, unit = Geometry.at(objective, point), nats(objective)
    arrived = shape.decrement(point.gradient) <= near(objective)

    # On an asymptote the gradient vanishes too. It shows as an axis along which behaviour changes
    # at no cost, or as a loss that is no higher far beyond the last stride.
    loose = (np.abs(shape.curvature) < 5 * NEAR * unit[:, None]) & shape.axes.any(1)
    if objective.penalised:
        loose &= ~shape.flat.any((1, 2))[:, None]
    weakest = np.take_along_axis(shape.axes, loose.argmax(1)[:, None, None], 2)[..., 0]
    heading = np.where(stride.any(1, keepdims=True), stride, point.x) * shape.scale**2
    weakest *= np.where((weakest * heading).sum(1, keepdims=True) < 0, -1, 1)
    # Newton's step vanishes at an optimum. On an asymptote it makes some choice e times rarer.
    onward = shape.step(point.gradient, np.ones(len(stride)))[0]
    rarer = np.abs(np.einsum("ran,rn->ra", point.scores, onward[objective.block])).max(1) > 0.3
    stride = np.where(objective.by_block(rarer)[:, None] > 0, onward, stride)
    # Once a probability rounds to 1 there is no step, and only the scores show the way.
    visits = objective.counts.times.sum(1, keepdims=True)
    information, behaviour = (
        np.diagonal(objective.gram(point.scores, visits * weight), 0, 1, 2)
        for weight in (np.exp(point.log_policy), 1 / (1 - point.log_policy) ** 2)
    )
    saturated = point.x * (information < _SATURATED * behaviour)
    stride = np.where(stride.any(1, keepdims=True), stride, saturated)
    endless = arrived & stride.any(1)
    if endless.any():
        beyond = objective.curvature(point.x + 20 * stride * endless[:, None])
        endless &= -beyond.log_likelihood <= -point.log_likelihood + point.noise + NEAR * unit
        endless &= (
            beyond.loss <= point.loss + point.noise + NEAR * unit if objective.penalised else True
        )

    bends = np.linalg.eigvalsh(point.hessian / shape.scale[:, None] / shape.scale[..., None])
    saddle = bends[:, 0] < -np.maximum(1e-2 * np.abs(bends).max(1), 0.1 * unit)

    def verdict(block: int) -> Verdict:
        if not arrived[block]:
            return otherwise[block]
        if endless[block] or loose[block].any():
            return Verdict.UNBOUNDED
        return Verdict.SADDLE if saddle[block] else Verdict.CONVERGED

    escape = np.where(loose.any(1, keepdims=True), weakest, stride)
    return Ending(point, list(map(verdict, range(objective.n_blocks))), escape)


def judge_by_gradients(
    objective: Objective, point: Point, stride: np.ndarray, settled: bool
) -> Ending:
    """`judge` for too many parameters for a Hessian. It looks along each parameter alone."""
    moves, unit = Sensitivity.at(objective, point), nats(objective)[0]
    information = squared_scores(objective, point, np.exp(point.log_policy)) + moves.penalty
    # A parameter that only moves choices which never happen is tried further along its way.
    onward = np.where(stride != 0, stride, point.x) * (information < _SATURATED * moves.behaviour)
    if settled and onward.any():
        rise = objective.slope(point.x + onward).loss - point.loss
        if rise <= point.noise + NEAR * unit:
            return Ending(point, [Verdict.UNBOUNDED], onward)
    # No finite parameters make every choice certain.
    if not objective.penalised and point.loss[0] < 1e-2 * unit:
        return Ending(point, [Verdict.UNBOUNDED], stride)
    if not moves.behaviour.any():
        return Ending(point, [Verdict.SADDLE], stride)
    return Ending(point, [Verdict.CONVERGED if settled else Verdict.OUT_OF_ITERATIONS], stride)
