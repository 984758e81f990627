"""Solving `x = M x + b` for many columns b on the host, where M is sparse and not negative.

Roads and maps have sparse factors. A graph with hubs fills them in, but its paths are short, so
sweeps converge quickly there. With either method, each entry of x is accurate on its own scale.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import graphs, sparse_lu
from .host import remembering_last

# With fewer columns than this, SuperLU's own substitution is the quicker.
_MANY = 8
_BLOCKS, _FIRST_SWEEPS, _MOST_SWEEPS = 8, 48, 100_000
SWEEP_TOLERANCE = 1e-12
# Skipping ahead can magnify the changes that do not follow the slowest mode, by at most so much.
_MAGNIFICATION = 1e4
# Weights in float32 that are meant to sum to 1 do so within this.
_ROUNDING = 1e-6

_Blocks = list[tuple[slice, Any]]


@remembering_last
def pattern_of(tail: np.ndarray, head: np.ndarray, size: int, n_columns: int) -> "Pattern":
    """The pattern with an entry at each (`tail`, `head`). A fit asks for the same one often."""
    return Pattern(tail, head, size, n_columns)


class Pattern:
    """The places of M's entries, which may repeat, with rows renumbered to suit the method.

    Attributes:
        place, row: the new number of each row, and the old number of each new one.
        entry: the entries in the order that `matrix` takes them, by their new `tail`.
        patience: the sweeps to try before factorising.
        bounds: where each level of the elimination starts and ends, if it goes by levels.
    """

    def __init__(self, tail: np.ndarray, head: np.ndarray, size: int, n_columns: int) -> None:
        # A likelihood and its derivatives take about four solves.
        cost, depth = sparse_lu.cost_and_depth(tail, head, size, 4 * n_columns)
        sweep = 1e5 + 2 * len(tail) * (n_columns + 1)
        self.size, self.patience = size, int(min(cost / sweep, _MOST_SWEEPS))
        self.row, self.bounds = np.arange(size), None
        if cost / sweep < 2 * depth + _FIRST_SWEEPS:
            self.patience, (self.row, self.bounds) = 0, _levels(tail, head, size)
        self.place = np.argsort(self.row).astype(np.int32)
        self.entry, self._starts = graphs.grouped(self.place[tail], size)
        self.tail, self.head = self.place[tail[self.entry]], self.place[head[self.entry]]

    def matrix(self, entries: np.ndarray) -> Any:
        """The sparse matrix with these entries."""
        from scipy.sparse import csr_array

        return csr_array((entries, self.head, self._starts), (self.size, self.size))

    def inverse(self, entries: np.ndarray) -> "Inverse":
        """The inverse of I less that matrix. Goals that come in several calls share the last."""
        return _inverse(self, entries)


@remembering_last
def _inverse(pattern: Pattern, entries: np.ndarray) -> "Inverse":
    return Inverse(pattern, entries)


class Inverse:
    """`(I − M)⁻¹`, which is the sum of the products of the entries along all paths.

    Attributes:
        exists: whether that sum was found to be finite.
        paths: `[S, 1]`, its row sums if so, and otherwise a guess at a vector that M raises.
    """

    def __init__(self, pattern: Pattern, entries: np.ndarray) -> None:
        from scipy.sparse import eye_array

        self.pattern, self.matrix = pattern, pattern.matrix(entries)
        self.exists, self.paths, self.n_bytes = False, np.ones((pattern.size, 1)), entries.nbytes
        self._factors: Any = None
        self._solvers: dict[bool, Callable] = {}
        if not np.isfinite(entries).all():
            return
        ones = self.paths
        for limit in (_FIRST_SWEEPS, pattern.patience) if pattern.patience else ():
            self.paths, ended = _swept(self._blocks(False), ones, limit, skip=False)
            self.exists = ended and bool(np.isfinite(self.paths).all())
            if self.exists or limit == _MOST_SWEEPS or self.grows():
                return
        # Raised by a rounding, so that a loop which loses nothing leaves no pivot of exactly 0.
        whole = ((1 + sparse_lu.EPS) * eye_array(pattern.size, format="csr") - self.matrix).tocsc()
        if (factors := sparse_lu.kept_superlu(self, whole, pattern.bounds is not None)) is None:
            return
        paths, on_diagonal = factors.solve(ones), factors.perm_r == factors.perm_c
        # If there is no finite sum, M raises minus the negative part of this solution.
        if on_diagonal.all() and ((paths > 0) & (paths < np.inf)).all():
            self.exists, self.paths, self._factors = True, paths, factors
            self.n_bytes += 48 * factors.nnz
        elif np.isfinite(paths).all() and (paths < 0).any():
            self.paths = np.maximum(-paths, 0)

    def grows(self) -> bool:
        """Whether M is shown to raise some vector wherever that is positive, so sums diverge."""
        if self.exists:
            return False
        # Smaller entries can only grow less, and these do not overflow.
        matrix = self.pattern.matrix(np.fmin(self.matrix.data, 1e100))
        u = np.fmin(self.paths[:, 0], 1e100)
        for _ in range(32):  # Towards the leading eigenvector, which has the widest margin.
            u = (u + matrix @ u) / u.max()
        for _ in range(256):
            if not (falls := (u > 0) & (matrix @ u < u * (1 + _ROUNDING))).any():
                return bool((u > 0).any())
            u[falls] = 0
        return False

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """x for `b [S, columns]`, which it may overwrite. It is NaN if there is none."""
        if transposed not in self._solvers:
            self._solvers[transposed] = self._solver(transposed)
        return self._solvers[transposed](b)

    def _solver(self, transposed: bool) -> Callable[[np.ndarray], np.ndarray]:
        factors, bounds = self._factors, self.pattern.bounds
        if factors is None:
            blocks, limit = self._blocks(transposed), 4 * _MOST_SWEEPS * self.exists

            def by_sweeps(b: np.ndarray) -> np.ndarray:
                x, ended = _swept(blocks, b, limit, skip=True)
                return x if ended else np.nan * x

            return by_sweeps
        by_levels = functools.cache(lambda: _substitution(factors, bounds, transposed))

        def solve(b: np.ndarray) -> np.ndarray:
            if bounds is not None and b.shape[1] >= _MANY and (substitute := by_levels()):
                return substitute(b)
            return np.ascontiguousarray(factors.solve(b, "NT"[transposed]))

        return solve

    def _blocks(self, transposed: bool) -> _Blocks:
        bounds = np.linspace(0, self.pattern.size, _BLOCKS + 1).astype(int)
        return _split(self.matrix.T.tocsr() if transposed else self.matrix, bounds)


def _split(matrix: Any, bounds: np.ndarray) -> _Blocks:
    """The rows between each two bounds. SciPy's own slices take several times as long to make."""
    from scipy.sparse import csr_array

    blocks = []
    for first, last in itertools.pairwise(bounds):
        starts = matrix.indptr[first : last + 1]
        own = slice(starts[0], starts[-1])
        parts = matrix.data[own], matrix.indices[own], starts - starts[0]
        blocks.append((slice(first, last), csr_array(parts, (last - first, matrix.shape[1]))))
    return blocks


def _swept(blocks: _Blocks, b: np.ndarray, limit: int, skip: bool) -> tuple[np.ndarray, bool]:
    """Gauss and Seidel's method, on the change in x, which rounding cannot keep from vanishing.

    It also says whether x stopped changing. Only a sum that is known to converge may `skip` ahead.
    """
    change, magnified = np.zeros_like(b), np.ones(b.shape[1])
    for rows, block in blocks:
        change[rows] = block @ change + b[rows]
    x, size = change.copy(), abs(change) + abs(b)
    for sweeps in range(0, limit, 2):
        for _ in range(2):
            before = change.copy()
            for rows, block in blocks:
                change[rows] = block @ change
            x += change
        if skip and sweeps < _FIRST_SWEEPS:
            # Aitken's extrapolation. The sum of all further changes stays the same at any rate.
            rate = np.einsum("sl,sl->l", before, change) / np.einsum("sl,sl->l", before, before)
            rate = np.fmin(np.fmax(rate, 0), 0.9)
            rate *= magnified * (1 + rate) / (1 - rate) < _MAGNIFICATION
            magnified *= (1 + rate) / (1 - rate)
            x += change * (rate / (1 - rate))
            change = (change - rate * before) / (1 - rate)
        size += (last := abs(change)) / magnified
        # The more sweeps this has taken, the more is still to come.
        if not (last > SWEEP_TOLERANCE / (1 + sweeps / 30) * size).any():
            return x, True
    return x, False


def _levels(tail: np.ndarray, head: np.ndarray, size: int) -> tuple[np.ndarray, Any]:
    """An order of elimination, in levels whose rows need none of each other, and their bounds."""
    from scipy.sparse import coo_array, csgraph, eye_array, tril

    # Any entries on these places have factors that lie within those of this matrix.
    edges = coo_array((np.ones(len(tail)), (tail, head)), (size, size))
    factors = sparse_lu.superlu(
        (csgraph.laplacian(edges + edges.T) + 1e-9 * eye_array(size)).tocsc()
    )
    later, earlier = tril(factors.L, -1).coords
    parent = np.full(size, size)
    np.minimum.at(parent, earlier, later)
    child = np.flatnonzero(parent < size)
    level = graphs.longest_paths(parent[child], child, np.arange(size))[factors.perm_c]
    bounds = np.r_[0, np.cumsum(np.bincount(level))]
    # A long chain of narrow levels would spend its time on starting them.
    return np.argsort(level, kind="stable"), bounds if len(bounds) < 300 + size / 32 else None


def _substitution(factors: Any, bounds: Any, transposed: bool) -> Callable | None:
    """One sparse product a level, which is several times as quick as SuperLU's own."""
    lower, upper, pivots = factors.L, factors.U, factors.U.diagonal()
    places = lower.indptr, lower.indices, upper.indptr, upper.indices
    if (templates := _templates(bounds, factors.perm_c, *places)) is None:
        return None
    # With U's rows divided by their pivots, both triangles have ones on their diagonals.
    entries, passes = np.r_[lower.data, upper.data / pivots[upper.indices]], []
    for template in templates[transposed]:
        passes.append([(rows, copy.copy(block)) for rows, block in template])
        for _, block in passes[-1]:
            block.data = entries[block.data]

    def solve(x: np.ndarray) -> np.ndarray:
        for rows, block in passes[0]:
            x[rows] -= block @ x
        x *= 1 / pivots[:, None]
        for rows, block in reversed(passes[1]):
            x[rows] -= block @ x
        return x

    return solve


@remembering_last
def _templates(bounds: np.ndarray, order: np.ndarray, *places: np.ndarray) -> Any:
    """The blocks of L and U, and of their transposes, holding the number of each entry.

    None if a row needs another of its level, as it can if the levels' own factors underflowed.
    """
    from scipy.sparse import csr_array

    size, first, both = len(order), 0, []
    level = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    for starts, row in places[:2], places[2:]:
        column = np.repeat(np.arange(size, dtype=row.dtype), np.diff(starts))
        entry = np.flatnonzero(level[row] != level[column])
        if len(entry) + size < len(row) or (order != np.arange(size)).any():
            return None
        both.append(csr_array((first + entry, (row[entry], column[entry])), (size, size)))
        first += len(row)
    triangles = both, [x.T.tocsr() for x in reversed(both)]
    return [[[part for part in _split(x, bounds) if part[1].nnz] for x in way] for way in triangles]
