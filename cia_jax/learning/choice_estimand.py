"""The likelihood of choices under a plan, as something to estimate."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..numerics.programs import Program
from ..planning.errors import raise_on_failure
from ..planning.plan import Plan, require_plan
from ..planning.routed import suits_fits
from ..planning.solution import ConvergenceError, Status
from .coordinates import Coordinates
from .counts import Counts, counts_for
from .demonstrations import Demonstrations
from .estimand import Estimand, narrowest, traced
from .likelihood import scored
from .objective import DIRECTIONS, Objective, Point
from .parameters import Parameters, require_known
from .sample import Clustered, Sample
from .stops import with_stops

# With more outcomes than this over all steps, a dozen gradients take as long as a compilation.
_LARGE_WORK = 2 * 10**7


@dataclasses.dataclass(frozen=True)
class ChoiceEstimand(Estimand):
    """Its terms are the log-probabilities of the distinct choices."""

    counts: Counts
    model: Program
    """From the vector to the plan that scores them."""
    reported: Callable[[np.ndarray], Plan] | None = None
    """From the reported numbers to the plan that users get, if that is another."""
    by_choice: bool = True
    """False in a mixture, whose terms are whole episodes."""

    @classmethod
    def of(
        cls,
        model: Callable[[Array], Plan],
        penalty: Program | None,
        parameters: Parameters,
        coordinates: Coordinates,
        demos: Demonstrations,
        groups: np.ndarray | None = None,
    ) -> "ChoiceEstimand":
        """`groups` gives the one parameter on which each task depends, if that is so."""
        require_known(demos)
        size, dtype = parameters.size, parameters.dtype
        program, plan = traced(model, size, dtype)
        stop_action = require_plan(plan).mdp.stop_action
        if demos.stop is not None:
            demos = with_stops(demos, _terminal(program, np.zeros(size, dtype)), stop_action)
        counts = counts_for(plan, demos).padded()
        if plan.batch_shape and demos.task is None:
            raise ValueError(
                f"the plan has batch shape {plan.batch_shape}, so each choice needs a task to say"
                " which member made it"
            )
        rows = None
        if demos.episode is not None:
            rows = Clustered(counts.choice, demos.counted, np.asarray(demos.episode))
        sample = Sample.of(counts.times, rows)
        if groups is not None:
            sample = Sample(counts.times, groups[counts.where["task"]], size, rows)
        index = jax.device_put(counts.where)
        routed = len(plan.batch_shape) == plan.batch_rank and suits_fits(plan.mdp, plan.options)
        terms: Any = Partial(_terms, program, index)
        terms, spare = (Partial(_routed_terms, program, index), terms) if routed else (terms, None)
        precision = narrowest(dtype, plan.temperature.dtype)
        # A small plan with no horizon is several factorisations, and its derivatives share one.
        direct = plan.horizon is None and plan.options.linear_solver == "dense" and not routed
        work = math.prod(plan.batch_shape) * (plan.horizon or 0) * plan.mdp.n_outcomes
        cheap = direct and size // sample.n_blocks <= DIRECTIONS
        objective = Objective(
            terms, penalty, sample, dtype, precision, cheap, work > _LARGE_WORK, spare
        )
        return cls(objective, parameters, coordinates, counts, program)

    @property
    def observations(self) -> tuple[float, str]:
        return float(self.counts.times.sum()), "choices"

    def plan(self, x: np.ndarray) -> Plan:
        if self.reported is not None:
            return self.reported(self.coordinates.values(x).ravel())
        return _plan(self.model, self.objective.rounded(x.ravel()))

    def require_possible(self, point: Point) -> None:
        if self.by_choice and (impossible := point.terms == -np.inf).any():
            self.counts.require_allowed(self.plan(point.x))
            why = "which has probability 0: a fit needs a temperature above 0"
            self.counts.require_possible(impossible, why)

    def why_infeasible(self, point: Point) -> tuple[str, Status]:
        plan = self.plan(point.x)
        try:
            raise_on_failure(plan.mdp, plan.options, plan.status, plan.error_bound)
        except ConvergenceError as error:
            return f"At init: {error}", error.status
        return super().why_infeasible(point)


def _routed_terms(model: Program, index: dict[str, Array], vector: Array) -> Array:
    return scored(model(vector), index, True)


def _terms(model: Program, index: dict[str, Array], vector: Array) -> Array:
    return scored(model(vector), index)


@jax.jit
def _plan(model: Program, vector: Array) -> Plan:
    return model(vector)


@jax.jit
def _terminal(model: Program, vector: Array) -> Array:
    return model(vector).mdp.terminal
