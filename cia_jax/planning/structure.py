"""What the graph of an undiscounted problem settles before any backup, on the host.

It gives the states that cannot end, those that may rest for ever instead, and values to start from:
minus the length of the shortest way out.
"""

from typing import Any, NamedTuple

import numpy as np

from ..numerics import graphs, sparse_lu
from ..numerics.compensated import split_float64
from .outcome_graph import Graph, Tables
from .residual import MOST_COPIED

# Weights that are meant to sum to 1 do so within this.
_ROUNDING = 1e-6


class Structure(NamedTuple):
    """Arrays `[L, S]` or `[L]`."""

    offset: Any
    relative: Any
    """With `offset`, the values to start from. They are −inf where no episode can end."""
    tie: Any
    """In a lane that is `solved`, the rounding in the first step of each shortest path."""
    may_rest: Any
    probing: Any
    """States that cannot end might gain for ever. This start is for finding out: they alone take
    part, and each may rest."""
    solved: Any
    """The start is the answer, since this is a problem of shortest paths."""
    free_loops: Any
    """Some loop may cost nothing, at a temperature that is as good as 0."""
    patience: Any
    """0 if the graph is a long band, on which iteration has no hope, and otherwise NaN."""


def structure_of(
    exact: bool, can_rest: bool, tables: Tables, wanted: np.ndarray, may_probe: np.ndarray
) -> Structure:
    """The structure of the wanted lanes."""
    shape = len(wanted), tables.terminal.shape[-1]
    (value, tie), may_rest = np.zeros((2, *shape)), np.zeros(shape, bool)
    probing, solved, free_loops = np.zeros((3, len(wanted)), bool)
    patience = np.nan
    for graph in tables.graphs(wanted, exact):
        lanes, undiscounted = graph.lanes, graph.of_states(tables.exit_probability) == 0
        resting = _resting(graph) & undiscounted if can_rest else np.zeros(graph.end, bool)
        start, exactly, toward = _shortest_ways(graph, np.flatnonzero(resting))
        dead = (start == -np.inf) & ~graph.is_terminal
        probe = may_probe[lanes] & _may_gain(graph, dead & undiscounted)
        in_probe = probe.repeat(graph.n_states)
        start[dead & ~undiscounted] = 0
        start[in_probe] = np.where(dead, 0, -np.inf)[in_probe]
        start[graph.is_terminal] = graph.of_states(tables.terminal_value)[graph.is_terminal]

        # Beside a large enough gain or value, a temperature is lost in rounding.
        free = np.flatnonzero((graph.reward >= 0) & ~graph.ends)
        free = free[start[graph.tail[free]] > -np.inf]
        size, free = (
            graph.reward[free] + MOST_COPIED * abs(start[graph.tail[free]]),
            graph.tail[free],
        )
        free = free[64 * np.finfo(tables.temperature.dtype).eps * size >= graph.temperature[free]]
        value[lanes], may_rest[lanes] = map(
            graph.by_lane, (start, np.where(in_probe, dead, resting))
        )
        probing[lanes], solved[lanes] = probe, exactly & ~probe & graph.by_lane(undiscounted)[:, 0]
        free_loops[lanes] = graph.lanes_with(free[undiscounted[free]])
        if solved[lanes].any():
            tie[lanes] = graph.by_lane(_rounding(graph, start, toward)) * solved[lanes, None]
        if not solved[lanes].all() and sparse_lu.band_of(graph.tail, graph.next_state) is not None:
            patience = 0
    parts = split_float64(value, tables.temperature.dtype)
    return Structure(*parts, tie, may_rest, probing, solved, free_loops, patience)


def _shortest_ways(graph: Graph, resting: np.ndarray) -> tuple[np.ndarray, ...]:
    """Starting values, the lanes in which they are the answer, and each state's next on its way."""
    tail, reward, given = graph.tail, graph.reward, graph.tables
    optimistic = graph.optimistic[tail] if graph.optimistic.any() else np.False_
    if graph.temperature.any() and (
        graph.exact or given.weight is not None or given.count is not None
    ):
        luck = np.log(graph.chance) if graph.exact else 0
        reward = reward + graph.temperature[tail] * (graph.log_prior + luck)
    # An action is repeated until the wanted outcome comes up. Gains on the way are left out.
    cost = np.maximum(-reward, 0) / (1 if graph.exact else graph.chance)
    usable = reward + graph.last > -np.inf
    if not usable.all():
        usable = np.where(optimistic, usable, graph.whole_actions(usable))

    # An ending costs what it falls short of the best one.
    endings = np.flatnonzero(graph.ends & usable)
    worth, best = np.maximum(reward[endings], 0) + graph.last[endings], np.zeros(len(graph.lanes))
    np.maximum.at(best, tail[endings] // graph.n_states, worth)
    best = best.repeat(graph.n_states)
    cost[endings] += best[tail[endings]] - worth

    while True:
        distance, toward = graph.ways_out(usable, cost, resting, best[resting])
        dead = distance == np.inf
        if (
            not dead[:-1][~graph.is_terminal].any()
            or not (usable & dead[graph.head] & ~dead[tail] & ~optimistic).any()
        ):
            break
        # An action that only ever stays put keeps no state alive.
        moves = 1.0 * ~graph.whole_actions(graph.head == tail)
        needed = 1.0 * ~graph.optimistic
        needed[resting] = 0
        sure = _shed(graph, usable & ~optimistic, dead, moves, needed)
        usable = np.where(optimistic, usable, sure)

    value, exactly = best - distance[:-1], graph.by_lane(graph.temperature)[:, 0] == 0
    if exactly.any():
        plain = (graph.exact | (graph.chance == 1)) & (graph.ends | (reward <= 0))
        odd = tail[usable & ~plain]
        exactly &= ~graph.lanes_with(
            np.r_[odd[~dead[odd]], np.flatnonzero(best > 1e3 * abs(value))]
        )
    return value, exactly, toward


def _rounding(graph: Graph, value: np.ndarray, toward: np.ndarray) -> np.ndarray:
    """By how much the first step of a shortest path may seem worse than a free loop beside it."""
    first = np.flatnonzero(graph.head == toward[graph.tail])
    size, rounding = abs(graph.reward[first]) + abs(graph.last[first]), np.full(graph.end, np.inf)
    # Of parallel edges, only the best is on the path.
    worth, best = graph.reward[first] + graph.last[first], np.full(graph.end, -np.inf)
    np.maximum.at(best, graph.tail[first], worth)
    on_path = worth == best[graph.tail[first]]
    rounding[graph.tail[first[on_path]]] = size[on_path]
    rounding = 8 * np.finfo(graph.tables.temperature.dtype).eps * rounding + 2**-44 * abs(value)
    return np.where(np.isfinite(rounding), rounding, 0)


def _resting(graph: Graph) -> np.ndarray:
    """The states that can reach no end, and lie in an end component whose rewards are all 0."""
    resting, free = np.zeros(graph.end, bool), (graph.reward == 0) & ~graph.ends
    if not free.any():
        return resting
    can_end = graphs.reaching(graph.tail, graph.head, graph.end + 1, np.array([graph.end]))
    free &= ~can_end[graph.tail]
    # Above temperature 0, staying loses nothing only if it takes the prior's whole weight.
    weight = np.where(graph.temperature[graph.tail] > 0, np.exp(graph.log_prior), 1)
    while free.any():
        free = _shed(graph, free, can_end, weight, np.full(graph.end, 1 - _ROUNDING))
        part = graphs.components(graph.tail[free], graph.head[free], graph.end + 1)
        inside = free & (part[graph.tail] == part[graph.head])
        if (inside == free).all():
            break
        free = inside
    resting[graph.tail[free]] = True
    return resting


def _shed(
    graph: Graph, edges: np.ndarray, lost: np.ndarray, weight: np.ndarray, needed: np.ndarray
) -> np.ndarray:
    """The edges that remain once losses have spread, in time linear in their number.

    An action is lost with any state that it can lead to, and a state is lost once the weight of its
    remaining actions is less than it needs.
    """
    edges = graph.whole_actions(edges & ~lost[graph.tail] & ~lost[graph.head])
    kept, worth = np.zeros(len(graph.owner), bool), np.zeros(len(graph.owner))
    kept[graph.pair[edges]], worth[graph.pair[edges]] = True, weight[edges]
    slack = np.bincount(graph.owner, worth, graph.end) - needed
    order, starts = graphs.grouped(graph.head[edges], graph.end + 1)
    incoming = graph.pair[edges][order]
    pending = np.flatnonzero((slack < 0) & (np.diff(starts)[:-1] > 0)).tolist()
    while pending:
        state = pending.pop()
        for pair in incoming[starts[state] : starts[state + 1]].tolist():
            if kept[pair]:
                kept[pair], owner = False, graph.owner[pair]
                if 0 <= slack[owner] < worth[pair]:
                    pending.append(owner)
                slack[owner] -= worth[pair]
    return kept[graph.pair] & (slack >= 0)[graph.tail]


def _may_gain(graph: Graph, states: np.ndarray) -> np.ndarray:
    """The lanes in which a step among these states might gain, counting its entropy."""
    if not states.any():
        return np.zeros(len(graph.lanes), bool)
    edges = np.flatnonzero(states[graph.tail] & np.append(states, False)[graph.head])
    tail, temperature = graph.tail[edges], graph.temperature[graph.tail[edges]]
    actions = np.unique(graph.pair[edges], return_index=True)[1]
    weight = np.bincount(tail[actions], np.exp(graph.log_prior[edges[actions]]), graph.end)
    gain = graph.reward[edges] + temperature * (np.log(weight[tail]) - _ROUNDING)
    return graph.lanes_with(tail[gain > 0])
