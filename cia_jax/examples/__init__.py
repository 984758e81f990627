"""Built-in models. Each function returns a plain `MDP`."""

from .bus_engine import BUS_FEATURES, bus, bus_features
from .gambles import gamble
from .gridworlds import GRIDWORLD, from_picture, grid, gridworld, random_grid
from .random_models import random_mdp

__all__ = [
    "BUS_FEATURES",
    "GRIDWORLD",
    "bus",
    "bus_features",
    "from_picture",
    "gamble",
    "grid",
    "gridworld",
    "random_grid",
    "random_mdp",
]
