"""Factorising `I − P` on the host, in float64, for a sparse P with no negative entry."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from . import graphs

EPS = float(np.finfo(float).eps)
_MOST_ENTRIES = 4e8
_WIDEST_BAND = 12
_keeper = ThreadPoolExecutor(1)
_kept: list[tuple[weakref.ref, Any]] = []


def band_of(tail: np.ndarray, head: np.ndarray) -> int | None:
    """How far apart in number the ends of an edge can be, if that makes a narrow band."""
    gap = head - tail
    band = int(max(gap.max(initial=0), -gap.min(initial=0)))
    return band if band <= _WIDEST_BAND else None


def banded(
    tail: np.ndarray, head: np.ndarray, weight: np.ndarray, exit_probability: np.ndarray, band: int
) -> Callable:
    """`Matrix.of_chain(...).factorised()` for a narrow band, in a fifth of the time."""
    from scipy.linalg import lapack
    from scipy.sparse import coo_array

    # LAPACK's storage of the transpose, which is dominant by columns. No row is then exchanged.
    entries = np.negative(weight, dtype=float), (tail, head - tail + 2 * band)
    table = coo_array(entries, (len(exit_probability), 3 * band + 1)).toarray()
    table[:, 2 * band] = 0
    table[:, 2 * band] = _diagonal(exit_probability - table @ np.ones(3 * band + 1))
    if band == 1:  # Walks, queues and stocks have routines of their own, which take half as long.
        *parts, _ = lapack.dgttrf(table[:-1, 3], table[:, 2], table[1:, 1])
        return lambda b, transposed=False: lapack.dgttrs(*parts, b, "TN"[transposed])[0]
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
        cls, tail: np.ndarray, head: np.ndarray, weight: np.ndarray, exit_probability: np.ndarray
    ) -> "Matrix":
        """`I − P`, where `exit_probability` is what each row of P lacks from 1.

        The diagonal is the sum of the ways out of a state, since `1 − P(s, s)` would cancel.
        """
        moves = np.flatnonzero((weight > 0) & (tail != head))
        tail, head, weight = tail[moves], head[moves], weight[moves].astype(float)
        return cls(
            tail,
            head,
            weight,
            _diagonal(exit_probability + np.bincount(tail, weight, len(exit_probability))),
        )

    def rank(self) -> np.ndarray | None:
        """The numbering that makes the matrix triangular, if there is one."""
        return graphs.topological_rank(self.tail, self.head, len(self.diagonal))

    def factorised(self, rank: np.ndarray | None = None) -> Callable:
        """A function `(b, transposed) -> x`, for `b` of shape `[S]` or `[S, columns]`."""
        from scipy.sparse import csc_array

        size = len(self.diagonal)
        place = np.arange(size, dtype=np.int32) if rank is None else rank
        ends = np.r_[place[self.tail], place], np.r_[place[self.head], place]
        matrix = csc_array((np.r_[-self.weight, self.diagonal], ends), (size, size))
        factors = superlu(matrix, ordered=rank is not None)

        def solve(b: np.ndarray, transposed: bool = False) -> np.ndarray:
            if factors is None:
                return np.full(b.shape, np.nan)
            placed = np.empty(b.shape, order="F")
            placed[place] = b
            return factors.solve(placed, "NT"[transposed])[place]

        return solve


def superlu(matrix: Any, ordered: bool = False) -> Any:
    """SuperLU's factors, or None if the matrix is singular."""
    from scipy.sparse.linalg import splu

    # Minimum degree fills in least, but takes quadratic time on a hub.
    degree = max(np.diff(matrix.indptr).max(), np.bincount(matrix.indices).max(initial=0))
    ordering = "COLAMD" if degree > 10 * matrix.shape[0] ** 0.5 else "MMD_AT_PLUS_A"
    # With pivots on the diagonal, only they involve a subtraction. Each entry of a solution is then
    # accurate on its own scale.
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True, "Equil": False}}
    try:
        return splu(matrix, "NATURAL" if ordered else ordering, panel_size=4, relax=1, **options)
    except RuntimeError:
        return None


def kept_superlu(holder: object, matrix: Any, ordered: bool) -> Any:
    """`superlu`, for factors that may outlive this thread's call, but not their `holder`.

    SciPy frees their memory only in the thread that made them, and XLA calls from many. So one
    thread makes them all, and lets go of those whose holders have gone.
    """

    def make() -> Any:
        _kept[:] = [pair for pair in _kept if pair[0]() is not None]
        _kept.append((weakref.ref(holder), factors := superlu(matrix, ordered)))
        return factors

    return _keeper.submit(make).result()


def cost_and_depth(
    tail: np.ndarray, head: np.ndarray, size: int, n_columns: int = 0
) -> tuple[float, int]:
    """Roughly the nanoseconds to factorise this pattern and solve so many columns, and its depth.

    A planar graph costs its size times its width, and any graph its width cubed. The cost is
    infinite if the factors would not fit in a few gigabytes.
    """
    width, depth = graphs.width_and_depth(tail, head, size)
    if 4 * width**2 + size * min(2 * width, 100) > _MOST_ENTRIES:
        return np.inf, depth
    return size * (300 + 8 * width) + 0.2 * width**3 + n_columns * (5 * size + width**2 / 2), depth
