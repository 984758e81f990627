"""Many goals in one undiscounted model, from one factorisation.

The exact backup, and the soft one under deterministic dynamics, is linear in `z = exp(V/β)`:
`z = M z + b`. Goals differ in b, or in the one state at which their trips end. Each goal's chain is
`P(s, s') = M(s, s') z(s') / z(s)`, so the same factors serve its returns, visits and derivatives.
The host works in float64, where z seldom underflows. If it does, the general solver takes over.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..numerics.host import on_host
from ..numerics.pieces import each, total
from ..numerics.primitives import anywhere, deferred, flip, tangent_of
from ..numerics.softmax import finite_part
from . import shared_factors, undiscounted
from .backup import Backup
from .lanes import in_groups
from .outcome_graph import Tables
from .problem import Problem
from .solution import RUNNING, Solution, Status


def applies(problem: Problem) -> bool:
    """Whether the lanes are one linear problem but for their goals, as far as shapes can tell."""
    given, layout, method = problem.arrays, problem.storage.layout, problem.method
    if layout is None or method.linear != "sparse" or problem.storage.schedule is not None:
        return False
    shared = given.probability, given.terminated, given.reward, given.outcome_reward
    return (
        method.undiscounted
        and given.risk is None
        and (method.backup == "exact" or all(len(block) == 1 for block in layout.next_state))
        and all(x is None or len(x) == 1 for x in (*shared, given.action_prior))
        and problem.one_temperature
        and any(x is not None and len(x) > 1 for x in (given.terminal, given.terminal_value))
    )


def _shared_backup(problem: Problem) -> Backup:
    """With the terminal values kept out of the rewards, which all lanes then share."""
    arrays = dataclasses.replace(problem.arrays, terminal_value=None)
    method = dataclasses.replace(problem.method, backup="exact")
    return Backup.of(dataclasses.replace(problem, arrays=arrays, method=method))


def tables_of(problem: Problem) -> Tables:
    """The shared terms, and each lane's goals."""
    tables, last = Tables.of(_shared_backup(problem)), problem.arrays.terminal_value
    return tables if last is None else tables._replace(terminal_value=last)


def solve(problem: Problem) -> Solution:
    """By one factorisation if that can be vouched for in every lane, and in general if not."""
    given, exact = problem.arrays, problem.method.backup == "exact"
    values = jnp.zeros((len(given.temperature), problem.storage.n_states), given.temperature.dtype)
    count = jnp.zeros(len(values), jnp.int32)
    offset, relative, status, error = on_host(
        functools.partial(shared_factors.solve, exact),
        (values.T, values.T, count, values[:, 0]),
        tables_of(problem),
    )
    status = jnp.where(given.valid, status, jnp.int32(Status.BAD_INPUT))
    shared = Solution(
        offset=flip(offset),
        relative=flip(relative),
        status=status,
        level=values[:, :1],
        iterations=count + 1,
        error_bound=error,
        tie=values,
        resting=values != 0,
        patience=jnp.full(len(values), jnp.nan, jnp.float32),
        shared=count == 0,
    )
    return lax.cond(
        anywhere(status == RUNNING),
        lambda: dataclasses.replace(in_groups(undiscounted.solve, problem), shared=count != 0),
        lambda: shared,
    )


def sum_along_chains(problem: Problem, solution: Solution, b: Array, transposed: bool) -> Array:
    """`(I − P)⁻¹ b` or its transpose, for `b` `[S, L]`, given a solution that was shared."""
    ok = (solution.status == Status.CONVERGED)[:, None]
    values = flip(solution.offset), flip(jnp.where(ok, solution.relative, -jnp.inf))
    solve = functools.partial(shared_factors.sum_from_values, transposed)
    return on_host(solve, b, tables_of(problem), *values, b)


def in_range(problem: Problem, solution: Solution) -> Array:
    """`[L]`: whether the solution was shared, and the device's float type can hold z too."""
    assert solution.shared is not None
    given = problem.arrays
    reach = -0.49 * np.log(jnp.finfo(given.temperature.dtype).tiny) * given.temperature
    parts = solution.offset, given.reward, given.outcome_reward, given.terminal_value
    sizes = [abs(finite_part(x)).reshape(len(x), -1).max(1) for x in parts if x is not None]
    return solution.shared & (functools.reduce(jnp.maximum, sizes) < reach)


def tangent(problem: Problem, d_problem: Problem, solution: Solution, wanted: Array) -> Array:
    """The change in the values `[L, S]` of a solution that is `in_range`, or 0 unless `wanted`.

    In z the weights are the same in every lane, so no table of actions for each goal is needed.
    """
    # Where it is not wanted, a temperature this high keeps every weight finite.
    warm = jnp.where(wanted, problem.arrays.temperature, jnp.finfo(solution.offset.dtype).max / 8)
    problem = dataclasses.replace(
        problem, arrays=dataclasses.replace(problem.arrays, temperature=warm)
    )
    temperature = warm[0]
    value = flip(solution.base + solution.relative)
    live = (value > -jnp.inf) & (solution.status == Status.CONVERGED) & wanted
    log_z = jnp.where(live, value, 0) / temperature
    z, over_z = jnp.where(live, jnp.exp(log_z), 0), jnp.where(live, jnp.exp(-log_z), 0)

    def right_side(problem: Problem) -> Array:
        """`(M z + b) / z`."""
        step, last = _linear_backup(problem), problem.arrays.terminal_value
        last = jnp.zeros_like(z[:, :1]) if last is None else flip(last)
        prize = _weight(last, problem)
        return jnp.where(problem.arrays.terminal.T, prize, step(z, prize)) * over_z

    def product(x: Array) -> Array:
        return (
            x
            - jnp.where(problem.arrays.terminal.T, 0, _linear_backup(problem)(z * x, None)) * over_z
        )

    def solve(transposed: bool, _: Any, b: Array) -> Array:
        def run(given: tuple[Problem, Array], b: Array) -> Array:
            sum_from_z = functools.partial(shared_factors.sum_from_z, transposed)
            return on_host(sum_from_z, b, tables_of(given[0]), given[1], b)

        return deferred(run, lax.stop_gradient((problem, z)), b)

    source = tangent_of(right_side, (problem,), (d_problem,))
    solvers = functools.partial(solve, False), functools.partial(solve, True)
    change = jnp.where(wanted, temperature, 0) * lax.custom_linear_solve(product, source, *solvers)
    if (warming := d_problem.arrays.temperature) is not None:
        change += warming[0] * log_z
    return flip(change)


def _weight(reward: Array, problem: Problem) -> Array:
    exponent = finite_part(reward) / problem.arrays.temperature[0]
    return jnp.where(reward == -jnp.inf, 0, jnp.exp(exponent))


def _linear_backup(problem: Problem) -> Callable[[Array, Array | None], Array]:
    """`M z`, with `prize` in place of z after a terminated outcome."""
    backup = _shared_backup(problem).for_loops()
    dynamics = backup.transitions
    gain = [
        _weight(r, problem) / (1 if backup.count is None else backup.count) for r in backup.reward
    ]
    gain = gain if backup.weight is None else each(jnp.multiply, gain, backup.weight)
    if backup.payoff is not None:
        weights = jax.tree.map(
            lambda p, r: p * _weight(r, problem), dynamics.probability, backup.payoff
        )
        dynamics = dynamics.reweighted(weights, dynamics.excess)

    def step(z: Array, prize: Array | None) -> Array:
        ahead = dynamics.pull(z)
        if prize is not None and dynamics.terminated is not None:
            ahead = each(jnp.add, ahead, dynamics.endings().pull(prize))
        return total(each(jnp.multiply, gain, ahead))

    return step
