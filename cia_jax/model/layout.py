"""Index tables for sparse models, built once on the host.

Both directions are tabulated, successors and predecessors, so every pass only gathers. A scatter
is slow on a CPU and not repeatable on a GPU.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.records import record
from .checks import on_device

PADDING = -1


@record
class Predecessors:
    """The outcomes that lead into each state, in blocks of states with similar counts."""

    slot: list[Array]
    """Each `[width, states]`: the outcome's place in the flattened successor blocks, or −1."""
    pair: list[Array]
    """Each `[width, states]`: the outcome's `action · S + state`."""
    place: Array | None
    """`[S]`: each state's place among the blocks. None when one block holds them in order."""


@record
class Layout:
    """The outcomes of each (state, action), in blocks of pairs with similar counts."""

    next_state: list[Array]
    """One block `[K, A, S]`, or several of shape `[width, 1, rows]` when counts differ widely."""
    edge: list[Array] | None
    """The same shapes: each outcome's row in an edge list, or −1. None for a successor table."""
    pair: list[Array] | None
    """Each `[1, rows]`: a row's `action · S + state`. None with one block."""
    place: Array | None
    """`[A, S]`: each pair's place among the blocks' rows. None with one block."""
    predecessors: Predecessors
    rows: Array | None = None
    """`[2, E]`: an edge list's `action · S + state` and next state, in the order given."""


def from_table(next_state: np.ndarray) -> Layout:
    """The layout of a successor table `[S, A, K]`."""
    block: Any = np.array(next_state.T, np.int32, order="C")
    slots, place = _group(block.ravel(), len(next_state))
    predecessors = Predecessors(slots, [slot % block[0].size for slot in slots], place)
    return on_device(Layout([block], None, None, None, predecessors))


def from_edges(pair: np.ndarray, next_state: np.ndarray, n_states: int, n_actions: int) -> Layout:
    """The layout of an edge list, whose `pair` is `action · n_states + state`."""
    edge, place = _group(pair, n_states * n_actions)
    owner = None
    if place is None:
        edge = [edge[0].reshape(-1, n_actions, n_states)]
    else:
        edge, place = [block[:, None] for block in edge], place.reshape(n_actions, n_states)
        owner = [pair[block[0]].astype(np.int32) for block in edge]
    blocks = [next_state[block].astype(np.int32) for block in edge]
    listed = np.concatenate([block.ravel() for block in edge])
    slot_of_edge = np.empty(len(pair), np.int32)
    slot_of_edge[listed[listed != PADDING]] = np.flatnonzero(listed != PADDING)
    incoming, order = _group(next_state, n_states)
    slots = [np.where(block == PADDING, block, slot_of_edge[block]) for block in incoming]
    predecessors = Predecessors(slots, [pair[block] for block in incoming], order)
    rows: Any = np.array([pair, next_state], np.int32)
    return on_device(Layout(blocks, edge, owner, place, predecessors, rows))


def of_pairs(layout: Layout, place: Array) -> tuple[Layout, list[Array]]:
    """A ragged layout for the few pairs at `place` `[A, R]`, and the rows that each block keeps.

    Shapes cannot depend on which pairs these are. So a block keeps a row for each of them, or all
    of its own if those are fewer: a hub is then worked out once, and widens nothing. Such a
    row belongs to the first copy of its pair, as padding comes last, or to any if it is not chosen.
    """
    wanted, every = place.ravel(), jnp.arange(place.size, dtype=jnp.int32)
    sizes = [block.shape[-1] for block in layout.next_state]
    moved = jnp.full_like(wanted, sum(min(size, place.size) for size in sizes))
    kept, pairs, start, new_start = [], [], 0, 0
    for size in sizes:
        inside, row = (start <= wanted) & (wanted < start + size), wanted - start
        if size < place.size:
            owner = jnp.full(size, every[-1]).at[jnp.where(inside, row, size)].min(every)
            rows, spot = jnp.arange(size, dtype=jnp.int32), row
        else:
            owner, rows, spot = every, jnp.clip(row, 0, size - 1), every
        moved = jnp.where(inside, new_start + spot, moved)
        kept.append(rows)
        pairs.append(owner[None])
        start, new_start = start + size, new_start + len(rows)
    blocks = [block[..., rows] for block, rows in zip(layout.next_state, kept, strict=True)]
    return Layout(blocks, None, pairs, moved.reshape(place.shape), layout.predecessors), kept


def _group(owner: np.ndarray, n_owners: int) -> tuple[list[Any], Any]:
    """Lists each owner's entries as one column of a padded block.

    One block is quickest, and is used while padding costs less than sorting results back would.
    Otherwise owners are grouped by count, so that a wide one pads only its like. Returns the
    blocks and each owner's column among them; owners with no entry point one past the end.
    """
    counts = np.bincount(owner, minlength=n_owners)
    order = np.argsort(owner, kind="stable").astype(np.int32)
    starts = np.cumsum(counts) - counts

    def block(owners: np.ndarray | slice) -> np.ndarray:
        sizes, first = counts[owners], starts[owners]
        table = np.full((sizes.max(), len(sizes)), PADDING, np.int32)
        # Filled in slabs, so that the temporary indices stay small for millions of states.
        slab = max(1, 2**22 // len(sizes))
        for top in range(0, len(table), slab):
            depth = np.arange(top, min(top + slab, len(table)))[:, None]
            entries = order.take(first + depth, mode="clip")
            np.copyto(table[top : top + slab], entries, where=depth < sizes)
        return table

    if counts.max() * n_owners <= max(2 * len(owner) + 2 * n_owners, 2**12):
        return [block(slice(None))], None
    rank = np.where(counts > 0, np.ceil(np.log2(np.maximum(counts, 2))), 0)
    groups = [np.flatnonzero(rank == r) for r in np.unique(rank[counts > 0])]
    listed = np.concatenate(groups)
    place = np.full(n_owners, len(listed), np.int32)
    place[listed] = np.arange(len(listed))
    return [block(owners) for owners in groups], place
