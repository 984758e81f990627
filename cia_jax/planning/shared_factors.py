"""Solving `z = M z + b` on the host, with as few factorisations as will do. See `many_goals`.

All lanes with the same weights try one. A lane whose z underflows tries again, scaled by shortest
paths and together with the lanes whose goals are near its own, and last by itself. If that too
cannot be vouched for, the general solver must take over.
"""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from ..numerics.compensated import split_float64
from ..numerics.host import in_threads, remembering_last
from .goal_equations import ByLane, Equations, System, at_lanes
from .goal_group import Group
from .links import Links
from .solution import RUNNING, Status

# Lanes are taken in groups of about this many numbers, so that memory does not grow with them.
_GROUP_NUMBERS, _FEWEST_LANES = 2**21, 32
# Groups are kept for the derivatives that follow, if they take no more bytes than this.
_MOST_KEPT = 2**30
# A lane with more terminal states of its own than this is quicker with its own factors.
_MOST_GOALS = 16
# Goals within this many nats of each other can share their scaling.
_NEAR = 300
# With more paths than this from a state, it may be on a loop that loses nothing.
_LINGERING = 1e5


class _NoAnswerError(Exception):
    """There is no point in solving further lanes."""


class SharedFactors:
    """The groups of a problem.

    Attributes:
        needed: for each lane, the states at which z must be right, and their places in the request.
            None stands for all.
        status: `[L]`, once the groups have been run through. `RUNNING` declines a lane.
    """

    def __init__(self, equations: Equations, lane: Any = None, state: Any = None) -> None:
        self.equations, self.status = equations, np.full(equations.n_lanes, RUNNING)
        self.needed = None
        if lane is not None:
            row = equations.pattern.place[state]
            self.needed = ByLane(lane, equations.n_lanes, row, np.arange(len(lane)))
        self._kept: list[Group] | None = None

    def groups(self) -> Iterator[Group]:
        """Every lane that has an answer, in one of these."""
        if self._kept is not None:
            yield from self._kept
            return
        kept: list[Group] = []
        n_bytes, last = 0, None
        with contextlib.suppress(_NoAnswerError):
            for lanes in self.equations.alike():
                for group in self._sharing(lanes):
                    self.status[group.lanes] = Status.CONVERGED
                    yield group
                    n_bytes += group.n_bytes + group.inverse.n_bytes * (group.inverse is not last)
                    kept, last = [*kept, group] if n_bytes <= _MOST_KEPT else [], group.inverse
        self._kept = kept if n_bytes <= _MOST_KEPT else None

    def _sharing(self, lanes: np.ndarray) -> Iterator[Group]:
        equations, endings = self.equations, self.equations.endings(lanes)
        stopped = endings == len(lanes)
        if endings[~stopped].sum() > _MOST_GOALS * len(lanes):
            parts = np.split(lanes, len(lanes))
        elif (system := equations.system(lanes[0], stopped)).inverse.exists:
            yield from self._scaled_as_needed(system, lanes)
            return
        elif equations.system(lanes[0], endings > 0).inverse.grows():
            # That is so even if trips end at all of these lanes' goals.
            self.status[lanes] = Status.NO_FINITE_SOLUTION
            if self.needed is None:
                return
            raise _NoAnswerError
        elif endings[~stopped].any():
            parts = np.array_split(lanes, 2)
        else:
            raise _NoAnswerError
        for part in parts:
            yield from self._sharing(part)

    def _scaled_as_needed(self, system: System, lanes: np.ndarray) -> Iterator[Group]:
        equations, lingering = self.equations, system.inverse.paths[:, 0] > _LINGERING
        left = yield from self._tried(system, lanes, lingering)
        while len(left):
            first, potential = left[0], equations.shortest_ways(left[0], system.stopped)
            owner, row, *_ = equations.sources.of(left)
            far = np.bincount(owner, potential[row] < potential.max() - _NEAR, len(left)) > 0
            far[0], scaled = False, equations.system(first, system.stopped, potential)
            failed = yield from self._tried(scaled, left[~far], lingering)
            left = np.r_[left[far], failed[failed != first]]
            if first in failed:
                if len(lanes) == 1:
                    raise _NoAnswerError
                yield from self._sharing(np.array([first]))

    def _tried(
        self, system: System, lanes: np.ndarray, lingering: np.ndarray
    ) -> Generator[Group, None, np.ndarray]:
        """Yields the lanes that this system solves, and returns the others."""
        if not system.inverse.exists:
            return lanes
        equations, failed = self.equations, []
        width = max(_GROUP_NUMBERS // equations.pattern.size, _FEWEST_LANES)
        # Where each lane has its own weights, each has its own derivatives in them.
        count = -(-len(lanes) // (width if len(equations.log_weight) == 1 else 1))

        def solved(part: np.ndarray) -> tuple[np.ndarray, Group, np.ndarray]:
            group = Group(equations, system, part, self.needed)
            return part, group, group.sound(lingering)

        for part, group, sound in in_threads(solved, np.array_split(lanes, count)):
            failed.append(part[~sound])
            if sound.any():
                yield group if sound.all() else Group(equations, system, part[sound], self.needed)
        return np.concatenate(failed)


@remembering_last
def shared_factors(n_lanes: int, links: Links, *needed: np.ndarray) -> SharedFactors:
    """A likelihood's derivatives ask for the same again."""
    return SharedFactors(Equations(links, n_lanes), *needed)


def all_values(n_lanes: int, links: Links) -> tuple[Any, ...]:
    """The values `[L, S]` in two parts, each lane's status, and its error."""
    if not links.linear:
        return 0, 0, RUNNING, np.inf
    factors, dtype = shared_factors(n_lanes, links), links.temperature.dtype
    equations, error = factors.equations, np.full(n_lanes, np.inf)
    high, low = np.zeros((2, n_lanes, equations.pattern.size), dtype)
    for group in factors.groups():
        lanes, temperature = group.lanes, at_lanes(equations.temperature, group.lanes)
        value = (temperature * group.log_z())[equations.pattern.place].T
        column, state = equations.terminal.of(lanes)
        last, state = links.terminal_value, equations.pattern.row[state]
        value[column, state] = 0 if last is None else at_lanes(last, lanes[column], state)
        high[lanes], low[lanes] = parts = split_float64(value, dtype)
        error[lanes] = temperature * group.error + np.finfo(dtype).eps * abs(parts[0]).max(1)
    return high, low, factors.status, error


def some_values(n_lanes: int, links: Links, lane: np.ndarray, state: np.ndarray) -> tuple[Any, ...]:
    """The values at some entries in two parts, and the status of the worst lane."""
    if not links.linear:
        return 0, 0, RUNNING
    factors, log_z = shared_factors(n_lanes, links, lane, state), np.zeros(len(lane))
    for group in factors.groups():
        log_z[group.places] = group.log_z()
    value = at_lanes(factors.equations.temperature, lane) * log_z
    status = factors.status.max() or factors.status.min()
    return *split_float64(value, links.temperature.dtype), status
