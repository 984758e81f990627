"""How much each parameter moves the likelihood, from a few gradients and no Hessian."""

from typing import NamedTuple, Self

import numpy as np

from .objective import Objective, Point

_PROBES = 8


class Sensitivity(NamedTuple):
    """Estimates `[n]` of diagonals, right to a small factor. 0 is no effect beyond rounding."""

    behaviour: np.ndarray
    """Of the metric in which every action counts, however unlikely."""
    penalty: np.ndarray
    """Of the penalty's Hessian."""

    @classmethod
    def at(cls, objective: Objective, point: Point) -> Self:
        """For a fit of one block."""
        behaviour = squared_scores(objective, point, 1 / (1 - point.log_policy) ** 2)
        if not objective.penalised:
            return cls(behaviour, np.zeros_like(behaviour))
        signs = np.random.default_rng(0).choice([-1, 1], point.x.shape)
        step, nothing = 0.01 * (1 + np.abs(point.x)) * signs, 0 * objective.counts.times
        before, after = (objective.gradient_for(x, nothing) for x in (point.x, point.x + step))
        return cls(behaviour, np.nan_to_num(np.abs((after - before) / step[0]), posinf=0))

    @property
    def inverse(self) -> np.ndarray:
        """A guess at the inverse Hessian's diagonal, which makes steps independent of units."""
        both = self.behaviour + self.penalty
        return 1 / np.where(both > 0, both, both.max() or 1)


def squared_scores(objective: Objective, point: Point, weight: np.ndarray) -> np.ndarray:
    """`Σ visits · weight · score²` for each parameter, by Hutchinson's random signs."""
    root = np.sqrt(objective.counts.times.sum(1, keepdims=True) * np.nan_to_num(weight))
    probes = root * np.random.default_rng(0).choice([-1, 1], (_PROBES, *root.shape))
    # Large enough that the penalty's gradient does not swallow the result.
    gain = 2.0**20
    base = objective.gradient_for(point.x, 0 * root)
    sums = np.array([objective.gradient_for(point.x, gain * p) - base for p in probes]) / gain
    # Rounding shows as a gradient that is not in proportion to the counts.
    noise = (objective.gradient_for(point.x, 3 * gain * probes[0]) - base) / (3 * gain) - sums[0]
    squares = (sums**2).mean(0)
    return np.where(squares > (100 * noise) ** 2, squares, 0)
