"""How solved values change with their inputs, without differentiating through a solver.

With the policy held fixed, the evidence lower bound has the derivative of V. That gives a linear
backward pass with a horizon, and one linear solve without. The transpose of either is the gradient,
and is the forward pass of occupancies. Only the table of values is kept for it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..numerics.hoisting import hoisted
from ..numerics.primitives import linear_map, moving, tangent_of
from ..numerics.softmax import finite_part
from ..numerics.tables import blank_table, read_source, write_row
from . import many_goals
from .finite_horizon import last_message
from .lanes import over_lanes
from .problem import Problem
from .solution import Solution
from .stages import Stage
from .stationary import Stationary, centred_on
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
    """A linear backward pass, whose transpose is written out so that XLA compiles it well."""
    like = jax.tree.map(jax.typeof, slopes)
    return linear_map(
        _backward, functools.partial(_forward, like), (inputs, solution), slopes
    ), None


def _backward(given: tuple, slopes: tuple) -> Array:
    """The change in the table of values, from that in the terms and the step rewards."""
    lanes, rows, _ = given[1].relative.shape

    def retreat(state: tuple[Array, Array], step: Array) -> tuple[tuple, None]:
        d_ahead, table = state
        return (one_step(step, d_ahead), write_row(table, d_ahead, step + 1)), None

    d_last = _last_change(given, slopes)
    change = functools.partial(_change, given, slopes)
    one_step = jax.checkpoint(hoisted(change, jnp.int32(0), d_last))
    start, steps = (d_last, blank_table(lanes, rows, d_last)), jnp.arange(rows - 1, dtype=jnp.int32)
    d_first, table = lax.scan(retreat, start, steps, reverse=True)[0]
    return write_row(table, d_first, 0)


def _forward(like: tuple, given: tuple, sources: Array) -> tuple:
    """The transpose of `_backward`: mass enters from the table, and is pushed along the policy."""
    horizon, lanes = sources.shape[1] - 1, len(given[0][0].temperature)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x), like)

    def advance(mass: Array, total: tuple, step: Array) -> tuple[Array, tuple]:
        def change(slopes: tuple, d_ahead: Array) -> Array:
            return _change(given, slopes, step, d_ahead)

        mass += read_source(sources, step, lanes)
        gains, mass = jax.linear_transpose(change, zeros, mass)(mass)
        return mass, jax.tree.map(jnp.add, total, gains)

    last = read_source(sources, jnp.int32(horizon), lanes)
    start, steps = (jnp.zeros_like(last), zeros), jnp.arange(horizon, dtype=jnp.int32)
    one_step = jax.checkpoint(hoisted(advance, *start, jnp.int32(0)))
    mass, total = lax.scan(lambda state, step: (one_step(*state, step), None), start, steps)[0]
    (gains,) = jax.linear_transpose(functools.partial(_last_change, given), zeros)(mass + last)
    return jax.tree.map(jnp.add, total, gains)


def _change(given: tuple, slopes: tuple, step: Array, d_ahead: Array) -> Array:
    """The change in one step's values, from that in the next step's."""
    inputs, solution = given
    solved = Stage.of(inputs[0], inputs[1], solution, step)
    policy = solved.policy

    def bound(terms: Terms, step_reward: Array | None, ahead: Array) -> Array:
        stage = Stage(terms, step_reward, solved.horizon, step, solved.ahead, solved.offset)
        return bellman.evidence_lower_bound(stage.centred, ahead, policy)

    return tangent_of(bound, (*inputs, solved.ahead.relative), (*slopes, d_ahead))


def _last_change(given: tuple, slopes: tuple) -> Array:
    (terms, _), horizon = given[0], given[1].relative.shape[1] - 1
    return tangent_of(
        lambda terms: finite_part(last_message(terms, horizon).relative), (terms,), slopes[:1]
    )


def _with_no_horizon(problem: Problem, d_problem: Problem, solution: Solution) -> tuple:
    """By the implicit function theorem."""
    if solution.shared is not None and problem.options.linear_in_z and problem.options.warm:
        whole = many_goals.tangent(problem, d_problem, solution)
        return whole, jnp.zeros_like(whole[:, :1])

    plan = Stationary.of(problem, solution)

    def bound(problem: Problem) -> Array:
        terms = centred_on(terms_of(problem), solution)
        return bellman.evidence_lower_bound(terms, plan.relative, plan.policy)

    source = tangent_of(bound, (problem,), (d_problem,))
    change = plan.expected_sum(jnp.where(plan.resting, 0, source), tilted=True)
    return change.rest.T, change.level[:, None]
