"""Flows on a road network."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, PowerNorm

from .. import occupancy
from ..model.labelled import LabelledMDP
from ..model.network import Network
from .axes import Panels, literal, panels
from .members import members

if TYPE_CHECKING:
    from .. import Plan

PANEL_SIZE = 4.4, 5.4
_MOST_NAMED = 60
_COLORS = LinearSegmentedColormap.from_list("flow", ["#fdd49e", "#ef6548", "#7f0000"])


def flows(plan: "Plan", model: LabelledMDP, *, axes: Axes | Panels | None = None) -> np.ndarray:
    """How often an episode takes each link, one panel for each member of the batch.

    Traffic keeps to the right, and a goal is gold. Nodes with no position lie on a circle.
    """
    if not isinstance(network := model.layout, Network):
        raise ValueError("flows need a model from read_tntp or from_networkx")
    visits = np.asarray(occupancy(plan).state_action)
    visits = visits if plan.horizon is None else visits.sum(axis=-3)
    flow = visits[..., network.tail, network.action].reshape(-1, len(network.tail))

    position = _positions(network)
    links = _keep_right(position[network.tail], position[network.head], np.ptp(position, 0).max())
    busiest = float(np.nan_to_num(flow).max()) or 1.0
    named = len(position) <= _MOST_NAMED
    # In a large network most links carry a small share, which the square root keeps visible.
    norm = PowerNorm(1 if named else 0.5, 0, busiest)
    drawn = panels(axes, len(flow), PANEL_SIZE)
    for ax, member, amount in zip(drawn, members(plan, 0), flow, strict=True):
        ax.add_collection(LineCollection(list(links), colors="#d0d0d0", linewidths=0.6))
        used = np.argsort(amount)[np.sort(amount) > 0.002 * busiest]
        widths = 0.6 + 4.5 * norm(amount[used])
        lines = LineCollection(list(links[used]), cmap=_COLORS, norm=norm, linewidths=widths)
        lines.set_array(amount[used])
        ax.add_collection(lines)
        goal = member.terminal
        ax.scatter(
            *position[goal].T, s=240 if named else 40, c="gold", edgecolors="black", zorder=3
        )
        if named:
            ax.scatter(*position[~goal].T, s=150, c="white", edgecolors="grey", zorder=3)
            for (x, y), name in zip(position, model.states, strict=True):
                ax.text(x, y, literal(name), ha="center", va="center", fontsize=7, zorder=4)
        ax.set(aspect="equal", title=member.title)
        ax.autoscale_view()
        ax.set_axis_off()
    drawn[0].figure.colorbar(lines, ax=list(drawn), shrink=0.7, label="expected uses of the link")
    return drawn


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
