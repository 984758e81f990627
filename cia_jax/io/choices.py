"""Demonstrations from a table with one row for each choice."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..learning.demonstrations import Demonstrations
from ..model.labelled import LabelledMDP
from ..model.names import listed, quoted
from .delimited import Schema, TableSource, read_table
from .table import Table

CHOICES = Schema(
    required=("state", "action"),
    optional=("episode", "step", "task", "weight"),
    labels=("state", "action", "episode", "task"),
)


class Choices(NamedTuple):
    """Task i of the demonstrations has the label `tasks[i]`; None without a task column."""

    demonstrations: Demonstrations
    tasks: np.ndarray | None


def read_choices(
    source: TableSource,
    model: LabelledMDP,
    *,
    horizon: int | None = None,
    tasks_are_goals: bool = False,
    columns: Mapping[str, str | None] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Choices:
    """Read `state, action` and, if present, `episode, step, task, weight`, in the model's labels.

    Args:
        source: a CSV, TSV or JSON file, or a data frame.
        model: the model in which the choices were made.
        horizon: if given, steps are checked against it. They count from 0.
        tasks_are_goals: check that each task names a state, for `model.with_tasks`.
        columns, decimal, encoding: as for `read_transitions`.
    """
    table = read_table(source, CHOICES, columns, decimal, encoding)
    return choices_in(table, model, horizon, tasks_are_goals)


def choices_in(
    table: Table, model: LabelledMDP, horizon: int | None, tasks_are_goals: bool
) -> Choices:
    """One demonstration for each row of the table, in order."""
    state = table.states("state", model)
    ended = np.asarray(model.mdp.terminal)
    if ended.ndim == 1:
        table.require(~ended[state], "state", "ends the episode, so nothing is chosen there")
    task, tasks = table.labels("task") if "task" in table else (None, None)
    if tasks_are_goals and task is not None:
        goal = table.states("task", model, "; a task is read as a goal")
        table.require(state != goal, "state", "is this row's goal, so nothing is chosen there")
    action = actions_in(table, state, model)
    if (reward := np.asarray(model.mdp.reward)).ndim == 2:
        allowed = np.broadcast_to(reward > -np.inf, model.slots.shape)
        table.require(allowed[state, action], "action", "is forbidden there by a reward of -inf")
    demonstrations = Demonstrations(
        state,
        action,
        episode=table.labels("episode").codes if "episode" in table else None,
        step=steps_in(table, horizon),
        task=task,
        weight=table.amounts("weight") if "weight" in table else None,
    )
    return Choices(demonstrations, tasks)


def actions_in(table: Table, state: np.ndarray, model: LabelledMDP) -> np.ndarray:
    """The action that each row names, among those of its state."""
    codes, labels = table.labels("action")
    label = model.find_actions(labels)[codes]
    owner, column = np.nonzero(model.slots >= 0)
    offered = pd.Index(owner * len(model.actions) + model.slots[owner, column])
    found = np.where(label < 0, -1, offered.get_indexer(state * len(model.actions) + label))
    if (found < 0).any():
        row = int(found.argmin())
        there = model.slots[state[row]]
        table.fail(
            row,
            "action",
            f"is not an action of state {quoted(model.states[state[row]])}, "
            f"which has {listed(model.actions[there[there >= 0]])}",
        )
    return column[found]


def steps_in(table: Table, horizon: int | None) -> np.ndarray | None:
    """Each row's step, if there is such a column."""
    if "step" not in table:
        if horizon is not None and horizon > 1:
            raise ValueError(f"{table.name}: with a horizon, choices need a column 'step'")
        return None
    step = table.numbers("step")
    whole = (step >= 0) & (step < 2**31) & (step == np.floor(step))
    table.require(whole, "step", "is not a step: 0, 1, 2 and so on")
    if horizon is not None:
        table.require(step < horizon, "step", f"is past a horizon of {horizon}; steps count from 0")
    return step.astype(int)
