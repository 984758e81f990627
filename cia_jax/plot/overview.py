"""The picture that suits a model's geometry."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..model.grid import Grid
from ..model.labelled import LabelledMDP
from ..model.network import Network
from . import grid_pictures, network_pictures, states
from .axes import Panels, panels

if TYPE_CHECKING:
    from .. import Plan


def plans(shown: Sequence["Plan"], model: LabelledMDP, *, axes: Panels | None = None) -> np.ndarray:
    """A row of panels for each plan: `grid_values`, `flows`, or `state_values` and `policy`."""
    layout, count = model.layout, math.prod(shown[0].batch_shape)
    if isinstance(layout, Grid):
        drawn = panels(axes, len(shown) * count, grid_pictures.panel_size(layout), rows=len(shown))
    elif isinstance(layout, Network):
        drawn = panels(axes, len(shown) * count, network_pictures.PANEL_SIZE, rows=len(shown))
    else:
        drawn = panels(axes, len(shown) * (count + 1), rows=len(shown))
    for plan, row in zip(shown, drawn.reshape(len(shown), -1), strict=True):
        if isinstance(layout, Grid):
            grid_pictures.grid_values(plan, layout, axes=row)
        elif isinstance(layout, Network):
            network_pictures.flows(plan, model, axes=row)
        else:
            states.state_values(plan, model, ax=row[0])
            states.policy(plan, model, axes=row[1:])
    return drawn
