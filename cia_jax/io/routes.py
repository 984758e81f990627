"""Route choice on a network, from a list of links or a NetworkX graph."""

import re
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..model.labelled import LabelledMDP
from ..model.mdp import MDP
from ..model.names import listed, name_key, quoted
from ..model.network import Network
from .slots import assign_slots, link_labels

_SEEMS_A_COST = re.compile(r"length|distance|traveltime|^(len|dist|time|cost)$")


def route_model(
    nodes: np.ndarray,
    tail: np.ndarray,
    head: np.ndarray,
    attributes: Mapping[str, np.ndarray],
    cost: str | None,
    *,
    closed: np.ndarray,
    unusable: Mapping[str, str],
    through: np.ndarray | None = None,
    position: np.ndarray | None = None,
) -> LabelledMDP:
    """Each link is an action named after the node it leads to, and pays minus its `cost` attribute.

    A `closed` link keeps its place with probability 0, so that no later reward can open it.
    """
    attributes = {"link_constant": np.ones(len(tail)), **attributes}
    if cost is not None and cost not in attributes:
        absent = f"cost: {quoted(cost)} is not one of {listed(attributes, 12)}"
        raise ValueError(unusable.get(cost, absent))
    if closed.all():
        raise ValueError("every link is closed, since each has an infinite cost")
    label, names = link_labels(nodes, tail, head)
    action, slots = assign_slots(tail, label, len(nodes), share=False)

    def by_action(values: np.ndarray) -> np.ndarray:
        table = np.zeros(slots.shape)
        table[tail, action] = values
        return table

    acts = np.bincount(tail[~closed], minlength=len(nodes)) > 0
    mdp = MDP.from_edges(
        tail,
        action,
        head,
        1.0 - closed,
        reward=by_action(np.where(closed, -np.inf, 0 if cost is None else -attributes[cost])),
        n_states=len(nodes),
        initial=acts / acts.sum(),
    )
    through = np.ones(len(nodes), dtype=bool) if through is None else through
    return LabelledMDP(
        mdp,
        states=nodes,
        actions=names,
        slots=slots,
        features={name: by_action(values) for name, values in attributes.items()},
        unusable=unusable,
        layout=Network(tail, head, action, through, position),
    )


def from_networkx(graph: Any, *, goal: object = None, cost: str | None = "weight") -> LabelledMDP:
    """Route choice on a graph: each edge is an action that pays minus its `cost` attribute.

    If no edge has a `weight`, each costs its `length`, as in OSMnx's street graphs, or 1 if none
    has that either. With `cost=None`, each costs 0. An infinite cost closes an edge, and an
    undirected edge goes both ways.

    Attributes that are a number or a boolean on every edge become features, beside
    `link_constant`, which is 1; the model's `unusable` says why any other is not. The node
    attribute `pos`, or else `x` and `y`, places the nodes in pictures.
    """
    nodes = np.fromiter(graph, dtype=object)
    index = {node: number for number, node in enumerate(nodes)}
    edges = list(graph.to_directed(as_view=True).edges(data=True))
    if not edges:
        raise ValueError("the graph has no edges")
    tail, head = np.array([(index[u], index[v]) for u, v, _ in edges]).T
    names = list(dict.fromkeys(name for *_, data in edges for name in data))
    measure = _usual_cost(names) if cost in ("weight", None) else cost
    closed = np.array([_number(data.get(measure)) == np.inf for *_, data in edges])

    attributes, unusable = {}, {}
    for name in names:
        values = np.array([_number(data.get(name)) for *_, data in edges])
        values[closed & ~np.isfinite(values)] = 0
        if np.isfinite(values).all():
            attributes[str(name)] = values
        else:
            u, v, data = edges[np.isfinite(values).argmin()]
            found = f"{data[name]!r:.60}, not a finite number" if name in data else "missing"
            unusable[str(name)] = f"edge {quoted(u)} to {quoted(v)}: {quoted(name)} is {found}"
    hints = [name for name in attributes if _SEEMS_A_COST.search(name_key(name))]
    if cost == "weight" and measure == "link_constant" and hints:
        warnings.warn(
            f"no edge has a 'weight' or a 'length', so each costs 1; set cost to {listed(hints)} "
            "if that is meant, or to 'link_constant' to count edges",
            stacklevel=2,
        )
    model = route_model(
        nodes,
        tail,
        head,
        attributes,
        None if cost is None else str(measure),
        closed=closed,
        unusable=unusable,
        position=_positions(graph),
    )
    return model if goal is None else model.with_goal(goal)


def _usual_cost(names: list[Any]) -> Any:
    """Which of these attributes is an edge's cost, if the user does not say."""
    known = {name_key(name): name for name in names} | {name: name for name in names}
    return known.get("weight", known.get("length", "link_constant"))


def _positions(graph: Any) -> np.ndarray | None:
    nodes = [data for _, data in graph.nodes(data=True)]
    if all(data.get("pos") is not None for data in nodes):
        return np.array([data["pos"] for data in nodes], dtype=float)
    position = np.array([[_number(data.get(axis)) for axis in "xy"] for data in nodes])
    return position if np.isfinite(position).all() else None


def _number(value: object) -> float:
    """The value as a float, or NaN if it is neither a number nor a boolean."""
    return float(value) if isinstance(value, Real | np.bool_) else np.nan
