"""Pictures. Each draws on the matplotlib axes it is given, or on new ones, and returns them."""

from .fit_pictures import fit, fit_intervals, fit_progress
from .grid_pictures import grid_values, marginals, rollouts
from .network_pictures import flow_change, flows
from .overview import plans
from .states import policy, state_values
from .temperatures import boltzmann, optimism, sweep

__all__ = [
    "boltzmann",
    "fit",
    "fit_intervals",
    "fit_progress",
    "flow_change",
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
