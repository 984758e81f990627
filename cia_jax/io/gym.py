"""Gymnasium's tabular environments."""

import warnings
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
    return LabelledMDP.of(mdp, range(mdp.n_states), range(mdp.n_actions), layout=layout)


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
    n_states, n_actions = int(env.observation_space.n), int(env.action_space.n)
    rows = [
        (state, action, *outcome)
        for state in range(n_states)
        for action in range(n_actions)
        for outcome in env.P[state][action]
    ]
    state, action, probability, next_state, reward, terminated = zip(*rows, strict=True)
    return MDP.from_edges(
        np.array(state),
        np.array(action),
        np.array(next_state),
        np.array(probability, dtype=float),
        outcome_reward=np.array(reward, dtype=float),
        terminated=np.array(terminated, dtype=bool),
        n_states=n_states,
        n_actions=n_actions,
        initial=getattr(env, "initial_state_distrib", None),
    )
