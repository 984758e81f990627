"""A quadratic model of the loss: what the data identify, how sharply, and where to step."""

from typing import NamedTuple, Self

import numpy as np

from .curvature import Curvature
from .objective import Objective


class Geometry(NamedTuple):
    """Axes in the parameters of each block, along which the Hessian is diagonal.

    Lengths are measured by behaviour: a unit step along an axis changes a term of the
    log-likelihood by about 1. Steps therefore do not depend on the units of the parameters.
    """

    basis: np.ndarray
    """`[B, n, m]`: the columns below are combinations of these."""
    axes: np.ndarray
    """`[B, m, m]`. A column of zeros stands for a direction in which the loss does not change."""
    curvature: np.ndarray
    """`[B, m]`: the loss's second derivative along each axis."""
    flat: np.ndarray
    """`[B, m, m]`: orthonormal columns along which the likelihood does not change, and zeros."""
    free: np.ndarray
    """`[B, m]`: which of those no penalty holds either."""

    @classmethod
    def of(cls, objective: Objective, found: Curvature) -> Self:
        """From measured derivatives."""
        eps, total = objective.eps, objective.sample.total[:, None]
        order = np.argsort(-found.spread, 1)
        spread = np.take_along_axis(found.spread, order, 1)
        silent, directions = spread == 0, np.take_along_axis(found.principal, order[:, None], 2)
        if silent.any():
            # Axes with no scores are last here, and come first out of `diagonalised`.
            turned, _ = diagonalised(found.hessian + found.prior, directions * silent[:, None])
            directions = np.where(silent[:, None], turned[..., ::-1], directions)
        hessian, prior = (directions.mT @ x @ directions for x in (found.hessian, found.prior))
        bend, hold = (np.abs(np.diagonal(x, 0, 1, 2)) for x in (hessian, prior))
        # Off the optimum, a ridge that is flat but curved has curvature in proportion to the slope.
        slope = np.linalg.norm(found.point.gradient / found.scale, axis=1, keepdims=True) / total
        flat = silent & (bend <= total * np.clip(100 * slope, max(300 * eps, 1e-10), 1e-2))
        faintest = np.maximum((100 * eps * total) ** 2, 1e-12 * hold.max(1, keepdims=True))
        free = flat & (hold <= faintest)

        hessian *= ~free[:, None] & ~free[..., None]
        size = spread**2 + (bend + hold) / total
        units = np.eye(size.shape[1]) * (~free / np.sqrt(np.where(free, 1, size)))[:, None]
        axes, curvature = diagonalised(hessian + prior, units)
        return cls(found.basis, directions @ axes, curvature, directions * flat[:, None], free)

    @classmethod
    def for_valleys(cls, objective: Objective, found: Curvature) -> Self:
        """With the lengths of the scaled parameters, and never a negative curvature.

        Off the floor of a curved valley the Hessian is indefinite and no guide. The outer product
        of the scores then stands in for it, as in the method of Berndt, Hall, Hall and Hausman.
        """
        shape, sample = cls.of(objective, found), objective.sample
        saddle = shape.is_saddle(sample.total)[:, None, None]
        form = np.where(saddle, sample.outer_product(found.scores), found.hessian) + found.prior
        free = shape.flat * shape.free[:, None]
        loose, directions = np.linalg.eigh(free @ free.mT)
        axes, curvature = diagonalised(form, directions * (loose < 0.5)[:, None])
        return shape._replace(axes=axes, curvature=curvature)

    def along_axes(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient's component on each axis."""
        return (gradient[:, None] @ self.basis @ self.axes)[:, 0]

    def in_parameters(self, move: np.ndarray) -> np.ndarray:
        """`[B, n]`: the step that goes so far along each axis."""
        return (self.basis @ (self.axes @ move[..., None]))[..., 0]

    @property
    def bend(self) -> np.ndarray:
        """The curvature made positive, so that a step leads away from a saddle."""
        return np.maximum(np.abs(self.curvature), 1e-50)

    def is_saddle(self, total: np.ndarray) -> np.ndarray:
        """`[B]`: whether the loss, a sum of so many terms, curves down along some axis."""
        return self.curvature.min(1) < -1e-3 * total

    def decrement(self, gradient: np.ndarray) -> np.ndarray:
        """`[B]`: the squared distance to the optimum, in standard errors."""
        return (self.along_axes(gradient) ** 2 / self.bend).sum(1)

    def step(self, gradient: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Newton's step along each axis, damped to fit within `radius`, and its expected gain."""
        slope, bend = self.along_axes(gradient), self.bend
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
        return move, -(slope * move + self.curvature * move**2 / 2).sum(1)

    def updated(self, move: np.ndarray, change: np.ndarray) -> Self:
        """By the BFGS formula, after a move along the axes that changed the gradient by so much."""
        seen, foreseen = self.along_axes(change), self.bend * move
        rise, expected = ((x * move).sum(1, keepdims=True) for x in (seen, foreseen))
        moved = expected > 1e-200
        # Powell's damping keeps the model convex where the loss is not.
        share = np.divide(
            0.8 * expected, expected - rise, np.ones_like(rise), where=rise < expected / 5
        )
        seen = share * seen + (1 - share) * foreseen
        rise = share * rise + (1 - share) * expected
        added, removed = (
            x * moved / np.sqrt(np.where(moved, size, 1))
            for x, size in ((seen, rise), (foreseen, expected))
        )
        identity = np.eye(move.shape[1])
        form = identity * np.where(moved, self.bend, self.curvature)[:, None]
        form += added[:, None] * added[..., None] - removed[:, None] * removed[..., None]
        turn, curvature = diagonalised(form, identity * self.axes.any(1)[:, None])
        return self._replace(axes=self.axes @ turn, curvature=curvature)


def diagonalised(form: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns the columns of `basis` until the quadratic form is diagonal. Zero columns go last."""
    inner, absent = basis.mT @ form @ basis, ~basis.any(1)
    # Set far apart, so that no absent column mixes with one of small curvature.
    apart = 1e-100 + 2 * np.abs(inner).sum((1, 2))[:, None]
    curvature, turn = np.linalg.eigh(inner + np.eye(inner.shape[1]) * (absent * apart)[:, None])
    present = curvature < 0.75 * apart
    return (basis @ turn) * present[:, None], curvature * present
