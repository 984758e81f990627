"""How solved values change with their inputs, without differentiating through a solver.

With the policy held fixed, the evidence lower bound has the derivative of V. That gives a linear
backward pass with a horizon, and one linear solve without. JAX transposes either for a gradient,
which is then the forward pass of occupancies. Only the table of values is kept for it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..numerics.primitives import moving, tangent_of
from ..numerics.softmax import finite_part
from ..numerics.tables import blank_table, write_row
from . import many_goals
from .finite_horizon import last_message
from .lanes import over_lanes
from .problem import Problem
from .solution import Solution
from .stages import Stage
from .stationary import Stationary, centred_on, chain_solver
from .sums import Sum
from .terms import terms_of


def tangent(problem: Problem, d_problem: Problem, solution: Solution) -> tuple[Array, Any]:
    """The change in the solution's `relative` and `level`. None in `d_problem` stands for 0."""

    def values(problem: Problem, solution: Solution) -> tuple:
        if problem.options.horizon is None:
            return _values(problem, solution)
        # Made once, outside the loop over the steps.
        problem = problem.vectorised()
        return _values((terms_of(problem), problem.options.step_reward), solution)

    return tangent_of(lambda x: over_lanes(values, x, solution), (problem,), (d_problem,))


@jax.custom_jvp
def _values(inputs: Any, solution: Solution) -> tuple:
    """The solved values as a function of what determines them, for the rule below."""
    return solution.relative, solution.level


@functools.partial(_values.defjvp, symbolic_zeros=True)
def _values_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (inputs, solution), slopes = primals, moving(tangents[0])
    rule: Any = _with_no_horizon if isinstance(inputs, Problem) else _with_horizon
    return (solution.relative, solution.level), rule(inputs, slopes, solution)


def _with_horizon(inputs: tuple[Terms, Any], slopes: tuple, solution: Solution) -> tuple:
    lanes, horizon = len(solution.relative), solution.relative.shape[1] - 1

    def change(d_ahead: Array, step: Array) -> Array:
        solved = Stage.of(*inputs, solution, step)
        policy = solved.policy

        def bound(terms: Terms, step_reward: Array | None, ahead: Array) -> Array:
            stage = Stage(terms, step_reward, horizon, step, solved.ahead, solved.offset)
            return bellman.evidence_lower_bound(stage.centred, ahead, policy)

        return tangent_of(bound, (*inputs, solved.ahead.relative), (*slopes, d_ahead))

    def retreat(state: tuple[Array, Array], step: Array) -> tuple[tuple, None]:
        d_ahead, table = state
        return (jax.checkpoint(change)(d_ahead, step), write_row(table, d_ahead, step + 1)), None

    d_last = tangent_of(
        lambda terms: finite_part(last_message(terms, horizon).relative), inputs[:1], slopes[:1]
    )
    start, steps = (
        (d_last, blank_table(lanes, horizon + 1, d_last)),
        jnp.arange(horizon, dtype=jnp.int32),
    )
    d_first, table = lax.scan(retreat, start, steps, reverse=True)[0]
    return write_row(table, d_first, 0), None


def _with_no_horizon(problem: Problem, d_problem: Problem, solution: Solution) -> tuple:
    """By the implicit function theorem."""
    if solution.shared is not None and problem.options.linear_in_z:
        chains = many_goals.chains_of(problem, solution)
        solver = chain_solver(problem, solution, chains, tilted=True)

        def solve(b: Array, transposed: bool) -> Array:
            x = solver(Sum(b, b.sum(0)), transposed)
            return x.rest + x.level

        whole = many_goals.tangent(problem, d_problem, solution, chains, solve)
        return whole, jnp.zeros_like(whole[:, :1])

    plan = Stationary.of(problem, solution)

    def bound(problem: Problem) -> Array:
        terms = centred_on(terms_of(problem), solution)
        return bellman.evidence_lower_bound(terms, plan.relative, plan.policy)

    source = tangent_of(bound, (problem,), (d_problem,))
    change = plan.expected_sum(jnp.where(plan.resting, 0, source), tilted=True)
    return change.rest.T, change.level[:, None]
