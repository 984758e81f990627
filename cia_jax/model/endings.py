"""Changing where a model's episodes end: at goals, in zones, or by choosing to stop."""

import dataclasses
from typing import Any

import numpy as np

from ..numerics import graphs
from .checks import on_device
from .mdp import MDP


def ending_in(mdp: MDP, goal: np.ndarray, stops: np.ndarray, zones: np.ndarray) -> MDP:
    """The model whose episodes also end at a `goal`, `[..., S]`: at `stops` only if they choose to.

    A link into one of the `zones` ends the trip, and is open only if that zone is a goal. All goals
    then have the same rewards, and so can share a factorisation.
    """
    if mdp.exits is not None or mdp.stop_action is not None or zones.any():
        exits = _ended_by_outcomes(mdp) if mdp.exits is None else np.asarray(mdp.exits)
        exits = exits | stops if stops.any() else exits
        terminated = mdp.terminated
        if zones.any():
            entering = zones[mdp.outcomes()[2]]
            terminated = on_device(entering | (terminated is not None and np.asarray(terminated)))
        mdp = dataclasses.replace(mdp, terminated=terminated, exits=on_device(exits))
    arrival, terminal = goal & ~stops, np.asarray(mdp.terminal)
    return mdp.replace(terminal=terminal | arrival) if arrival.any() else mdp


def ended(mdp: MDP) -> np.ndarray:
    """`[S]`: the states at which the model itself can end an episode."""
    return np.asarray(mdp.terminal).reshape(-1, mdp.n_states).any(0) | _ended_by_outcomes(mdp)


def _ended_by_outcomes(mdp: MDP) -> np.ndarray:
    result = np.zeros(mdp.n_states, bool)
    if mdp.terminated is not None:
        _, action, next_state = mdp.outcomes()
        ends = _in_any(mdp, mdp.terminated) & possible(mdp)
        if mdp.exits is not None:
            ends &= np.asarray(mdp.exits).reshape(-1, mdp.n_states).any(0)[next_state]
        result[next_state[ends & (action != mdp.stop_action)]] = True
    return result


def reaching(mdp: MDP, goal: Any) -> np.ndarray:
    """`[S]`: the states with a route to some `goal` state."""
    (state, _, next_state), goal = mdp.outcomes(), np.asarray(goal).reshape(-1, mdp.n_states).any(0)
    usable = possible(mdp)
    if mdp.terminated is not None:
        usable &= ~_in_any(mdp, mdp.terminated) | goal[next_state]
    return graphs.reaching(state[usable], next_state[usable], mdp.n_states, np.flatnonzero(goal))


def with_stop(mdp: MDP, states: np.ndarray) -> tuple[MDP, np.ndarray]:
    """The model with a further action at the flagged states, which ends the episode for 0.

    It lists the outcomes that it keeps, whose flat places are returned too, and then the new ones.
    """
    kept = np.flatnonzero(links(mdp))
    (state, action, next_state), here = (x[kept] for x in mdp.outcomes()), np.flatnonzero(states)

    def of_outcomes(x: Any, filler: float) -> Any:
        batch = x.shape[: x.ndim - len(mdp.outcome_axes)]
        return padded(np.asarray(x).reshape(*batch, -1)[..., kept], len(here), filler)

    reward = np.broadcast_to(mdp.reward, (*mdp.reward.shape[:-1], mdp.n_actions))
    terminated = np.zeros([n for _, n in mdp.outcome_axes], bool)
    listed = MDP.from_edges(
        np.r_[state, here],
        np.r_[action, np.full(len(here), mdp.n_actions)],
        np.r_[next_state, here],
        of_outcomes(mdp.probability, 1),
        padded(reward, 1),
        outcome_reward=None if mdp.outcome_reward is None else of_outcomes(mdp.outcome_reward, 0),
        terminated=of_outcomes(terminated if mdp.terminated is None else mdp.terminated, True),
        n_states=mdp.n_states,
        n_actions=mdp.n_actions + 1,
        initial=mdp.given_initial,
        terminal=mdp.terminal,
        action_prior=None if mdp.action_prior is None else padded(mdp.action_prior, 1, 1),
    )
    changes: Any = {"stop_action": mdp.n_actions, "exits": mdp.exits, "can_rest": mdp.can_rest}
    return dataclasses.replace(listed, **changes), kept


def padded(x: Any, count: int, filler: float = 0) -> np.ndarray:
    """With so many more entries on its last axis."""
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)], constant_values=filler)


def possible(mdp: MDP) -> np.ndarray:
    """`[outcomes]`: those that can happen in some member."""
    return _in_any(mdp, mdp.probability)


def links(mdp: MDP) -> np.ndarray:
    """`[outcomes]`: those that are links. In a list of edges, a closed link is still a link."""
    return mdp.is_edge_list | possible(mdp)


def _in_any(mdp: MDP, x: Any) -> np.ndarray:
    """`[outcomes]`: where an array shaped like the probabilities is not 0 in some member."""
    return np.asarray(x).reshape(-1, mdp.n_outcomes).any(0)
