"""The order in which one pass can back up a model that has no cycle."""

from typing import Any

import numpy as np
from jax import Array

from ..numerics import graphs
from ..numerics.records import record, static
from . import checks
from .layout import PADDING, Layout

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
    ends: Array
    """`[S]`: the states that must be terminal for that to hold."""
    shallow: bool = static()
    """Whether episodes are so short that rounding cannot build up along them."""


def schedule_of(mdp: Any) -> Schedule | None:
    """None if the model has a cycle, or is not known to have none."""
    layout, size = mdp.layout, mdp.n_states
    if layout is None or layout.place is not None or size < _LEAST_STATES:
        return None
    if not checks.is_known((layout, mdp.terminal)):
        return None
    terminal = _in_all(mdp.terminal, size)
    if mdp.schedule is not None and terminal[np.asarray(mdp.schedule.ends)].all():
        return mdp.schedule

    # The tables alone come first, so that models that differ only in numbers compile alike.
    acting = _by_slot(layout, ~_in_all(mdp.terminated, mdp.n_outcomes)) & ~terminal
    level = _levels(layout, acting)
    if level is None and checks.is_known(mdp.probability):
        never = _in_all(np.asarray(mdp.probability) == 0, mdp.n_outcomes)
        level = _levels(layout, acting & _by_slot(layout, ~never)) if never.any() else None
    if level is None:
        return None
    chunks, ends = checks.on_device((_chunks(level), terminal))
    return Schedule(chunks, ends, bool(level.max() < _SHALLOW))


def _in_all(flags: Any, size: int) -> np.ndarray:
    """The flags that are known to be set in every member of the batch."""
    if flags is None or not checks.is_known(flags):
        return np.zeros(size, bool)
    return np.asarray(flags).reshape(-1, size).all(0)


def _by_slot(layout: Layout, flags: np.ndarray) -> np.ndarray:
    """`[K, A, S]`, from one flag an outcome in the order of the model's constructor."""
    if layout.edge is None:
        return flags.reshape(layout.next_state[0].shape[::-1]).T
    edge = np.asarray(layout.edge[0])
    return (edge != PADDING) & flags[edge]


def _levels(layout: Layout, acting: np.ndarray) -> np.ndarray | None:
    """The most steps from each state along the flagged outcomes, or None if they hold a cycle."""
    next_state = np.asarray(layout.next_state[0])
    state = np.arange(next_state.shape[-1], dtype=np.int32)
    # Most models fail one of these quick tests: some state must lead nowhere, and none to itself.
    if acting.any((0, 1)).all() or (acting & (next_state == state)).any():
        return None
    tail, head = np.broadcast_to(state, acting.shape)[acting], next_state[acting]
    rank = graphs.topological_rank(tail, head, len(state))
    return None if rank is None else graphs.longest_paths(tail, head, rank)


def _chunks(level: np.ndarray) -> np.ndarray:
    """Cuts each level into chunks of the one width that makes a pass quickest."""
    counts = np.bincount(level)
    widths = np.unique(-(-counts.max() // np.geomspace(1, counts.max(), 40).astype(int)))
    width = min(widths, key=lambda w: (-(-counts // w)).sum() * (w + _CHUNK_OVERHEAD))
    padding = -counts % width
    order = np.argsort(level, kind="stable")
    places = np.arange(len(level)) + (np.cumsum(padding) - padding)[level[order]]
    table = np.full(len(level) + padding.sum(), len(level), np.int32)
    table[places] = order
    return table.reshape(-1, width)
