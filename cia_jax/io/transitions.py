"""A model from a table with one row for each outcome."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..model.checks import ROW_TOLERANCE
from ..model.labelled import LabelledMDP
from ..model.mdp import MDP
from ..model.names import canonical, listed, name_key, quoted
from .delimited import MissingColumns, Schema, TableSource, read_table
from .slots import assign_slots, link_labels
from .spelling import misspelt, resembles
from .table import Coded, Table, merge_labels

TRANSITIONS = Schema(
    required=("state", "action", "next_state"),
    optional=("probability", "reward", "terminated"),
    labels=("state", "action", "next_state"),
)
_LINKS = replace(
    TRANSITIONS, required=("state", "next_state"), optional=("action", *TRANSITIONS.optional)
)
_INTEGER = re.compile(r"-?\d{1,18}")
_NUMERIC = re.compile(r"\s*[-+−]?\d[\d.,\s]*%?")


def read_transitions(
    source: TableSource,
    *,
    goal: object = None,
    columns: Mapping[str, str | None] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> LabelledMDP:
    """Read `state, action, next_state` and, if present, `probability, reward, terminated`.

    Further numeric columns become features. Like the reward, each belongs to its row's outcome.
    A table with no `action` is a list of links: each row is an action, named after its next state.

    Args:
        source: a CSV, TSV or JSON file, or a data frame.
        goal: the label of a state in which episodes end, or a list of them.
        columns: other names for those columns, such as `{"state": "From"}`. None ignores one.
        decimal: "." or ",", needed only where the file leaves it open.
        encoding: the file's text encoding.
    """
    table = _read(source, dict(columns or {}), decimal, encoding)
    (state, next_state), states = _number(table.labels("state"), table.labels("next_state"))
    if "action" in table:
        (action_label,), actions = _number(table.labels("action"))
    else:
        action_label, actions = link_labels(states, state, next_state)
    action, slots = assign_slots(state, action_label, len(states), share="action" in table)
    pairs = _Pairs(state, action, slots.shape)
    probability = _probability(table, pairs)
    terminated = table.flags("terminated") if "terminated" in table else np.zeros(len(state), bool)

    # A state with no rows that only terminated outcomes enter is an end, not a dead end.
    acts = np.bincount(state, minlength=len(states)) > 0
    continues = ~terminated & (probability > 0)
    terminal = ~acts & (np.bincount(next_state[continues], minlength=len(states)) == 0)
    reward, outcome_reward = _rewards(table, pairs)
    mdp = MDP.from_edges(
        state,
        action,
        next_state,
        probability,
        reward,
        outcome_reward=outcome_reward,
        terminated=terminated if terminated.any() else None,
        n_states=len(states),
        n_actions=slots.shape[1],
        initial=acts / acts.sum(),
        terminal=terminal,
    )
    model = LabelledMDP(mdp, states, actions, slots, *_features(table, pairs, probability))
    if goals := (goal if isinstance(goal, list) else [] if goal is None else [goal]):
        model = model.with_goal(*goals)
    rowless = ~acts
    rowless[model.find_states(goals) if goals else []] = False
    _warn_of_states_without_rows(table, states, next_state, rowless, terminal)
    return model


def _read(
    source: TableSource, columns: dict[str, str | None], decimal: str | None, encoding: str
) -> Table:
    """The table with its actions or, if nothing suggests that it has any, as a list of links."""
    if columns.get("action", "action") is not None:
        try:
            return read_table(source, TRANSITIONS, columns, decimal, encoding)
        except MissingColumns as error:
            if error.missing != ["action"] or "action" in columns:
                raise
            names = [name_key(columns.get(role) or role) for role in _LINKS.required]
            keys = list(map(name_key, error.header))
            others = [title for title in error.header if title and name_key(title) not in names]
            if columns.get("probability", any(resembles(t, "probability") for t in others)):
                raise
            first, last = sorted(map(keys.index, names))
            if any(keys[first + 1 : last]) or any(resembles(t, "action") for t in others):
                advice = "If each row is an action of its own, map 'action' to None"
                raise ValueError(f"{error}. {advice}") from None
    table = read_table(source, _LINKS, columns | {"action": None}, decimal, encoding)
    if "probability" in table:
        raise ValueError(f"{table.name}: probabilities need a column 'action' to group the rows")
    return table


def _warn_of_states_without_rows(
    table: Table, states: np.ndarray, next_state: np.ndarray, rowless: np.ndarray, ends: np.ndarray
) -> None:
    """Point out the `rowless` states that look like a slip for another, or are not `ends`."""
    dead = rowless & ~ends
    if slips := misspelt(states, rowless, np.bincount(next_state, minlength=len(states))):
        wrong = np.isin(np.arange(len(states)), list(slips))
        row = int(wrong[next_state].argmax())
        first = next_state[row]
        others = states[[state for state in sorted(slips) if state != first]]
        warnings.warn(
            f"{table.place(row, 'next_state')}: {quoted(states[first])} is not "
            f"{quoted(states[slips[first]])} but {'a dead' if dead[first] else 'an'} end of its "
            "own; spell the two alike, or make it a goal if it is meant"
            + (f". Check {listed(others)} too" if len(others) else ""),
            stacklevel=3,
        )
        dead[first] = False
    if dead.any():
        warnings.warn(
            f"{table.place(int(dead[next_state].argmax()), 'next_state')}: no row starts from "
            f"{listed(states[dead])}, so plans avoid it as a dead end; if episodes end there, "
            "make it a goal or mark the row terminated",
            stacklevel=3,
        )


class _Pairs:
    """The rows grouped by state and action."""

    def __init__(self, state: np.ndarray, action: np.ndarray, shape: tuple[int, ...]) -> None:
        self.index, self.shape = state * shape[1] + action, shape

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.index, values, np.prod(self.shape)).reshape(self.shape)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return values.ravel()[self.index]

    def shared(self, values: np.ndarray) -> np.ndarray | None:
        """`[S, A]` if each action's outcomes agree, which saves a table in every backup."""
        table = np.zeros(self.shape)
        table.ravel()[self.index] = values
        return table if np.array_equal(self.by_row(table), values) else None


def _number(*columns: Coded) -> tuple[list[np.ndarray], np.ndarray]:
    """One numbering for these columns: in numerical order for integers, else as first seen."""
    merged, labels = merge_labels(np.concatenate([column.labels for column in columns]))
    if all(_INTEGER.fullmatch(canonical(label)) for label in labels):
        order = np.argsort(labels.astype(np.int64), kind="stable")
        merged, labels = np.argsort(order)[merged], labels[order]
    parts = np.split(merged, np.cumsum([len(column.labels) for column in columns])[:-1])
    return [part[column.codes] for part, column in zip(parts, columns, strict=True)], labels


def _probability(table: Table, pairs: _Pairs) -> np.ndarray:
    if "probability" not in table:
        probability = np.ones(len(table.rows))
        once = pairs.by_row(pairs.sum(probability)) == 1
        table.require(once, "action", "has several rows in this state, but no probability column")
        return probability
    probability = table.numbers("probability")
    in_range = (probability >= 0) & (probability <= 1 + ROW_TOLERANCE)
    table.require(in_range, "probability", "is not between 0 and 1")
    total = pairs.by_row(pairs.sum(probability))
    if (wrong := (abs(total - 1) > ROW_TOLERANCE) & (total != 0)).any():
        row = int(wrong.argmax())
        state, action = (quoted(table.columns[key][row]) for key in ("state", "action"))
        raise ValueError(
            f"{table.place(row, 'probability')}: the outcomes of action {action} in state {state} "
            f"sum to {total[row]:.6g}, not 1"
        )
    return probability / np.where(total == 0, 1, total)


def _rewards(table: Table, pairs: _Pairs) -> tuple[np.ndarray, np.ndarray | None]:
    if "reward" not in table:
        return np.zeros(pairs.shape), None
    reward = table.numbers("reward")
    table.require(reward < np.inf, "reward", "is infinite; only -inf, which forbids, is allowed")
    shared = pairs.shared(reward)
    return (np.zeros(pairs.shape), reward) if shared is None else (shared, None)


def _features(
    table: Table, pairs: _Pairs, probability: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], dict[str, str]]:
    features, outcome_features, unusable = {}, {}, {}
    for name in table.extra:
        try:
            values = table.finite(name)
        except ValueError as reason:
            # A column of notes is no error until somebody asks for it as a feature.
            unusable[name] = str(reason)
            if np.mean([bool(_NUMERIC.fullmatch(str(c))) for c in table.columns[name][:100]]) > 0.5:
                warnings.warn(f"{reason}. The column is not read as a feature", stacklevel=3)
            continue
        if (shared := pairs.shared(values)) is None:
            features[name], outcome_features[name] = pairs.sum(probability * values), values
        else:
            features[name] = shared
    return features, outcome_features, unusable
