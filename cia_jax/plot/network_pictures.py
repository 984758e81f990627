"""Flows on a road network."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize, PowerNorm
from matplotlib.lines import Line2D

from .. import Flows, occupancy
from ..model.labelled import LabelledMDP
from ..model.names import canonical
from ..model.network import Network
from .axes import Panels, label_ticks, literal, panel, panels, tidy
from .members import members

if TYPE_CHECKING:
    from .. import Plan

PANEL_SIZE = 4.4, 5.4
_MOST_NAMED, _MOST_BARS = 60, 20
_COLORS = LinearSegmentedColormap.from_list("flow", ["#fdd49e", "#ef6548", "#7f0000"])
_CHANGES = LinearSegmentedColormap.from_list("change", ["#08519c", "#d9d9d9", "#b30000"])
_CLOSED: Any = {"color": "black", "linewidth": 1.2, "linestyle": (0, (2, 1.5))}


def flows(
    plan: "Plan | Flows", model: LabelledMDP | None = None, *, axes: Axes | Panels | None = None
) -> np.ndarray:
    """The trips on each link, from `assign`; or those of one episode, from a plan and its model.

    Traffic keeps to the right, a goal is gold and a closed link is dashed. Nodes with no position
    lie on a circle. A batch of plans has a panel for each member. For a model that is not from
    `read_tntp` or `from_networkx`, `assign`'s largest flows are drawn as bars.
    """
    if isinstance(plan, Flows):
        drawn = panels(axes, 1, PANEL_SIZE)
        _assigned(drawn[0], plan, plan.links["flow"].to_numpy())
        return drawn
    if model is None or not isinstance(network := model.layout, Network):
        raise ValueError("the flows of a plan need its model, from read_tntp or from_networkx")
    visits = np.asarray(occupancy(plan).state_action)
    visits = visits if plan.horizon is None else visits.sum(axis=-3)
    flow = visits[..., network.tail, network.action].reshape(-1, len(network.tail))
    drawn = panels(axes, len(flow), PANEL_SIZE)
    for ax, member, amount in zip(drawn, members(plan, 0), flow, strict=True):
        lines = _map(ax, model, amount, np.nan_to_num(flow).max(), goal=member.terminal)
        ax.set_title(member.title)
    drawn[0].figure.colorbar(lines, ax=list(drawn), shrink=0.7, label="expected uses of the link")
    return drawn


def flow_change(before: Flows, after: Flows, *, ax: Axes | None = None) -> Axes:
    """How the trips on each link differ between two results of `assign`: red for more.

    Links are matched by their labels, so one of the models may have links that the other lacks.
    """
    old, new = before.links, after.links
    both = pd.concat([old, new])[["state", "action", "next_state"]].map(canonical)
    link = both.groupby(list(both), sort=False).ngroup().to_numpy()
    change = np.bincount(link, np.r_[-old["flow"], new["flow"]])
    ax = panel(ax, PANEL_SIZE)
    for shown, own in (after, link[len(old) :]), (before, link[: len(old)]):
        if len(np.unique(own)) == len(change):
            _assigned(ax, shown, change[own], signed=True)
            return ax
    raise ValueError(
        "each model has links that the other lacks: keep those that go, and close them"
    )


def _assigned(ax: Axes, result: Flows, amount: np.ndarray, signed: bool = False) -> None:
    """An amount for each row of `result.links`, on a map if the model has one."""
    label = "change in trips" if signed else "trips"
    if isinstance(result.model.layout, Network):
        lines = _map(ax, result.model, amount, abs(amount).max(), signed)
        ax.figure.colorbar(lines, ax=ax, shrink=0.7, label=label)
        return
    rows = np.argsort(-abs(amount), kind="stable")[:_MOST_BARS]
    colors = _CHANGES(1.0 * (amount[rows] > 0)) if signed else _COLORS(0.5)
    ax.barh(range(len(rows)), amount[rows], color=colors)
    label_ticks(
        ax.yaxis, [f"{x.state} → {x.next_state}" for x in result.links.iloc[rows].itertuples()]
    )
    ax.set(
        xlabel=label,
        ylim=(len(rows) - 0.5, -0.5),
        title=f"The {len(rows)} largest of {len(amount):,}" if len(rows) < len(amount) else "",
    )
    tidy(ax)


def _map(
    ax: Axes,
    model: LabelledMDP,
    amount: np.ndarray,
    most: Any,
    signed: bool = False,
    goal: Any = None,
) -> LineCollection:
    """Each link in a colour and a width for its amount. It returns those that have one."""
    network: Any = model.layout
    position, most = _positions(network), float(most) or 1.0
    links = _keep_right(position[network.tail], position[network.head], np.ptp(position, 0).max())
    named = len(position) <= _MOST_NAMED
    # In a large network most links carry a small share, which the square root keeps visible.
    size = PowerNorm(1 if named else 0.5, 0, most)
    colors: Any = (
        {"cmap": _CHANGES, "norm": Normalize(-most, most)}
        if signed
        else {"cmap": _COLORS, "norm": size}
    )
    ax.add_collection(LineCollection(list(links), colors="#d0d0d0", linewidths=0.6))
    used = np.argsort(abs(amount))[np.sort(abs(amount)) > 0.002 * most]
    lines = LineCollection(
        list(links[used]), linewidths=0.6 + 4.5 * size(abs(amount[used])), **colors
    )
    lines.set_array(amount[used])
    ax.add_collection(lines)
    if (closed := np.asarray(model.mdp.probability)[: len(links)] == 0).any():
        ax.add_collection(LineCollection(list(links[closed]), **_CLOSED))
        ax.legend(
            [Line2D([], [], **_CLOSED)],
            ["closed"],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            frameon=False,
        )
    (x, y), goal = position.T, np.zeros(len(position), bool) if goal is None else goal
    ax.scatter(x[goal], y[goal], s=240 if named else 40, c="gold", edgecolors="black", zorder=3)
    if named:
        ax.scatter(x[~goal], y[~goal], s=150, c="white", edgecolors="grey", zorder=3)
        for i, name in enumerate(model.states):
            ax.text(x[i], y[i], literal(name), ha="center", va="center", fontsize=7, zorder=4)
    ax.set(aspect="equal")
    ax.autoscale_view()
    ax.set_axis_off()
    return lines


def _positions(network: Network) -> np.ndarray:
    if network.position is not None:
        return network.position[:, :2]
    angle = np.linspace(0, 2 * np.pi, len(network.through), endpoint=False)
    return np.stack([np.sin(angle), np.cos(angle)], axis=1)


def _keep_right(start: np.ndarray, end: np.ndarray, extent: float) -> np.ndarray:
    """`[E, 2, 2]` segments, moved aside so that a road's two directions do not cover each other."""
    along = end - start
    length = np.linalg.norm(along, axis=1, keepdims=True)
    right = along[:, ::-1] * [1, -1] / np.where(length > 0, length, 1)
    shift = min(0.006 * extent, 0.06 * float(np.median(length))) * right
    return np.stack([start + shift, end + shift], axis=1)
