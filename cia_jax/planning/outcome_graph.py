"""A batch of problems on the host, as one graph with an edge for each possible outcome."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from ..bellman import Terms
from ..model.storage import Actions, Outcomes, Storage
from ..numerics import graphs

# Lanes are taken side by side until they have this many outcomes.
_GROUP_OUTCOMES = 2**20


def by_pair(x: Actions) -> Array:
    """`[L, A·S]`, in the order of `Storage.slots`."""
    whole = x.joined()
    return whole.reshape(-1, whole.shape[-1]).T


def by_slot(storage: Storage, x: Outcomes | None) -> Any:
    """`[L, slots]`, in the order of `Storage.slots`."""
    return None if x is None else storage.flatten(x).T


class Tables(NamedTuple):
    """A backup's terms, as a host function receives them. Lanes come first, L of them or 1."""

    pair: Any
    next_state: Any
    probability: Any
    terminated: Any
    payoff: Any
    reward: Any
    allowed: Any
    weight: Any
    count: Any
    terminal: Any
    terminal_value: Any
    temperature: Any
    exit_probability: Any
    risk: Any

    @classmethod
    def of(cls, terms: Terms) -> Self:
        """Lists the outcomes."""
        dynamics, storage = terms.dynamics, terms.dynamics.storage
        weight: Any = terms.prior.weight
        count = terms.prior.count
        return cls(
            *storage.slots(),
            probability=by_slot(storage, dynamics.probability),
            terminated=by_slot(storage, dynamics.terminated),
            payoff=by_slot(storage, terms.payoff),
            reward=by_pair(terms.reward),
            allowed=by_pair(terms.allowed),
            weight=None if weight is None else by_pair(weight),
            count=None if count is None else count.T,
            terminal=terms.terminal.T,
            terminal_value=terms.terminal_value.T,
            temperature=terms.temperature[:, None],
            exit_probability=terms.exit_probability[:, None],
            risk=None if terms.risk is None else terms.risk[:, None],
        )

    def prior(self, lanes: Any) -> np.ndarray:
        """`w(a|s)` in float64, `[lanes, A·S]`, or `[1, A·S]` if they share it."""
        weight, count = (
            x if x is None or len(x) == 1 else x[lanes] for x in (self.weight, self.count)
        )
        prior = np.ones((1, self.reward.shape[1])) * (1 if weight is None else weight)
        return prior if count is None else prior / np.tile(count, prior.shape[1] // count.shape[1])

    def graphs(self, wanted: np.ndarray, exact: bool) -> Iterator["Graph"]:
        """The wanted lanes, a group at a time."""
        lanes, size = np.flatnonzero(wanted), max(1, _GROUP_OUTCOMES // len(self.pair))
        return (Graph(self, lanes[i : i + size], exact) for i in range(0, len(lanes), size))


@dataclasses.dataclass
class Graph:
    """Some lanes as one model, whose last node, `end`, stands for the end of an episode.

    Its arrays have one entry for each edge, unless their names say otherwise.
    """

    tables: Tables
    lanes: np.ndarray
    exact: bool

    def __post_init__(self) -> None:
        given, n_lanes = self.tables, len(self.lanes)
        self.n_states, self.n_pairs = given.terminal.shape[-1], given.reward.shape[-1]
        self.end = n_lanes * self.n_states
        self.is_terminal = self.of_states(given.terminal)
        lane = np.arange(n_lanes, dtype=np.int32)[:, None]
        self.owner = (
            np.arange(self.n_pairs, dtype=np.int32) % self.n_states + lane * self.n_states
        ).ravel()
        pair = (given.pair + lane * self.n_pairs).ravel()
        acts = self._rows(given.allowed) & ~self.is_terminal[self.owner]
        self._listed = (self._rows(given.probability) > 0) & acts[pair]
        self.pair = pair[self._listed]
        self.tail = self.owner[self.pair]
        there = (given.next_state + lane * self.n_states).ravel()[self._listed]
        self.next_state, self.ends = there, self.is_terminal[there]
        # A terminated outcome's terminal value is already in its payoff.
        stops = np.False_ if given.terminated is None else self.of_slots(given.terminated)
        self.last = np.zeros(len(there))
        arrives = np.flatnonzero(self.ends & ~stops)
        self.last[arrives] = self.of_states(given.terminal_value)[there[arrives]]
        self.ends |= stops
        self.head = np.where(self.ends, np.int32(self.end), there)
        self.chance = self.of_slots(given.probability).astype(float)
        self.reward = self.of_pairs(given.reward).astype(float)
        if given.payoff is not None:
            self.reward += self.of_slots(given.payoff)

    def _rows(self, x: np.ndarray, length: int | None = None) -> np.ndarray:
        rows = x[self.lanes] if len(x) > 1 else x
        return np.broadcast_to(rows, (len(self.lanes), length or x.shape[1])).ravel()

    def of_states(self, x: np.ndarray) -> np.ndarray:
        """A table `[L, S]` or `[L, 1]`, with one entry for each node but the end."""
        return self._rows(x, self.n_states)

    def of_pairs(self, x: np.ndarray) -> np.ndarray:
        """A table `[L, A·S]`, with one entry for each edge."""
        return self._rows(x)[self.pair]

    def of_slots(self, x: np.ndarray) -> np.ndarray:
        """A table `[L, slots]`, with one entry for each edge."""
        return self._rows(x)[self._listed]

    def by_lane(self, x: np.ndarray) -> np.ndarray:
        """`[lanes, S]`, from one entry for each node."""
        return x[: self.end].reshape(-1, self.n_states)

    def lanes_with(self, nodes: np.ndarray) -> np.ndarray:
        """Flags the lanes that these node numbers belong to."""
        return np.bincount(nodes // self.n_states, minlength=len(self.lanes)) > 0

    def whole_actions(self, edges: np.ndarray) -> np.ndarray:
        """Those of the flagged edges whose action has no other outcome."""
        spoiled = np.zeros(len(self.owner), bool)
        spoiled[self.pair[~edges]] = True
        return ~spoiled[self.pair]

    @cached_property
    def temperature(self) -> np.ndarray:
        """At each node."""
        return self.of_states(self.tables.temperature).astype(float)

    @cached_property
    def optimistic(self) -> np.ndarray:
        """At each node, whether the backup can count on an outcome that is merely possible."""
        risk = self.tables.risk
        return np.full(self.end, self.exact) if risk is None else self.of_states(risk) > 0

    @cached_property
    def log_prior(self) -> np.ndarray:
        """The log of the weight of each edge's action."""
        logs = np.log(self.tables.prior(self.lanes))
        return np.broadcast_to(logs, (len(self.lanes), self.n_pairs)).ravel()[self.pair]

    def ways_out(
        self, edges: np.ndarray, cost: np.ndarray, exits: np.ndarray, exit_cost: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shortest paths to the end, along the flagged edges or straight from the `exits`."""
        parts = self.tail, self.head, cost
        tail, head, cost = parts if edges.all() else (x[edges] for x in parts)
        if len(exits):
            tail = np.concatenate([tail, exits.astype(np.int32)])
            head = np.concatenate([head, np.full(len(exits), self.end, np.int32)])
            cost = np.concatenate([cost, exit_cost])
        return graphs.shortest_paths(tail, head, cost, self.end + 1, self.end)
