"""Give each action a label, and a column of the `[S, A]` tables."""

import numpy as np
import pandas as pd

from ..model.memory import require_memory
from .table import Coded

# Up to this many action labels keep one column each, however few states offer them.
_SHARED_LABELS = 16


def link_labels(nodes: np.ndarray, tail: np.ndarray, head: np.ndarray) -> Coded:
    """Name each link after the node it leads to. A second link between two nodes is `5 #2`."""
    copy = pd.Series(head).groupby([tail, head]).cumcount().to_numpy()
    codes, keys = pd.factorize(copy * len(nodes) + head)
    names = (
        f"{nodes[node]} #{k + 1}" if k else nodes[node]
        for k, node in zip(*np.divmod(keys, len(nodes)), strict=True)
    )
    return Coded(codes, np.fromiter(names, dtype=object))


def assign_slots(
    state: np.ndarray, action: np.ndarray, n_states: int, *, share: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's column, and the `[S, A]` table of the action in each column, or −1.

    Where actions are named after their destinations, a column for every label would need S × S
    entries. Each state's actions are then packed to the left instead.
    """
    n_labels = int(action.max()) + 1
    pair, keys = pd.factorize(state.astype(np.int64) * n_labels + action)
    owner, label = np.divmod(keys, n_labels)
    widest = int(np.bincount(owner).max())
    if share and n_labels <= max(_SHARED_LABELS, 2 * widest):
        column, width = label, n_labels
    else:
        column, width = pd.Series(owner).groupby(owner, sort=False).cumcount().to_numpy(), widest
    require_memory(n_states * width * 8, f"a table of {n_states:,} states × {width:,} actions")
    slots = np.full((n_states, width), -1, dtype=np.int32)
    slots[owner, column] = label
    return column[pair], slots
