"""Route choice on a network, from a list of links or a NetworkX graph."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..model.labelled import LabelledMDP
from ..model.mdp import MDP
from ..model.names import quoted
from ..model.network import Network
from .slots import assign_slots


def route_model(
    nodes: np.ndarray,
    tail: np.ndarray,
    head: np.ndarray,
    attributes: Mapping[str, np.ndarray],
    cost: np.ndarray,
    *,
    through: np.ndarray | None = None,
    position: np.ndarray | None = None,
) -> LabelledMDP:
    """Each link is an action named after the node it leads to, and pays minus its `cost`."""
    # A second link between the same two nodes is "5 #2".
    copy = pd.Series(head).groupby([tail, head]).cumcount().to_numpy()
    label, keys = pd.factorize(copy * len(nodes) + head)
    names = (
        f"{nodes[node]} #{k + 1}" if k else nodes[node]
        for k, node in zip(*np.divmod(keys, len(nodes)), strict=True)
    )
    action, slots = assign_slots(tail, label, len(nodes), share=False)

    def by_action(values: np.ndarray) -> np.ndarray:
        table = np.zeros(slots.shape)
        table[tail, action] = values
        return table

    acts = (slots >= 0).any(axis=1)
    mdp = MDP.from_edges(
        tail, action, head, reward=by_action(-cost), n_states=len(nodes), initial=acts / acts.sum()
    )
    through = np.ones(len(nodes), dtype=bool) if through is None else through
    attributes = {"link_constant": np.ones(len(tail)), **attributes}
    return LabelledMDP(
        mdp,
        states=nodes,
        actions=np.fromiter(names, dtype=object),
        slots=slots,
        features={name: by_action(values) for name, values in attributes.items()},
        layout=Network(tail, head, action, through, position),
    )


def from_networkx(graph: Any, *, goal: object = None, cost: str | None = "weight") -> LabelledMDP:
    """Route choice on a graph: each edge is an action that pays minus its `cost` attribute.

    An undirected edge goes both ways. If no edge has a `weight`, each costs 1; with `cost=None`,
    each costs 0. Numeric attributes that every edge has become features, beside `link_constant`,
    which is 1. A node attribute `pos` places the nodes in pictures.
    """
    nodes = np.fromiter(graph, dtype=object)
    index = {node: number for number, node in enumerate(nodes)}
    edges = list(graph.to_directed(as_view=True).edges(data=True))
    if not edges:
        raise ValueError("the graph has no edges")
    tail, head = np.array([(index[u], index[v]) for u, v, _ in edges]).T
    attributes = {
        str(name): np.array([data[name] for *_, data in edges], dtype=float)
        for name in edges[0][2]
        if all(_is_finite(data.get(name)) for *_, data in edges)
    }
    if cost is None:
        costs = np.zeros(len(edges))
    elif cost in attributes:
        costs = attributes[cost]
    elif cost == "weight" and not any(cost in data for *_, data in edges):
        costs = np.ones(len(edges))
    else:
        u, v, data = next(edge for edge in edges if not _is_finite(edge[2].get(cost)))
        raise ValueError(
            f"edge {quoted(u)} to {quoted(v)}: {quoted(cost)} is {data.get(cost)!r}, "
            "not a finite number"
        )
    places = [place for _, place in graph.nodes(data="pos")]
    position = None if any(place is None for place in places) else np.array(places, dtype=float)
    model = route_model(nodes, tail, head, attributes, costs, position=position)
    return model if goal is None else model.with_goal(goal)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(float(value)))
