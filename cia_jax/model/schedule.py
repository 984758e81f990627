"""The order in which one pass can back up a model that has no cycle."""

from typing import Any

import numpy as np
from jax import Array

from ..numerics import graphs
from ..numerics.records import record, static
from . import checks

# A smaller model is solved as quickly by other means, and its shape alone decides what compiles.
_LEAST_STATES = 161
# A pass spends as long on starting a chunk as on this many states.
_CHUNK_OVERHEAD = 48
_SHALLOW = 128


@record
class Schedule:
    """States in chunks, each of which leads only to earlier chunks."""

    chunks: Array
    """`[chunks, width]`, padded with S."""
    first_rows: Array | None
    """`[chunks]`, if states are numbered by level: but for padding, each counts up from it."""
    ends: Array
    """`[S]`: the states that must be terminal for that to hold."""
    shallow: bool = static()
    """Whether episodes are so short that rounding cannot build up along them."""


def schedule_of(mdp: Any) -> Schedule | None:
    """None if the model has a cycle, or is not known to have none."""
    layout, size = mdp.layout, mdp.n_states
    if not mdp.storage.gathers or size < _LEAST_STATES:
        return None
    if not checks.is_known((layout, mdp.terminal)):
        return None
    terminal = _in_all(mdp.terminal, size)
    if mdp.schedule is not None and terminal[np.asarray(mdp.schedule.ends)].all():
        return mdp.schedule

    # The tables alone come first, so that models that differ only in numbers compile alike.
    state, _, next_state = mdp.outcomes()
    acting = ~_in_all(mdp.terminated, mdp.n_outcomes) & ~terminal[state]
    level = _levels(state, next_state, acting, size)
    if level is None and checks.is_known(mdp.probability):
        never = _in_all(np.asarray(mdp.probability) == 0, mdp.n_outcomes)
        level = _levels(state, next_state, acting & ~never, size) if never.any() else None
    if level is None:
        return None
    chunks, first_rows, ends = checks.on_device((*_chunks(level), terminal))
    return Schedule(chunks, first_rows, ends, bool(level.max() < _SHALLOW))


def _in_all(flags: Any, size: int) -> np.ndarray:
    """The flags that are known to be set in every member of the batch."""
    if flags is None or not checks.is_known(flags):
        return np.zeros(size, bool)
    return np.asarray(flags).reshape(-1, size).all(0)


def _levels(
    state: np.ndarray, next_state: np.ndarray, acting: np.ndarray, size: int
) -> np.ndarray | None:
    """The most steps from each state along the flagged outcomes, or None if they hold a cycle."""
    # Most models fail one of these quick tests: no state may lead to itself, and some nowhere.
    if (acting & (next_state == state)).any():
        return None
    tail, head = state[acting], next_state[acting]
    if np.bincount(tail, minlength=size).all():
        return None
    rank = graphs.topological_rank(tail, head, size)
    return None if rank is None else graphs.longest_paths(tail, head, rank)


def _chunks(level: np.ndarray) -> tuple[Any, Any]:
    """Cuts each level into chunks of the one width that makes a pass quickest."""
    counts = np.bincount(level)
    widths = np.unique(-(-counts.max() // np.geomspace(1, counts.max(), 40).astype(int)))
    width = min(widths, key=lambda w: (-(-counts // w)).sum() * (w + _CHUNK_OVERHEAD))
    padding = -counts % width
    order = np.argsort(level, kind="stable")
    places = np.arange(len(level)) + (np.cumsum(padding) - padding)[level[order]]
    table = np.full(len(level) + padding.sum(), len(level), np.int32)
    table[places] = order
    table, size = table.reshape(-1, width), len(level)
    if not ((np.diff(table) == 1) | (table[:, 1:] == size)).all():
        return table, None
    first = np.minimum(table[:, 0], size - width)
    rows = first[:, None] + np.arange(width, dtype=np.int32)
    inside = (table[:, :1] <= rows) & (rows < (table[:, 0] + (table < size).sum(1))[:, None])
    return np.where(inside, rows, size).astype(np.int32), first
