"""Gymnasium's tabular environments."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv

from ..model.grid import FREE, Grid, Move
from ..model.labelled import LabelledMDP
from ..model.mdp import MDP

_LAKE_MOVES = (Move("left", 0, -1), Move("down", 1, 0), Move("right", 0, 1), Move("up", -1, 0))


def from_gymnasium(env_or_id: Any, **make_options: Any) -> MDP:
    """The model in an environment's table `P`, with the environment's own state numbers.

    If a space starts at another number than 0, its numbers are shifted to start at 0. An action
    that `P` lacks in some state is forbidden there.

    No state is added and none is terminal: an episode ends on an outcome marked terminated.
    Wrappers, the time limit among them, are not part of the model. `make_options` go to
    `gymnasium.make` along with an id.
    """
    return _model(_environment(env_or_id, make_options))


def read_gymnasium(env_id: str) -> LabelledMDP:
    """The same model under its own numbers, with a frozen lake's geometry for pictures."""
    env = _environment(env_id, {})
    mdp, layout = _model(env), None
    if isinstance(env, FrozenLakeEnv):
        layout = Grid(np.where(env.desc == b"F", FREE, env.desc), _LAKE_MOVES)
    return LabelledMDP.of(mdp, *_numbers(env), layout=layout)


def _environment(env_or_id: Any, make_options: dict[str, Any]) -> Any:
    if not isinstance(env_or_id, str):
        if make_options:
            raise ValueError("options for gymnasium.make need an id, not an environment")
        return env_or_id.unwrapped
    try:
        # An outdated id is an error below; the warning before it would say the same again.
        quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
        with quiet, gymnasium.make(env_or_id, **make_options) as env:
            return env.unwrapped
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"Gymnasium cannot make {env_or_id!r}: {error}") from None


def _model(env: Any) -> MDP:
    name = env.spec.id if env.spec else type(env).__name__
    if not hasattr(env, "P"):
        raise ValueError(f"{name} is not tabular: it has no table P, as FrozenLake and Taxi do")
    if getattr(env, "fickle_passenger", False):
        raise ValueError(f"{name}: fickle_passenger acts outside P, so P is not this environment")
    states, actions = _numbers(env)
    rows = [
        (state, action, *outcome)
        for state, row in _entries(env.P, states, f"{name}: P has a state")
        for action, outcomes in _entries(row, actions, f"{name}: P has an action")
        for outcome in outcomes
    ]
    if not rows:
        raise ValueError(f"{name}: the table P is empty")
    state, action, probability, next_state, reward, terminated = zip(*rows, strict=True)
    initial = getattr(env, "initial_state_distrib", None)
    if initial is None and not (acts := np.isin(states, state)).all():
        initial = acts / acts.sum()
    return MDP.from_edges(
        np.array(state) - states.start,
        np.array(action) - actions.start,
        np.array(next_state) - states.start,
        np.array(probability, dtype=float),
        outcome_reward=np.array(reward, dtype=float),
        terminated=np.array(terminated, dtype=bool),
        n_states=len(states),
        n_actions=len(actions),
        initial=initial,
    )


def _numbers(env: Any) -> tuple[range, range]:
    """The environment's own numbers for its states, and for its actions."""

    def numbers(space: Any) -> range:
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise ValueError(f"a tabular environment has Discrete spaces, not {space}")
        return range(space.start, space.start + space.n)

    return numbers(env.observation_space), numbers(env.action_space)


def _entries(table: Any, numbers: range, problem: str) -> Iterable[tuple[int, Any]]:
    """The entries of a dict by number, or of a list in the order of `numbers`, with each number."""
    entries = dict(table if isinstance(table, Mapping) else enumerate(table, numbers.start))
    for number in entries:
        if not numbers.start <= number < numbers.stop:
            raise ValueError(f"{problem} {number!r}, outside {numbers.start} to {numbers[-1]}")
    return sorted(entries.items())
