"""Factorising `I − P` on the host, in float64, for a sparse P with no negative entry."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import graphs

EPS = float(np.finfo(float).eps)
_MOST_ENTRIES = 4e8
_WIDEST_BAND = 12


def band_of(tail: np.ndarray, head: np.ndarray) -> int | None:
    """How far apart in number the ends of an edge can be, if that makes a narrow band."""
    gap = head - tail
    band = int(max(gap.max(initial=0), -gap.min(initial=0)))
    return band if band <= _WIDEST_BAND else None


def banded(
    tail: np.ndarray, head: np.ndarray, weight: np.ndarray, leak: np.ndarray, band: int
) -> Callable:
    """`Matrix.of_chain(...).factorised()` for a narrow band, in a fifth of the time."""
    from scipy.linalg import lapack

    # LAPACK's storage of the transpose, which is dominant by columns. No row is then exchanged.
    rows = 3 * band + 1
    places = tail.astype(np.intp) * (rows - 1) + head + 2 * band
    table = -np.bincount(places, weight, rows * len(leak)).reshape(-1, rows)
    table[:, 2 * band] = 0
    table[:, 2 * band] = _diagonal(leak - table @ np.ones(rows))
    factors, pivots, _ = lapack.dgbtrf(table.T, band, band, overwrite_ab=True)
    return lambda b, transposed=False: lapack.dgbtrs(
        factors, band, band, b, pivots, not transposed
    )[0]


def _diagonal(leaving: np.ndarray) -> np.ndarray:
    """Raised by a rounding, so that a chain that never ends gives huge numbers and no error."""
    return np.maximum(leaving * (1 + EPS), 1e-150)


class Matrix(NamedTuple):
    """`diagonal` less `weight` at each (`tail`, `head`). Those differ, and may repeat."""

    tail: np.ndarray
    head: np.ndarray
    weight: np.ndarray
    diagonal: np.ndarray

    @classmethod
    def of_chain(
        cls, tail: np.ndarray, head: np.ndarray, weight: np.ndarray, leak: np.ndarray
    ) -> "Matrix":
        """`I − P`, where `leak` is what each row of P lacks from 1.

        The diagonal is the sum of the ways out of a state, since `1 − P(s, s)` would cancel.
        """
        moves = np.flatnonzero((weight > 0) & (tail != head))
        tail, head, weight = tail[moves], head[moves], weight[moves].astype(float)
        return cls(tail, head, weight, _diagonal(leak + np.bincount(tail, weight, len(leak))))

    def rank(self) -> np.ndarray | None:
        """The numbering that makes the matrix triangular, if there is one."""
        return graphs.topological_rank(self.tail, self.head, len(self.diagonal))

    def factorised(self, rank: np.ndarray | None = None) -> Callable:
        """A function `(b, transposed) -> x`, for `b` of shape `[S]` or `[S, columns]`."""
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import splu

        tail, head, size = self.tail, self.head, len(self.diagonal)
        ordering = "NATURAL"
        if rank is None:
            # Minimum degree fills in least, but takes quadratic time on a hub.
            has_hub = max(np.bincount(x).max(initial=0) for x in (tail, head)) > 10 * size**0.5
            rank, ordering = (
                np.arange(size, dtype=np.int32),
                "COLAMD" if has_hub else "MMD_AT_PLUS_A",
            )
        ends = np.r_[rank[tail], rank], np.r_[rank[head], rank]
        matrix = csc_array((np.r_[-self.weight, self.diagonal], ends), (size, size))
        # With pivots on the diagonal, only they involve a subtraction. Each entry of a solution is
        # then accurate on its own scale.
        options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True, "Equil": False}}
        try:
            factors = splu(matrix, ordering, panel_size=4, relax=1, **options)
        except RuntimeError:
            return lambda b, transposed=False: np.full(b.shape, np.nan)

        def solve(b: np.ndarray, transposed: bool = False) -> np.ndarray:
            ranked = np.empty(b.shape, order="F")
            ranked[rank] = b
            return factors.solve(ranked, "NT"[transposed])[rank]

        return solve


def cost_and_depth(tail: np.ndarray, head: np.ndarray, size: int) -> tuple[float, int]:
    """Roughly the nanoseconds that factors with this pattern take, and the depth of its graph.

    A planar graph costs its size times its width, and any graph its width cubed. The cost is
    infinite if the factors would not fit in a few gigabytes.
    """
    width, depth = graphs.width_and_depth(tail, head, size)
    if 4 * width**2 + size * min(2 * width, 100) > _MOST_ENTRIES:
        return np.inf, depth
    return size * (300 + 8 * width) + 0.2 * width**3, depth
