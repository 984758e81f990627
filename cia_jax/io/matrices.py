"""Models held as matrices: SciPy's, and the layouts of pymdptoolbox and QuantEcon."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from ..model.mdp import MDP
from ..model.memory import require_memory


def from_scipy(matrices: Any, reward: ArrayLike | None = None, **options: Any) -> MDP:
    """A model from one `[S, S]` matrix for each action, or one `[S·A, S]` matrix.

    Row `s·A + a` of the single matrix is action a in state s. `reward` is `[S, A]`, and `options`
    go to `MDP.from_edges`. Nothing is made dense.
    """
    if sparse.issparse(matrices):
        n_rows, n_states = matrices.shape
        if n_states == 0 or n_rows % n_states:
            raise ValueError(f"matrices: one matrix must be [S·A, S], not {matrices.shape}")
        row, next_state, probability = _entries(matrices)
        n_actions = n_rows // n_states
        state, action = np.divmod(row, n_actions)
    else:
        matrices = _in_order("matrices", matrices)
        state, action, next_state, probability = _entries_by_action(matrices)
        n_states, n_actions = np.shape(matrices[0])[0], len(matrices)
    shape = {"n_states": n_states, "n_actions": n_actions}
    return MDP.from_edges(state, action, next_state, probability, reward, **shape, **options)


def from_mdptoolbox(transitions: Any, reward: Any, **options: Any) -> MDP:
    """A model from pymdptoolbox's `P` and `R`.

    `P` is `[A, S, S]`, or A dense or sparse matrices in a sequence or in a dict by action. `R` is
    `[S]`, `[S, A]`, or laid out like `P` for rewards that belong to outcomes.
    """
    transitions, reward = _in_order("transitions", transitions), _in_order("reward", reward)
    state, action, next_state, probability = _entries_by_action(transitions)
    n_states, n_actions = np.shape(transitions[0])[0], len(transitions)
    if sparse.issparse(reward):
        reward = reward.toarray()
    elif getattr(reward, "ndim", None) == 2:
        reward = np.asarray(reward)  # A row of an `np.matrix` would pass for an action's matrix.
    if np.ndim(reward[0]) == 2:
        if [np.shape(matrix) for matrix in reward] != [(n_states, n_states)] * n_actions:
            raise ValueError(f"reward: expected {n_actions} matrices of {n_states} × {n_states}")
        options["outcome_reward"] = np.concatenate(
            [_pick(r, state[action == a], next_state[action == a]) for a, r in enumerate(reward)]
        )
        reward = None
    else:
        reward = np.asarray(reward, dtype=float)
        reward = reward[:, None] if reward.ndim == 1 else reward
    shape = {"n_states": n_states, "n_actions": n_actions}
    return MDP.from_edges(state, action, next_state, probability, reward, **shape, **options)


def from_quantecon(
    R: Any, Q: Any = None, s_indices: Any = None, a_indices: Any = None, **options: Any
) -> MDP:
    """A model from a `DiscreteDP`, or from its arrays in either form.

    The product form is `R [S, A]` and `Q [S, A, S]`. The form with state-action pairs is `R [L]`
    and `Q [L, S]`, dense or sparse, with both indices. Give `ddp.beta` to `solve` as `discount`.
    """
    if Q is None:
        if not hasattr(R, "Q"):
            raise ValueError("give a DiscreteDP, or both R and Q")
        R, Q, s_indices, a_indices = R.R, R.Q, R.s_indices, R.a_indices
    R = np.asarray(R, dtype=float)
    if R.ndim == 2:
        if np.shape(Q) != (*R.shape, len(R)):
            raise ValueError(f"Q must be {(*R.shape, len(R))} to match R, not {np.shape(Q)}")
        # QuantEcon lets an infeasible action's row hold anything.
        return MDP.from_dense(np.where(np.isneginf(R)[..., None], 0.0, Q), R, **options)
    if s_indices is None or a_indices is None:
        raise ValueError("R with one entry for each pair needs s_indices and a_indices")
    state, action = np.asarray(s_indices), np.asarray(a_indices)
    if np.ndim(Q) != 2 or not R.shape == state.shape == action.shape == np.shape(Q)[:1]:
        raise ValueError("R, s_indices, a_indices and the rows of Q must be equally many")
    n_states, n_actions = np.shape(Q)[1], int(action.max()) + 1
    if min(state.min(), action.min()) < 0 or state.max() >= n_states:
        raise ValueError(f"s_indices must be from 0 to {n_states - 1}, and a_indices from 0")
    require_memory(n_states * n_actions * 8, f"{n_states:,} states × {n_actions:,} actions")
    reward = np.zeros((n_states, n_actions))
    reward[state, action] = R
    pair, next_state, probability = _entries(Q)
    keep = ~np.isneginf(R[pair])
    edges = state[pair[keep]], action[pair[keep]], next_state[keep], probability[keep]
    return MDP.from_edges(*edges, reward, n_states=n_states, n_actions=n_actions, **options)


def _in_order(name: str, given: Any) -> Any:
    """A dict by action as a list, whatever the order of its keys. Anything else stays as it is."""
    if not isinstance(given, Mapping):
        return given
    if set(given) != set(range(len(given))):
        raise ValueError(f"{name}: a dict's keys must be the actions 0 to {len(given) - 1}")
    return [given[action] for action in range(len(given))]


def _entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    entries = sparse.coo_array(matrix if sparse.issparse(matrix) else np.asarray(matrix))
    return entries.row, entries.col, entries.data


def _entries_by_action(matrices: Sequence[Any]) -> tuple[np.ndarray, ...]:
    shapes = [np.shape(matrix) for matrix in matrices]
    if not shapes:
        raise ValueError("transitions: expected one [S, S] matrix for each action, but got none")
    for action, shape in enumerate(shapes):
        if len(shape) != 2 or shape != (shapes[0][0],) * 2:
            raise ValueError(f"transitions: action {action}'s matrix is {shape}, not [S, S]")
    rows, columns, values = zip(*map(_entries, matrices), strict=True)
    actions = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    return np.concatenate(rows), actions, np.concatenate(columns), np.concatenate(values)


def _pick(matrix: Any, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    if not len(row):
        return np.zeros(0)
    matrix = sparse.csr_array(matrix) if sparse.issparse(matrix) else np.asarray(matrix)
    return np.asarray(matrix[row, column], dtype=float)
