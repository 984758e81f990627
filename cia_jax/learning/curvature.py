"""Measuring the second derivatives at a point, and telling a weak effect from rounding."""

from typing import NamedTuple

import numpy as np

from ..model.memory import require_memory
from .objective import Derivatives, Objective, Point
from .sensitivity import RESCALED, filled, scale_since
from .subspace import krylov_space

# Up to this many parameters, every direction is measured.
WHOLE_HESSIAN = 64
_MOST_IF_FAINT = 2000


class Curvature(NamedTuple):
    """The second derivatives in each block, along the m columns of a basis."""

    point: Point
    scale: np.ndarray
    """`[B, n]`: about how much a unit of each parameter moves a term."""
    basis: np.ndarray
    """`[B, n, m]`: orthonormal in units of `scale`."""
    scores: np.ndarray
    """`[N, m]`."""
    hessian: np.ndarray
    """`[B, m, m]`: of minus the log-likelihood."""
    prior: np.ndarray
    """`[B, m, m]`: of the penalty."""
    principal: np.ndarray
    """`[B, m, m]`: the scores' principal axes, one in each column."""
    spread: np.ndarray
    """`[B, m]`: the scores' root mean square along each of those, or 0 if it is only rounding."""
    sound: np.ndarray
    """`[B]`: whether the derivatives were finite. They are 0 where not."""
    complete: bool
    """Whether the basis holds every direction that matters."""

    def rounding(self, objective: Objective) -> np.ndarray:
        """`[B]`: how far merely rounding the parameters moves them, in standard errors.

        It is also about the noise that their sums with the data leave in the loss.
        """
        size = np.linalg.norm(self.point.x * self.scale, axis=1)
        return np.sqrt(objective.sample.total) * objective.eps * size


def measured(objective: Objective, point: Point, start: np.ndarray | None = None) -> Curvature:
    """The curvature at a feasible point.

    Given the `start` of the search that reached it, many parameters are measured in a subspace.
    """
    n_blocks, n = point.x.shape
    if start is not None and n > WHOLE_HESSIAN and n_blocks == 1:
        scale = scale_since(objective, start, point.x)
        basis, slopes, complete = krylov_space(objective, point, start, scale[0])
    else:
        n_bytes = 8 * n * (12 * point.x.size + 4 * len(point.terms))
        require_memory(n_bytes, f"the curvature in {n:,} parameters")
        scale, basis, slopes = _along_every_parameter(objective, point)
        complete = True
    found = _assembled(objective, point, scale, basis, slopes, complete)
    # Curvature along a weak axis is a difference of large numbers, unless it is measured there.
    idle = (objective.sample.by_block(np.abs(found.scores)) == 0).sum(1)
    if ((found.spread**2 < 1e4 * objective.eps).sum(1) > idle).any():
        basis = basis @ found.principal
        slopes = objective.along(point.x, basis)
        found = _assembled(objective, point, scale, basis, slopes, complete)
    spread = found.spread * _is_real(objective, found)
    # In a subspace, a faint axis may be a flat one with a trace of others. The whole space tells.
    if basis.shape[2] < n <= _MOST_IF_FAINT and ((spread > 0) & (spread**2 < objective.eps)).any():
        return measured(objective, point)
    return found._replace(spread=spread)


def _along_every_parameter(
    objective: Objective, point: Point
) -> tuple[np.ndarray, np.ndarray, Derivatives]:
    """The scale, a basis with one parameter in each column, and the derivatives along it."""
    sample, (n_blocks, n) = objective.sample, point.x.shape
    identity = np.broadcast_to(np.eye(n), (n_blocks, n, n))
    slopes = point.slopes or objective.along(point.x, identity)
    with np.errstate(invalid="ignore", over="ignore"):
        bend = np.abs(np.diagonal(slopes.data, 0, 1, 2)) / sample.total[:, None]
        size = np.maximum(sample.mean(slopes.scores**2), bend)
        # Forward and reverse mode round differently. If their gradients disagree, some scores are
        # what is left of numbers that cancelled, as for a constant added to every reward.
        gap = np.abs(sample.mean(slopes.scores) + point.data_gradient / sample.total[:, None])
        if (gap > max(300 * objective.eps, 1e-8) * sample.mean(np.abs(slopes.scores))).any():
            again = objective.along(point.x, RESCALED * identity).scores / RESCALED
            noise = np.maximum(sample.mean((again - slopes.scores) ** 2), gap**2)
            size = np.maximum(size, noise / (2 * objective.eps) ** 2)
    scale = np.sqrt(filled(np.nan_to_num(size, posinf=0)))
    data, prior = slopes.data / scale[:, None], slopes.prior / scale[:, None]
    slopes = Derivatives(slopes.scores / scale[sample.block], data, prior)
    return scale, identity / scale[:, None], slopes


def _assembled(
    objective: Objective,
    point: Point,
    scale: np.ndarray,
    basis: np.ndarray,
    slopes: Derivatives,
    complete: bool,
) -> Curvature:
    sample = objective.sample
    sound = np.isfinite(slopes.data).all((1, 2)) & np.isfinite(slopes.prior).all((1, 2))
    sound &= sample.by_block(~np.isfinite(slopes.scores).all(1)) == 0
    scores = slopes.scores if sound.all() else np.where(sound[sample.block, None], slopes.scores, 0)
    hessian, prior = (
        _symmetric(basis.mT @ np.where(sound[:, None, None], product, 0))
        for product in (slopes.data, slopes.prior)
    )
    principal, spread = _principal_axes(sample.outer_product(scores) / sample.total[:, None, None])
    return Curvature(
        point, scale, basis, scores, hessian, prior, principal, spread, sound, complete
    )


def _symmetric(x: np.ndarray) -> np.ndarray:
    return (x + x.mT) / 2


def _principal_axes(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By the singular values of a square root, which keeps the digits of a tiny column."""
    length = np.sqrt(np.diagonal(gram, 0, 1, 2))
    unit = np.where(length > 0, length, 1)
    values, vectors = np.linalg.eigh(gram / unit[:, None] / unit[..., None])
    root = np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT * length[:, None]
    _, spread, axes = np.linalg.svd(root)
    return axes.mT, spread


def _is_real(objective: Objective, found: Curvature) -> np.ndarray:
    """`[B, m]`: the principal axes whose scores are more than rounding.

    A faint one is tried: a long step along it must move the terms as its scores say. That tells a
    year and its square from two features that are one.
    """
    directions, sample, x = found.basis @ found.principal, objective.sample, found.point.x
    cancelled = np.abs(directions * found.scale[..., None]).sum(1)
    real = found.spread > max(300 * objective.eps, 1e-6) * cancelled
    faint = ~real & (found.spread > max(2 * objective.eps, 1e-11) * cancelled)
    for axis in np.flatnonzero(faint.any(0)):
        tried = faint[:, axis]
        length = np.divide(0.2, found.spread[:, axis], np.zeros(len(x)), where=tried)[:, None]
        ahead, behind = (objective.at(x + way * length * directions[..., axis]) for way in (1, -1))
        expected = (found.scores * (length * found.principal[..., axis])[sample.block]).sum(1)
        with np.errstate(invalid="ignore", over="ignore"):
            miss = sample.mean(((ahead.terms - behind.terms) / 2 - expected)[:, None] ** 2)[:, 0]
        real[:, axis] |= tried & (miss < 0.12**2)
    return real
