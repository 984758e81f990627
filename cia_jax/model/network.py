"""The geometry of a network on which a state is a node and an action is a link out of it."""

from dataclasses import dataclass

import numpy as np

from ..numerics import graphs


@dataclass(frozen=True, eq=False)
class Network:
    """Link e is action `action[e]` of state `tail[e]`, and leads to state `head[e]`."""

    tail: np.ndarray
    head: np.ndarray
    action: np.ndarray
    through: np.ndarray  # [S]: false for a zone, where a route may start or end but not pass.
    position: np.ndarray | None = None  # [S, 2]: x and y.

    def open_links(self, goal: np.ndarray) -> np.ndarray:
        """`[..., E]`: false for the links into a zone that is not a `goal`, `[..., S]`."""
        return (self.through | goal)[..., self.head]

    def reaching(self, goal: np.ndarray) -> np.ndarray:
        """`[S]`: true for the nodes with a route to some `goal` node."""
        usable = self.open_links(goal)
        ends = self.tail[usable], self.head[usable]
        return graphs.reaching(*ends, len(self.through), np.flatnonzero(goal))
