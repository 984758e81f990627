"""The shape of the likelihood near a point: what the data identify, and how sharply."""

from typing import NamedTuple, Self

import numpy as np

from .objective import Objective, Point


class Geometry(NamedTuple):
    """Axes in the parameters of each block, along which the Hessian is diagonal.

    Lengths are measured by behaviour: a unit step along an axis changes the log-probabilities by
    about their own size. Steps therefore do not depend on the units of the parameters.
    """

    axes: np.ndarray
    """`[B, n, n]`, one in each column. A column of zeros stands for a flat direction."""
    curvature: np.ndarray
    """`[B, n]`: the loss's second derivative along each axis."""
    flat: np.ndarray
    """`[B, n, n]`: columns that change no probability, in units of `scale`, and zeros."""
    scale: np.ndarray
    """`[B, n]`: how much each parameter moves the log-probabilities."""

    @classmethod
    def at(cls, objective: Objective, point: Point) -> Self:
        """From a point with second derivatives."""
        assert point.scores is not None and point.hessian is not None
        assert point.value_jacobian is not None
        # Every action counts, however unlikely: a probability near 0 is not a flat direction.
        visits = objective.counts.times.sum(1)
        share = visits / np.maximum(objective.by_block(visits), 1e-300)[objective.block]
        weight = share[:, None] / (1 - point.log_policy) ** 2
        metric = objective.gram(point.scores, weight)
        # A score is a difference of two rows of the value Jacobian, and is rounding if it is this
        # small beside them.
        squares = objective.gram(
            np.nan_to_num(point.value_jacobian)[:, None], weight.sum(1, keepdims=True)
        )
        rounding = 2 * objective.eps**0.95 * np.sqrt(np.diagonal(squares, 0, 1, 2))
        resolution = max(1e-6, 300 * objective.eps)
        scale = np.maximum(np.sqrt(np.diagonal(metric, 0, 1, 2)), rounding / resolution)
        scale = np.where(scale > 0, scale, 1)

        spread, directions = np.linalg.eigh(metric / scale[:, None] / scale[..., None])
        is_flat = spread <= (resolution * np.abs(directions).sum(1)) ** 2
        # A penalty holds what the data leave free.
        length = np.where(is_flat, 1.0 * objective.penalised, np.where(is_flat, 1, spread) ** -0.5)
        axes, curvature = diagonalised(
            point.hessian, directions * length[:, None] / scale[..., None]
        )
        return cls(axes, curvature, directions * is_flat[:, None], scale)

    def along_axes(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient's component on each axis."""
        return np.einsum("bij,bi->bj", self.axes, gradient)

    def decrement(self, gradient: np.ndarray) -> np.ndarray:
        """`[B]`: the squared distance to the optimum, in standard errors."""
        return (self.along_axes(gradient) ** 2 / np.maximum(np.abs(self.curvature), 1e-50)).sum(1)

    def step(self, gradient: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, ...]:
        """Newton's step, damped to fit within `radius`, with its length and expected gain."""
        slope, bend = self.along_axes(gradient), np.maximum(np.abs(self.curvature), 1e-50)
        damping = np.zeros((len(slope), 1))
        for _ in range(30):
            move = -slope / (bend + damping)
            length = np.linalg.norm(move, axis=1)
            if (length <= 1.05 * radius).all():
                break
            # Newton's method on 1 / length, which is nearly linear in the damping.
            unit = move / np.maximum(length, 1e-300)[:, None]
            rate = np.maximum((unit**2 / (bend + damping)).sum(1), 1e-300)
            damping += (np.maximum(length / radius - 1, 0) / rate)[:, None]
        gain = -(slope * move + self.curvature * move**2 / 2).sum(1)
        return np.einsum("bij,bj->bi", self.axes, move), length, gain


def diagonalised(form: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns the columns of `basis` until the quadratic form is diagonal. Zero columns stay zero."""
    inner, absent = basis.mT @ form @ basis, ~basis.any(1)
    # Set far apart, so that no absent column mixes with one of small curvature.
    apart = 1 + 2 * np.abs(inner).sum((1, 2))[:, None]
    curvature, turn = np.linalg.eigh(inner + np.eye(inner.shape[1]) * (absent * apart)[:, None])
    present = curvature < 0.75 * apart
    return (basis @ turn) * present[:, None], curvature * present
