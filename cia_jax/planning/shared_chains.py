"""Sums along every goal's chain, and derivatives of its values, on the host. See `many_goals`.

A lane's chain is `P(s, s') = M(s, s') z(s') / z(s)`, so the factors that gave z serve it too, and
the work follows the number of links.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..numerics.host import in_threads
from ..numerics.many_columns import Pattern
from ..numerics.primitives import RESULT
from .goal_equations import Equations, at_lanes
from .goal_group import Group
from .links import Links
from .shared_factors import shared_factors

# Rows are multiplied this many numbers at a time, so that they stay in the cache.
_BLOCK = 2**14
# What a derivative is taken in: `Links.log_weight` or `Links.log_prize`.
_WEIGHT = 0


class Solved(NamedTuple):
    """A solved problem, as a host function receives it."""

    links: Links
    offset: Any
    relative: Any
    resting: Any
    converged: Any
    shared: Any


class Entries(NamedTuple):
    """A problem whose values are wanted only at some entries."""

    links: Links
    lane: Any
    state: Any


def _groups(solved: Any) -> Iterator[Group]:
    links, n_lanes = solved.links, len(solved.offset)
    if solved.shared.all():
        yield from shared_factors(n_lanes, links).groups()
        return
    equations = Equations(links, n_lanes, solved.resting)
    # Scaled by the general solver's values, each lane's M is its chain, and its z is 1.
    for lane in np.flatnonzero(solved.converged).tolist():
        value = np.add(solved.offset[lane], solved.relative[lane], dtype=float)
        log_z = value[equations.pattern.row] / at_lanes(equations.temperature, lane)
        stopped = equations.endings(lanes := np.array([lane])) > 0
        here = equations.backed_up(lane, stopped, log_z)
        yield Group(equations, equations.system(lane, stopped, log_z, here), lanes)


def sum_along(transposed: bool, solved: Solved, b: np.ndarray) -> np.ndarray:
    """`(I − P)⁻¹ b` or its transpose, for `b [S, L]`."""
    result = b.copy()
    for group in _groups(solved):
        pattern = group.equations.pattern
        own, z = b[:, group.lanes][pattern.row], group.z
        if transposed:
            x = z * group.solve_transposed(own * group.over_z)
        else:
            x = group.solve(own * z) * group.over_z
        result[:, group.lanes] = np.where(z > 0, x, own)[pattern.place]
    return result


def derivative(
    n_lanes: int, shape: tuple, roles: tuple, wanted: int, given: Solved | Entries, *operands: Any
) -> np.ndarray:
    """A derivative of `log z` of any order, as `primitives.by_derivatives` asks for it."""
    result = np.zeros(shape)
    directions = [(role, x) for role, x in zip(roles, operands, strict=True) if role != RESULT]
    cotangent = operands[roles.index(RESULT)] if wanted != RESULT else None
    factors = shared_factors(n_lanes, *given) if isinstance(given, Entries) else None

    def part(group: Group) -> Any:
        series, pattern = _Series(group, directions), group.equations.pattern
        if cotangent is not None:
            own = cotangent[group.places] if factors else cotangent[group.lanes].T[pattern.row]
            return series.gradient(own, wanted, len(result))
        if factors:
            return [(group.places, series.log_z())]
        return [(group.lanes, series.log_z()[pattern.place].T)]

    for parts in in_threads(part, factors.groups() if factors else _groups(given)):
        for place, terms in parts:
            if isinstance(place, tuple):
                np.add.at(result, place, terms)
            else:
                result[place] = terms
    if factors and factors.status.any():
        result[...] = np.nan
    if isinstance(given, Solved) and cotangent is not None:
        for lane in np.flatnonzero(~given.converged):
            at_lanes(result, int(lane))[...] += 0 * cotangent[lane].sum()  # NaN if it was used.
    return result


class _Series:
    """A group's derivatives along each subset of some directions, by the product rule.

    A direction multiplies each entry of M, and each term of b, by a factor. So the derivative of z
    along a subset solves the same equation as z, with sources from the smaller subsets.
    """

    def __init__(self, group: Group, directions: Sequence) -> None:
        self.equations, self.group = group.equations, group
        self.all, lane = frozenset(range(len(directions))), group.lanes[group.sources[1]]
        self._on_entries = [
            at_lanes(x, group.lanes[0])[group.equations.link] if role == _WEIGHT else 0
            for role, x in directions
        ]
        self._on_sources = [
            at_lanes(x, lane, group.link) * (group.link >= 0)
            if role == _WEIGHT
            else at_lanes(x, lane, group.paid) * (group.paid >= 0)
            for role, x in directions
        ]
        self._found: dict[tuple, np.ndarray] = {}

    def log_z(self) -> Any:
        """The derivative of `log z` along all of the directions."""
        first, others = frozenset({0}), self.all - {0}
        return sum(
            self._ratio(part | first) * self._inverse(rest) for part, rest in _splits(others)
        )

    def gradient(self, cotangent: np.ndarray, wanted: int, n_rows: int) -> list[tuple]:
        """The gradient of `Σ cotangent · log_z()` in the weights or prizes, as places and terms."""
        group, pattern = self.group, self.equations.pattern
        mass, none = cotangent * group.over_z, self.all - self.all
        adjoint: dict[frozenset, tuple] = {}

        def solved(subset: frozenset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """The adjoint's derivative: whole, at the sources, and times z across each link."""
            terms = [
                self._matrix(part).T @ adjoint[rest][0] for part, rest in _splits(subset, True)
            ]
            carried = functools.reduce(np.add, terms) if terms else None
            x = group.solve_transposed(group.spread(mass * self._inverse(subset), carried))
            at_sources, x[group.goals] = x[group.sources], 0  # No link leaves a lane's own goal.
            return x, at_sources, _across(pattern, x, group.z)

        adjoint[none] = group.remembered("adjoint", [cotangent], lambda: solved(none))
        for subset, _ in _splits(self.all, but_empty=True):
            adjoint[subset] = solved(subset)
        of_sources = sum(adjoint[part][1] * self._values(rest) for part, rest in _splits(self.all))
        row = np.minimum(group.lanes, n_rows - 1)
        if wanted != _WEIGHT:
            return [((row[group.sources[1]], group.paid), of_sources * (group.paid >= 0))]
        of_entries = np.zeros(len(pattern.tail))
        for before, others in _splits(self.all):
            for after, own in _splits(others):
                x, _, inner = adjoint[before]
                inner = _across(pattern, x, self._z(after)) if after else inner
                of_entries += self._matrix(own).data * inner
        return [
            ((row[group.sources[1]], group.link), of_sources * (group.link >= 0)),
            ((row[0], self.equations.link), of_entries),
        ]

    def _matrix(self, subset: frozenset) -> Any:
        entries = self.group.inverse.matrix.data
        return self.equations.pattern.matrix(
            entries * math.prod(self._on_entries[i] for i in subset)
        )

    def _values(self, subset: frozenset) -> np.ndarray:
        return self.group.value * math.prod(self._on_sources[i] for i in subset)

    def _z(self, subset: frozenset) -> np.ndarray:
        def solved() -> np.ndarray:
            terms = (self._matrix(part) @ self._z(rest) for part, rest in _splits(subset, True))
            b = functools.reduce(np.add, terms)
            b[self.group.goals] = 0
            np.add.at(b, self.group.sources, self._values(subset))
            return self.group.solve(b)

        if len(subset) == 1:
            given = [factors[min(subset)] for factors in (self._on_entries, self._on_sources)]
            return self._once("z", subset, lambda: self.group.remembered("z", given, solved))
        return self._once("z", subset, solved) if subset else self.group.z

    def _ratio(self, subset: frozenset) -> np.ndarray:
        """That derivative of z, over z."""
        return self.group.picked(self._z(subset)) * self.group.over_z

    def _inverse(self, subset: frozenset) -> Any:
        """That derivative of 1/z, times z."""

        def by_product_rule() -> Any:
            return -sum(self._ratio(a) * self._inverse(b) for a, b in _splits(subset, True))

        return self._once("inverse", subset, by_product_rule) if subset else 1.0

    def _once(self, name: str, subset: frozenset, find: Callable) -> np.ndarray:
        if (name, subset) not in self._found:
            self._found[name, subset] = find()
        return self._found[name, subset]


def _splits(whole: frozenset, but_empty: bool = False) -> Iterator[tuple[frozenset, frozenset]]:
    """Each subset, and the rest."""
    for size in range(but_empty, len(whole) + 1):
        for part in map(frozenset, itertools.combinations(whole, size)):
            yield part, whole - part


def _across(pattern: Pattern, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The dot product of `a[tail]` and `b[head]`, for each entry of M."""
    tail, head, size = pattern.tail, pattern.head, max(1, _BLOCK // a.shape[1])
    result = np.empty(len(tail))
    for block in (slice(i, i + size) for i in range(0, len(tail), size)):
        result[block] = np.vecdot(a.take(tail[block], 0), b.take(head[block], 0))
    return result
