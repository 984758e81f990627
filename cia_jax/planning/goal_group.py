"""Some lanes' z from one factorisation, on the host. Arrays are `[S, lanes]`. See `many_goals`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..numerics.many_columns import SWEEP_TOLERANCE
from ..numerics.sparse_lu import EPS
from .goal_equations import ByLane, Equations, System

# What underflow can take from z is nothing beside this.
_SMALLEST = 1e-280
_TOLERANCE = 1e-9
# A difference may be this many times smaller than its terms.
_CANCELLATION = 1e3


class Group:
    """Lanes that share M, but for the states at which each one's own trips end.

    With `G = (I − M)⁻¹`, a trip that may pass through its goal d has `z = G[:, d]`. One that ends
    on arrival is the same, less its laps around the goal: `z = G[:, d] / G[d, d]`.

    Attributes:
        goals: the rows and the columns of the terminal states whose rows M does not leave empty.
        sources, value, link, paid: the terms of b. See `Equations`.
        needed, places: the flat entries of z that were asked for, and their places in the request.
            None stands for all.
        z: in units of `exp(peak + potential)`.
    """

    def __init__(
        self, equations: Equations, system: System, lanes: np.ndarray, needed: ByLane | None = None
    ) -> None:
        self.equations, self.system, self.lanes = equations, system, lanes
        self.inverse = system.inverse
        self._remembered: dict[str, tuple[list, Any]] = {}
        self.shape = equations.pattern.size, len(lanes)
        self.needed: Any = None
        self._at: Any = np.s_[:, None], np.s_[:]
        if needed is not None:
            column, row, self.places = needed.of(lanes)
            self.needed, self._at = row * np.int64(len(lanes)) + column, (row, column)
        column, row = equations.terminal.of(lanes)
        self.goals = row[~system.stopped[row]], column[~system.stopped[row]]
        column, row, log, self.link, self.paid = equations.sources.of(lanes)
        log = log if system.potential is None else log - system.potential[row]
        self.peak = np.full(len(lanes), np.finfo(float).min)
        np.maximum.at(self.peak, column, log)
        self.sources, self.value = (row, column), np.exp(log - self.peak[column])

        self._one_each = np.array_equal(self.goals[1], np.arange(len(lanes)))
        self.cancels = np.zeros(len(lanes), bool)
        if self._one_each and np.array_equal(self.sources, self.goals):
            self.z = self._arrivals
        else:
            np.add.at(b := np.zeros(self.shape), self.sources, self.value)
            self.z = self.solve(b, judge=True)

    @property
    def n_bytes(self) -> int:
        """About what it holds, once it has been differentiated."""
        tables = (3 if self.needed is not None else 5) * len(self.lanes) + len(self.goals[0])
        return 8 * (self.shape[0] * tables + 3 * len(self.equations.link))

    def remembered(self, name: str, given: list, find: Callable[[], Any]) -> Any:
        """`find()`, unless it last ran for the same arrays: a Hessian repeats half its work."""
        known, result = self._remembered.get(name, (None, None))
        if known is None or not all(map(np.array_equal, known, given)):
            result = find()
            self._remembered[name] = given, result
        return result

    def picked(self, x: np.ndarray) -> np.ndarray:
        """The entries of a table that were asked for."""
        return x if self.needed is None else x.take(self.needed)

    def spread(self, values: np.ndarray, onto: np.ndarray | None) -> np.ndarray:
        """The transpose of `picked`, added to a table of one's own or to zeros."""
        table = np.zeros(self.shape) if onto is None else np.ascontiguousarray(onto)
        if self.needed is None:
            table += values
        else:
            np.add.at(table.ravel(), self.needed, values)
        return table

    def solve(self, b: np.ndarray, judge: bool = False) -> np.ndarray:
        """The x that is `M x + b`, and b itself at each lane's goals. It overwrites `b`."""
        prize, b[self.goals] = b[self.goals], 0
        x = self.inverse.solve(b)
        if not len(prize):
            return x
        laps, column = x[self.goals], self.goals[1]
        if judge:
            largest = np.zeros(len(self.lanes))
            np.maximum.at(largest, column, prize + laps)
            self.cancels[column[largest[column] > _CANCELLATION * prize]] = True
        arrivals = self._arrivals * (prize - laps)
        x += arrivals if self._one_each else arrivals @ self._by_lane
        x[self.goals] = prize
        return x

    def solve_transposed(self, b: np.ndarray) -> np.ndarray:
        """The transpose of `solve`."""
        own = b if self._one_each else b[:, self.goals[1]]
        arriving = np.einsum("sl,sl->l", self._arrivals, own) if own.size else 0
        b[self.goals] -= arriving
        x = self.inverse.solve(b, True)
        x[self.goals] = arriving
        return x

    @cached_property
    def _arrivals(self) -> np.ndarray:
        """`[S, goals]`: the sum over the paths that meet their lane's goals first at this one."""
        (row, column), each = self.goals, np.arange(len(self.goals[0]))
        through = np.zeros((self.shape[0], len(row)))
        through[row, each] = 1
        through = self.inverse.solve(through)
        through /= through[row, each]
        for lane in np.flatnonzero(np.bincount(column) > 1):
            own = np.flatnonzero(column == lane)
            through[:, own] = through[:, own] @ np.linalg.inv(through[np.ix_(row[own], own)])
        return through

    @cached_property
    def _by_lane(self) -> Any:
        from scipy.sparse import eye_array

        return eye_array(len(self.lanes), format="csr")[self.goals[1]]

    @cached_property
    def error(self) -> np.ndarray:
        """`[lanes]`: a bound on z's relative error, which grows with the steps that trips take."""
        steps = np.full(len(self.lanes), self.inverse.paths.sum())  # Visits to s are under G[s, s].
        if not EPS * steps[0] < _TOLERANCE / 2:
            steps = np.where(self.z > 0, self.inverse.solve(self.z.copy()) / self.z, 1).max(0)
        return EPS * steps + SWEEP_TOLERANCE

    def sound(self, lingering: np.ndarray) -> np.ndarray:
        """`[lanes]`: whether z is right where it is needed.

        At a `lingering` state with no way out, an episode may rest, which z knows nothing of.
        """
        z, least = self.z, _SMALLEST * self.inverse.paths.max()
        sound = ~self.cancels & (self.error < _TOLERANCE) & (z[lingering] > 0).all(0)
        wanted = self.picked(z)
        if not (small := np.flatnonzero(~((wanted > least) & (wanted < np.inf)))).size:
            return sound
        column = (small if self.needed is None else self.needed[small]) % len(sound)
        sound[column[wanted.ravel()[small] != 0]] = False
        # Zeros are true, and no underflow, if none has a source or leads to a positive z.
        pattern, doubtful = self.inverse.pattern, np.bincount(column, minlength=len(sound)) > 0
        column, alive = np.flatnonzero(doubtful & sound), z[:, doubtful & sound] > 0
        leads = pattern.matrix(self.system.possible) @ alive
        own = np.flatnonzero(np.isin(self.goals[1], column))
        leads[self.goals[0][own], np.searchsorted(column, self.goals[1][own])] = False
        sound[column[(leads & ~alive).any(0)]] = False
        sound[self.sources[1][doubtful[self.sources[1]] & (z[self.sources] == 0)]] = False
        return sound

    @cached_property
    def over_z(self) -> np.ndarray:
        """`1 / z` where it is needed, and 0 where no episode can end."""
        z = self.picked(self.z)
        return np.divide(1, z, out=np.zeros(z.shape), where=z != 0)

    def log_z(self) -> np.ndarray:
        """`log z` where it is needed."""
        (row, column), log = self._at, np.log(self.picked(self.z))
        log += self.peak[column]
        if self.system.potential is not None:
            log += self.system.potential[row]
        return log
