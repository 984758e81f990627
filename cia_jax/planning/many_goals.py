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

from ..bellman import Terms
from ..numerics.control_flow import anywhere
from ..numerics.host import on_host
from ..numerics.primitives import tangent_of, trilinear
from ..numerics.tables import flip
from . import shared_chains, shared_factors, undiscounted
from .lanes import in_groups
from .outcome_graph import Tables
from .problem import Problem
from .shared_chains import Chains
from .solution import RUNNING, Solution, Status
from .terms import terms_of


def applies(problem: Problem) -> bool:
    """Whether the lanes are one linear problem but for their goals, as far as shapes can tell."""
    mdp, storage, options = problem.mdp, problem.storage, problem.options
    if not storage.gathers or options.linear_solver != "sparse" or storage.schedule is not None:
        return False
    shared = mdp.probability, mdp.terminated, mdp.reward, mdp.outcome_reward, mdp.action_prior
    return (
        options.undiscounted
        and options.risk is None
        and (options.backup == "exact" or storage.widest == 1)
        and all(x is None or len(x) == 1 for x in shared)
        and problem.one_temperature
        and any(x is not None and len(x) > 1 for x in (mdp.terminal, options.terminal_value))
    )


def _shared_terms(problem: Problem) -> Terms:
    """With the terminal values kept out of the rewards, which all lanes then share."""
    options = dataclasses.replace(problem.options, terminal_value=None, backup="exact")
    return terms_of(dataclasses.replace(problem, options=options))


def tables_of(problem: Problem) -> Tables:
    """The shared terms, and each lane's goals."""
    tables, last = Tables.of(_shared_terms(problem)), problem.options.terminal_value
    return tables if last is None else tables._replace(terminal_value=last)


def solve(problem: Problem) -> Solution:
    """By one factorisation if that can be vouched for in every lane, and in general if not."""
    given, exact = problem.options, problem.options.backup == "exact"
    values = jnp.zeros((problem.n_lanes, problem.storage.n_states), given.temperature.dtype)
    count = jnp.zeros(len(values), jnp.int32)
    offset, relative, status, error = on_host(
        functools.partial(shared_factors.solve, exact),
        (values.T, values.T, count, values[:, 0]),
        tables_of(problem),
    )
    status = jnp.where(problem.valid, status, jnp.int32(Status.BAD_INPUT))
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


def chains_of(problem: Problem, solution: Solution) -> Chains:
    """What the host needs to know of every goal's chain. No derivative flows through it."""
    problem, solution = lax.stop_gradient((problem, solution))
    values = solution.offset, solution.relative, solution.status == Status.CONVERGED
    like = jax.ShapeDtypeStruct((problem.storage.n_states, 8 * len(solution.status)), np.uint8)
    z = on_host(shared_chains.z_of, like, *values, problem.options.temperature)
    return Chains(tables_of(problem), solution.offset, solution.relative, z, solution.shared)


def sum_along(chains: Chains, b: Array, transposed: bool) -> Array:
    """`(I − P)⁻¹ b` or its transpose, for `b` `[S, L]`, given a solution that was shared."""
    return on_host(functools.partial(shared_chains.sum_along, transposed), b, chains, b)


def tangent(
    problem: Problem, d_problem: Problem, solution: Solution, chains: Chains, solve: Callable
) -> Array:
    """The change in the values `[L, S]`, right to any order, if the backup is linear in z.

    Divided by its own solution, z is a `y = 1` that solves `y = (c P) y + b`, where c is the factor
    by which an outcome's weight has moved. Every goal has the same c, and P is a constant, so
    derivatives need no table of actions for each goal. `solve(b, transposed)` inverts `I − P`.
    """
    assert solution.resting is not None and solution.level is not None
    temperature, terminal = problem.options.temperature[0], problem.mdp.terminal.T
    y = _growth(flip(solution.relative + solution.level) / temperature)
    stopped = terminal | solution.resting.T

    def ahead(problem: Problem, x: Array, ended: bool) -> Array:
        """`(c P) x`, over the outcomes that end the episode or over the others."""
        given = Tables.of(_shared_terms(problem))
        reward = given.reward[0, given.pair] + (0 if given.payoff is None else given.payoff[0])
        log = reward / temperature + jnp.log(
            jnp.where(given.probability[0], given.probability[0], 1)
        )
        log += 0 if given.weight is None else jnp.log(given.weight[0, given.pair])
        contract = functools.partial(_contract, ended)
        return jnp.where(stopped, 0, trilinear(contract, chains, (y, _growth(log), x), 0))

    def backed_up(problem: Problem) -> Array:
        last = problem.options.terminal_value
        prize = _growth(
            jnp.broadcast_to(0.0 if last is None else flip(last), y.shape) / temperature
        )
        ending = 0 if problem.mdp.terminated is None else ahead(problem, prize, True)
        return jnp.where(terminal, prize, ahead(problem, y, False) + ending)

    change = lax.custom_linear_solve(
        lambda x: x - ahead(problem, x, False),
        tangent_of(backed_up, (problem,), (d_problem,)),
        lambda _, b: solve(b, False),
        lambda _, b: solve(b, True),
    )
    return flip(temperature * change / y)


def _contract(ended: bool, like: Any, chains: Chains, operands: list) -> Array:
    return on_host(functools.partial(shared_chains.contract, ended), like, chains, *operands)


@jax.custom_jvp
def _growth(x: Array) -> Array:
    """`exp(x − stop_gradient(x))`, which is 1 even at −inf."""
    return jnp.ones_like(x)


_growth.defjvps(lambda change, ones, _: change * ones)
