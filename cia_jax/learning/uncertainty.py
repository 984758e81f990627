"""The covariance of an estimate, and what the data leave undetermined."""

import functools

import numpy as np

from .coordinates import Coordinates
from .curvature import measured
from .geometry import Geometry, diagonalised
from .objective import Objective
from .summary import sparsest, written
from .verdict import Ending

KINDS = ("hessian", "bhhh", "sandwich")
# A number takes part in a flat direction if it has this share of it.
_INVOLVED = 5e-3


class Uncertainty:
    """Measures the curvature in every direction, if the search did not."""

    def __init__(self, objective: Objective, ending: Ending, coordinates: Coordinates) -> None:
        found = ending.found
        if found.basis.shape[2] < found.point.x.shape[1]:
            found = measured(objective, found.point)
        self._objective, self._found = objective, found
        self._escaping = escape_of(ending, coordinates) != 0
        self._shape = Geometry.of(objective, found)
        self._pushed = functools.partial(coordinates.pushed, found.point.x)
        self._reach = np.maximum(coordinates.reach(found.point.x, found.scale), 1e-300)

    def covariance(self, kind: str) -> np.ndarray:
        """`[B, r, r]`. A number that is not pinned down has variance +inf and covariances NaN."""
        axes, inner, loose = self._on_axes(kind)
        reported = self._pushed(self._found.basis @ axes)
        covariance = reported @ inner @ reported.mT
        unknown = _involved(self._pushed(self._found.basis @ loose), self._reach, _INVOLVED)
        unknown |= self._escaping
        few = self._objective.sample.n_clusters <= axes.shape[1]
        if kind == "sandwich" and few.any():
            # So few clusters can each be fitted exactly, and their scores of 0 then say nothing.
            modelled = np.diagonal(self.covariance("hessian"), 0, 1, 2)
            unknown |= few[:, None] & (np.diagonal(covariance, 0, 1, 2) < 1e-4 * modelled)
        covariance = np.where(unknown[:, None] | unknown[..., None], np.nan, covariance)
        variance = np.where(unknown, np.inf, np.maximum(np.diagonal(covariance, 0, 1, 2), 0))
        return np.where(np.eye(variance.shape[1], dtype=bool), variance[:, None], covariance)

    def root(self, kind: str) -> np.ndarray:
        """`[B, n, n]`: a square root of the vector's own covariance, where that is finite."""
        axes, inner, _ = self._on_axes(kind)
        variances, turn = np.linalg.eigh(inner)
        return self._found.basis @ axes @ (turn * np.sqrt(np.maximum(variances, 0))[:, None])

    def flat_notes(self, names: np.ndarray) -> list[str]:
        """Each direction in which the likelihood is flat, in terms of the `names [B, r]`."""
        notes, shape = [], self._shape
        directions = self._pushed(shape.basis @ shape.flat) / self._reach[..., None]
        hedge = " to the precision of float32" if self._objective.precision == np.float32 else ""
        for block in np.flatnonzero(shape.flat.any((1, 2))):
            reach, own = self._reach[block], names[block]
            flat = np.linalg.qr(directions[block][:, shape.flat[block].any(0)]).Q.T
            for row in sparsest(flat):
                direction = written(row * reach, own)
                notes.append(f"not identified{hedge}: the likelihood is flat along {direction}")
            involved = np.linalg.norm(flat, axis=0) > _INVOLVED
            fixed = np.linalg.svd(flat[:, involved])[2][len(flat) :]
            if 0 < len(fixed) <= 3:
                sums = [written(row / reach[involved], own[involved]) for row in sparsest(fixed)]
                notes.append(f"near the estimate, of these only {' and '.join(sums)} is identified")
        return notes

    def _on_axes(self, kind: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Axes, the covariance along them, and the directions in which it is infinite.

        A penalty is prior information: its curvature adds to the Hessian and the outer products.
        """
        found, shape, sample = self._found, self._shape, self._objective.sample
        axes, curvature = shape.axes, shape.curvature
        if kind == "bhhh":
            axes, curvature = diagonalised(sample.outer_product(found.scores) + found.prior, axes)
        sound = curvature > 1e-13 * sample.total[:, None]
        inner = np.eye(sound.shape[1]) * (sound / np.where(sound, curvature, 1))[:, None]
        if kind == "sandwich":
            meat = sample.clustered_outer_product(found.scores) + found.prior
            inner = inner @ axes.mT @ meat @ axes @ inner
        loose = np.concatenate([axes * ~sound[:, None], shape.flat * shape.free[:, None]], 2)
        return axes, inner, loose


def escape_of(ending: Ending, coordinates: Coordinates) -> np.ndarray:
    """`[B, r]`: how the reported numbers change as the estimate runs off, less negligible terms."""
    x, scale = ending.found.point.x, ending.found.scale
    escape = coordinates.pushed(x, ending.escape[..., None])
    return escape[..., 0] * _involved(escape, coordinates.reach(x, scale), 0.02)


def _involved(changes: np.ndarray, reach: np.ndarray, least: float) -> np.ndarray:
    """`[B, r]`: those with this share of the largest part in any change `[B, r, m]`."""
    sizes = np.abs(changes) / np.maximum(reach, 1e-300)[..., None]
    return (sizes > least * sizes.max(1, keepdims=True)).any(2)
