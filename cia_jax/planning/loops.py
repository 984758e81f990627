"""The loops of an undiscounted policy, found on the host: which gain, and how to leave the rest.

Leave out a policy's unlikely choices, and it may keep to a set of states for ever. What it earns
there on average is computed from the rewards alone. If that is positive, values are infinite. Above
temperature 0 a gain of 0 is enough, since each further lap adds more ways of leaving.
"""

from typing import Any, NamedTuple

import numpy as np

from ..numerics import graphs, sparse_lu
from .outcome_graph import Graph, Tables
from .residual import MOST_COPIED

# A choice is left out if it is this unlikely beside the likeliest. Any threshold would be sound.
_UNLIKELY = 1e-2
_MOST_NANOSECONDS = 5e9


class Behaviour(NamedTuple):
    """The policy at the present values, with lanes first."""

    policy: Any
    """`[L, A·S]`."""
    tilted: Any
    """`[L, slots]`: the probability of each outcome, as the backup weighs it."""
    worth: Any
    """`[L, slots]`: its action value, or for the exact backup its own value, less the state's."""
    value: Any
    resting: Any
    rest_gap: Any
    """`[L, S]`: what resting would give up, or +inf where that is not allowed."""
    probing: Any
    """`[L]`: loops need not have a way out."""


def inspect(
    exact: bool, tables: Tables, now: Behaviour, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lanes whose values are infinite, and `[L, S]` ties that let every episode end.

    A tie is 0 where the policy already can end, and +inf where no policy can.
    """
    grows, tie = np.zeros(len(wanted), bool), np.zeros(now.value.shape)
    for graph in tables.graphs(wanted, exact):
        policy, tilted = graph.of_pairs(now.policy), graph.of_slots(now.tilted)
        acting = graph.of_states((now.value > -np.inf) & ~now.resting)[graph.tail]
        likely = acting & (policy > _UNLIKELY * _largest(graph, policy))
        likely &= ~graph.optimistic[graph.tail] | (tilted > _UNLIKELY * graph.chance)
        part = graphs.components(graph.tail[likely], graph.head[likely], graph.end + 1)
        is_open = np.zeros(len(part), bool)
        is_open[part[graph.tail[likely & (part[graph.tail] != part[graph.head])]]] = True
        if len(edges := np.flatnonzero(likely & ~is_open[part[graph.tail]])):
            shares = (x[edges].astype(float) for x in (policy, tilted))
            grows[graph.lanes], cold = _gains(graph, now, edges, part, *shares)
            taken = np.where(cold[graph.tail], likely, (policy > 0) & (tilted > 0))
            tie[graph.lanes] = graph.by_lane(_ties_to_end(graph, now, acting, taken))
    return grows, tie


def _largest(graph: Graph, x: np.ndarray) -> np.ndarray:
    """For each edge, the largest `x` among those from its state."""
    largest = np.full(graph.end, -np.inf, x.dtype)
    np.maximum.at(largest, graph.tail, x)
    return largest[graph.tail]


def _gains(
    graph: Graph,
    now: Behaviour,
    edges: np.ndarray,
    part: np.ndarray,
    policy: np.ndarray,
    tilted: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Judges the closed classes that these edges form.

    Gives the lanes in which one gains for ever, and the states of those in which the temperature is
    lost in rounding, so that an unlikely way out is as good as none.
    """
    states, tail = np.unique(graph.tail[edges], return_inverse=True)
    head = np.searchsorted(states, graph.head[edges])
    pair = np.unique(graph.pair[edges], return_inverse=True)[1]
    member = np.unique(part[states], return_inverse=True)[1]
    tilted /= np.bincount(pair, tilted)[pair]
    policy /= np.bincount(tail, policy * tilted)[tail]
    flow, temperature = policy * tilted, graph.temperature[states]

    # The evidence lower bound of one step. The price of bending the dynamics is 1 / risk.
    risk = np.zeros(len(states))
    if graph.tables.risk is not None:
        risk += graph.of_states(graph.tables.risk)[states]
    price = temperature if graph.exact else np.where(risk == 0, 0, 1 / risk)
    terms = [
        temperature[tail] * graph.log_prior[edges],
        -temperature[tail] * np.log(policy),
        price[tail] * np.log(graph.chance[edges]),
        -price[tail] * np.log(tilted),
    ]
    parts = graph.reward[edges], sum(terms), abs(graph.reward[edges]), sum(map(abs, terms))
    means = [np.bincount(tail, np.where(flow > 0, flow * x, 0)) for x in parts]
    value, eps = graph.of_states(now.value)[states].astype(float), np.finfo(now.value.dtype).eps
    least = np.full(member.max() + 1, np.inf)
    rise = np.bincount(tail, flow * (value[head] - value[tail]))
    np.minimum.at(least, member, means[0] + means[1] + rise)

    share = _stationary(tail, head, flow, member)
    weight = 1 / np.bincount(member)[member] if share is None else share
    reward, bonus, reward_size, bonus_size = (
        np.bincount(member, weight * x)[member] for x in means
    )
    least, rounding = least[member], max(eps, 1e-13) * (reward_size + bonus_size)
    gains = least > rounding
    if share is not None:
        even = (reward >= -1e-14 * reward_size) & (bonus >= -1e-12 * bonus_size)
        has_exit = ~graph.of_states(now.probing[:, None])[states]
        gains = (reward + bonus > rounding) | (even & has_exit & (temperature > 0))
    # To a cautious agent the dynamics are hostile, and may bend further: every state must gain.
    gains &= (risk >= 0) | (least >= -8 * (rounding + eps * abs(value)))
    cold = np.zeros(graph.end, bool)
    cold[states] = (temperature > 0) & (
        temperature < 64 * eps * (reward_size + MOST_COPIED * abs(value))
    )
    return graph.lanes_with(states[gains]), cold


def _stationary(
    tail: np.ndarray, head: np.ndarray, flow: np.ndarray, member: np.ndarray
) -> np.ndarray | None:
    """The stationary distribution of each closed class, unless that would take too long."""
    size = len(member)
    if size > 1000 and sparse_lu.cost_and_depth(tail, head, size)[0] > _MOST_NANOSECONDS:
        return None
    moving = np.maximum(np.bincount(tail, flow * (tail != head)), 1e-100)
    solve = sparse_lu.Matrix.of_chain(tail, head, flow, 1e-13 * moving).factorised()
    share = np.ones(size)
    for _ in range(2):  # Inverse iteration.
        share = solve(share * moving, transposed=True)
        share /= np.bincount(member, share)[member]
    return share


def _ties_to_end(graph: Graph, now: Behaviour, acting: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """For each state, what the first step of its cheapest way out gives up."""
    worth = graph.of_slots(now.worth).astype(float)
    gap = np.where(taken, 0, _largest(graph, worth) - worth)
    rest_gap = graph.of_states(np.where(now.resting, 0, np.maximum(now.rest_gap, 0)))
    exits, usable = np.flatnonzero(rest_gap < np.inf), acting & (gap < np.inf)
    distance, toward = graph.ways_out(usable, gap, exits, rest_gap[exits])
    tie = np.where(toward[:-1] == graph.end, rest_gap, np.inf)
    first = np.flatnonzero(usable & (graph.head == toward[graph.tail]))
    np.minimum.at(tie, graph.tail[first], gap[first])
    has_choice = np.bincount(graph.tail[acting], minlength=graph.end) > 0
    return np.where(has_choice & (distance[:-1] > 0), tie, 0)
