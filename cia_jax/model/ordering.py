"""Numbering the states so that every transition joins two with nearby numbers."""

import numpy as np

from .layout import PADDING
from .mdp import MDP

_WIDEST = 640
_MOST_LEVELS = 4000


def blocks_of_neighbours(mdp: MDP) -> np.ndarray | None:
    """`[blocks, width]` of states, padded with S, such that an episode moves at most one block.

    None if the model has no narrow band. Its tables, and where episodes end, must be concrete.
    """
    state, next_state = _links(mdp)
    n_states = mdp.n_states
    ends = np.concatenate([state, next_state]), np.concatenate([next_state, state])
    neighbours = ends[1][np.argsort(ends[0], kind="stable")]
    degree = np.bincount(ends[0], minlength=n_states)
    first = np.cumsum(degree) - degree

    def breadth_first(root: int) -> np.ndarray | None:
        """Cuthill and McKee's order: level by level, each in the order of its parents."""
        seen, levels, front = degree == 0, [np.flatnonzero(degree == 0)], np.array([root])
        while len(levels) < _MOST_LEVELS and len(front) <= _WIDEST:
            front = front[~seen[front]]
            if not len(front):
                if seen.all():
                    return np.concatenate(levels)
                front = np.array([seen.argmin()])
            seen[front] = True
            levels.append(front)
            sizes = degree[front]
            slots = np.repeat(first[front] - (np.cumsum(sizes) - sizes), sizes)
            found = neighbours[slots + np.arange(len(slots))]
            found = found[~seen[found]]
            front = found[np.sort(np.unique(found, return_index=True)[1])]
        return None

    # Levels are narrowest from a far corner, and each search ends in one.
    best, width, root = None, _WIDEST + 1, 0
    for _ in range(4):
        if (order := breadth_first(root)) is None:
            break
        position, root = np.argsort(order), int(order[-1])
        if (band := np.abs(position[state] - position[next_state]).max(initial=1)) < width:
            best, width = order, band
    if best is None:
        return None
    width = -(-width // 16) * 16
    return (
        np.pad(best, (0, -n_states % width), constant_values=n_states)
        .reshape(-1, width)
        .astype(np.int32)
    )


def _links(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of each outcome that goes on from one state that is not terminal to another."""
    layout = mdp.layout
    assert layout is not None
    terminal, pairs = np.asarray(mdp.terminal), []
    ends = np.zeros(mdp.n_outcomes, bool) if mdp.terminated is None else np.asarray(mdp.terminated)
    for i, block in enumerate(map(np.asarray, layout.next_state)):
        owner = (
            np.arange(mdp.n_states)
            if layout.pair is None
            else np.asarray(layout.pair[i]) % mdp.n_states
        )
        if layout.edge is None:
            onward = ~ends.reshape(block.shape[::-1]).T
        else:
            edge = np.asarray(layout.edge[i])
            onward = (edge != PADDING) & ~ends[edge]
        onward &= ~terminal[block] & ~terminal[owner] & (block != owner)
        pairs.append(np.stack([np.broadcast_to(owner, block.shape)[onward], block[onward]]))
    state, next_state = np.concatenate(pairs, axis=1)
    return state, next_state
