"""The geometry of a network on which a state is a node and an action is a link out of it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Network:
    """Link e is action `action[e]` of state `tail[e]`, and leads to state `head[e]`."""

    tail: np.ndarray
    head: np.ndarray
    action: np.ndarray
    through: np.ndarray  # [S]: false for a zone, where a route may start or end but not pass.
    position: np.ndarray | None = None  # [S, 2]: x and y.
