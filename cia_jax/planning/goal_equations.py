"""The equations `z = M z + b` of every lane, on the host and in float64. See `many_goals`.

States are renumbered as the `Pattern` of M has them.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..numerics import graphs
from ..numerics.many_columns import Inverse, pattern_of
from .links import Links


class ByLane:
    """Columns with any number of rows for each lane, from which some lanes' rows can be picked."""

    def __init__(self, lane: np.ndarray, n_lanes: int, *columns: np.ndarray) -> None:
        self._lane, self._n_lanes, self._columns = lane, n_lanes, columns

    def of(self, lanes: np.ndarray) -> list[np.ndarray]:
        """For each row of these lanes, its lane's place among them, and then its columns."""
        if np.array_equal(lanes, np.arange(self._n_lanes)):
            return [self._lane, *self._columns]
        order, starts = self._grouped
        places, owner = graphs.spans(starts, lanes)
        return [owner, *(x[order[places]] for x in self._columns)]

    @cached_property
    def _grouped(self) -> tuple[np.ndarray, np.ndarray]:
        return graphs.grouped(self._lane.astype(np.int32), self._n_lanes)


class System(NamedTuple):
    """M for some lanes, with z scaled by `exp(potential)` so that it stays within float64."""

    inverse: Inverse
    stopped: np.ndarray
    """`[S]`: the states whose rows are empty."""
    possible: np.ndarray
    """The entries that are above 0, even if they underflow."""
    potential: Any


class Equations:
    """M's entries, and what each lane adds to them.

    Attributes:
        link: the link behind each entry of M. Links that end the episode are not among them.
        log_weight: `[L, entries]` or `[1, entries]`.
        terminal: each lane's terminal states, and any in which it is `resting`.
        sources: the terms of b, as a state, a log, and the link and the prize that they come from.
            A terminal state's own prize comes by link −1, and a resting state's is prize −1.
    """

    def __init__(self, links: Links, n_lanes: int, resting: Any = None) -> None:
        size, log = links.terminal.shape[1], _log_weight(links)
        self.n_lanes, self.temperature = n_lanes, links.temperature[:, 0].astype(float)
        possible = (links.probability > 0).any(0)
        ends = np.zeros_like(possible) if links.terminated is None else links.terminated[0]
        onward, endings = np.flatnonzero(possible & ~ends), np.flatnonzero(possible & ends)
        columns = n_lanes if len(log) == 1 else 1
        self.pattern = pattern_of(links.tail[onward], links.head[onward], size, columns)
        self.link, place = onward[self.pattern.entry], self.pattern.place
        self.log_weight = log.take(self.link, 1)

        if resting is not None:
            links = links._replace(terminal=links.terminal | resting)
        lane, state = _flagged(links.terminal, n_lanes)
        self.terminal = ByLane(lane, n_lanes, place[state])
        link = np.full(len(lane), -1)
        paid = state if resting is None else np.where(resting[lane, state], -1, state)
        if len(endings):
            more, by = _endings(links, endings, n_lanes)
            lane, link = np.r_[lane, more], np.r_[link, by]
            state, paid = np.r_[state, links.tail[by]], np.r_[paid, links.head[by]]
        worth = np.where(link < 0, 0, at_lanes(log, lane, link))
        if links.terminal_value is not None:
            prize = np.where(paid < 0, 0, at_lanes(links.terminal_value, lane, paid))
            worth += prize / at_lanes(self.temperature, lane)
        kept = worth > -np.inf
        self.sources = ByLane(
            lane[kept], n_lanes, *(x[kept] for x in (place[state], worth, link, paid))
        )

    def alike(self) -> list[np.ndarray]:
        """The sets of lanes that have the same weights."""
        if len(self.log_weight) == 1:
            return [np.arange(self.n_lanes)]
        sets: dict[bytes, list[int]] = {}
        for lane, row in enumerate(self.log_weight):
            sets.setdefault(row.tobytes(), []).append(lane)
        return [np.array(lanes) for lanes in sets.values()]

    def endings(self, lanes: np.ndarray) -> np.ndarray:
        """`[S]`: in how many of these lanes each state is terminal."""
        return np.bincount(self.terminal.of(lanes)[1], minlength=self.pattern.size)

    def system(self, lane: int, stopped: np.ndarray, ahead: Any = None, here: Any = None) -> System:
        """With a lane's weights, taking `z / exp(ahead)` to `z / exp(here)`."""
        tail, head, log = self.pattern.tail, self.pattern.head, at_lanes(self.log_weight, lane)
        possible = (log > -np.inf) & ~stopped[tail]
        here, dropped = ahead if here is None else here, stopped
        if ahead is not None:
            log, dropped = log + ahead[head] - here[tail], stopped | (here == -np.inf)
        weight = np.exp(log)
        weight[dropped[tail]] = 0
        return System(self.pattern.inverse(weight), stopped, possible, here)

    def shortest_ways(self, lane: int, stopped: np.ndarray) -> np.ndarray:
        """`[S]`: the log of the best path's part in z, with any gains on the way left out."""
        (tail, head, size), log = self._graph, at_lanes(self.log_weight, lane)
        _, state, worth, *_ = self.sources.of(np.array([lane]))
        going, best = ~stopped[tail] & (log > -np.inf), worth.max(initial=-np.inf)
        tail, head = np.r_[tail[going], state], np.r_[head[going], np.full(len(state), size)]
        cost = np.r_[np.maximum(-log[going], 0), best - worth]
        return best - graphs.shortest_paths(tail, head, cost, size + 1, size)[0][:size]

    def backed_up(self, lane: int, stopped: np.ndarray, log_z: np.ndarray) -> np.ndarray:
        """`[S]`: `log(M z + b)`."""
        (tail, head, size), log = self._graph, at_lanes(self.log_weight, lane)
        _, state, worth, *_ = self.sources.of(np.array([lane]))
        result = np.full(size, -np.inf)
        np.logaddexp.at(result, tail, np.where(stopped[tail], -np.inf, log + log_z[head]))
        np.logaddexp.at(result, state, worth)
        return result

    @property
    def _graph(self) -> tuple[np.ndarray, np.ndarray, int]:
        return self.pattern.tail, self.pattern.head, self.pattern.size


def at_lanes(x: Any, lane: Any, *index: Any) -> Any:
    """`x[lane, *index]`, where one row may serve all lanes."""
    return x[lane if len(x) > 1 else 0 * lane, *index]


def _log_weight(links: Links) -> np.ndarray:
    """`Links.log_weight` in float64. Over a long walk, the rounding of float32 would add up."""
    chance = links.probability.astype(float)
    if ((chance > 0) & (chance < 1)).any():
        pair = links.action * links.terminal.shape[1] + links.tail
        total = np.stack([np.bincount(pair, row)[pair] for row in chance])
        chance /= np.where(abs(total - 1) < 16 * np.finfo(links.probability.dtype).eps, total, 1)
    chance = chance if links.weight is None else chance * links.weight
    chance = chance if links.count is None else chance / links.count[:, links.tail]
    return links.reward / links.temperature.astype(float) + np.log(chance)


def _flagged(flags: np.ndarray, n_lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the state of each flag."""
    return np.divmod(
        np.flatnonzero(np.broadcast_to(flags, (n_lanes, flags.shape[1]))), flags.shape[1]
    )


def _endings(links: Links, endings: np.ndarray, n_lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each lane with each of these links that can end its episodes, as few can for any one goal."""
    order, starts = graphs.grouped(links.head[endings], links.terminal.shape[1])
    pays = (np.diff(starts) > 0)[None]
    pays = pays if links.exits is None else pays & links.exits
    pays = pays if links.terminal_value is None else pays & (links.terminal_value > -np.inf)
    lane, state = _flagged(pays, n_lanes)
    places, owner = graphs.spans(starts, state)
    lane, link = lane[owner], endings[order[places]]
    acts = ~at_lanes(links.terminal, lane, links.tail[link])
    return lane[acts], link[acts]
