"""Planning by sequential Monte Carlo, for simulators that have no table."""

from .planner import Estimate, plan
from .tabular import Tabular, tabular

__all__ = ["Estimate", "Tabular", "plan", "tabular"]
