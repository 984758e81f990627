"""Pictures. Each draws on the matplotlib axes it is given, or on new ones, and returns them."""

from .fits import fit, fit_intervals, fit_progress
from .grids import grid_values, marginals, rollouts
from .networks import flows
from .overview import plans
from .states import policy, state_values
from .temperatures import boltzmann, optimism, sweep

__all__ = [
    "boltzmann",
    "fit",
    "fit_intervals",
    "fit_progress",
    "flows",
    "grid_values",
    "marginals",
    "optimism",
    "plans",
    "policy",
    "rollouts",
    "state_values",
    "sweep",
]
