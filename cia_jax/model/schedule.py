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
    terminal = np.asarray(mdp.terminal).reshape(-1, size).all(0)
    if mdp.schedule is not None and terminal[np.asarray(mdp.schedule.ends)].all():
        return mdp.schedule

    next_state, state = np.asarray(layout.next_state[0]), np.arange(size, dtype=np.int32)
    acting = _onward(mdp, layout) & ~terminal
    # Most models fail one of these quick tests: some state must lead nowhere, and none to itself.
    if acting.any((0, 1)).all() or (acting & (next_state == state)).any():
        return None
    tail, head = np.broadcast_to(state, acting.shape)[acting], next_state[acting]
    if (rank := graphs.topological_rank(tail, head, size)) is None:
        return None
    level = graphs.longest_paths(tail, head, rank)
    chunks, ends = checks.on_device((_chunks(level), terminal))
    return Schedule(chunks, ends, bool(level.max() < _SHALLOW))


def _onward(mdp: Any, layout: Layout) -> np.ndarray:
    """`[K, A, S]`: the outcomes after which an episode may go on, in some member of the batch."""
    onward = np.ones(mdp.n_outcomes, bool)
    if checks.is_known(mdp.probability):
        onward &= (np.asarray(mdp.probability) > 0).reshape(-1, len(onward)).any(0)
    if mdp.terminated is not None and checks.is_known(mdp.terminated):
        onward &= ~np.asarray(mdp.terminated).reshape(-1, len(onward)).all(0)
    if layout.edge is None:
        return onward.reshape(layout.next_state[0].shape[::-1]).T
    edge = np.asarray(layout.edge[0])
    return (edge != PADDING) & onward[edge]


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
