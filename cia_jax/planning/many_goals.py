"""Many goals in one undiscounted model, from one factorisation.

The exact backup, and the soft one under deterministic dynamics, is linear in `z = exp(V/β)`:
`z = M z + b`. Goals differ in b, or in the states at which their trips end. The host solves that in
float64, a group of goals at a time, and the same factors give derivatives of any order. What it
cannot vouch for, it declines, and the general solver takes over.

`links` lists the problem for the host, `goal_equations` makes M and b of it, `shared_factors` finds
the lanes that can form a `goal_group`, and `shared_chains` differentiates those. `routed` asks for
only a few entries.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..model.mdp import MDP
from ..model.storage import Storage
from ..numerics.control_flow import anywhere
from ..numerics.host import on_host
from ..numerics.primitives import by_derivatives, tangent_of
from . import shared_chains, shared_factors, undiscounted
from .lanes import in_groups
from .links import Links
from .options import Options
from .problem import Problem
from .shared_chains import Entries, Solved
from .solution import RUNNING, Solution, Status


def may_be_linear(mdp: MDP, options: Options, storage: Storage) -> bool:
    """Whether the backup can be linear in z along a list of links, as far as shapes can tell."""
    alike = mdp.terminated is None or mdp.terminated.size == mdp.n_outcomes
    linear = options.risk is None and (options.backup == "exact" or storage.widest == 1)
    return options.undiscounted and storage.gathers and alike and linear


def pays(mdp: MDP, options: Options) -> bool:
    """Whether lanes differ in their goals, or a few states have far more actions than the rest."""
    endings = mdp.terminal, mdp.exits, options.terminal_value
    return mdp.has_hubs or any(x is not None and x.size > mdp.n_states for x in endings)


def applies(mdp: MDP, options: Options, storage: Storage) -> bool:
    """Whether `solve` is the solver to try. A model with no cycle has a quicker one."""
    large = options.linear_solver == "sparse" and storage.schedule is None
    return large and may_be_linear(mdp, options, storage) and pays(mdp, options)


def solve(problem: Problem) -> Solution:
    """On the host if that can be vouched for in every lane, and in general if not."""
    shape = problem.n_lanes, problem.storage.n_states
    values = jnp.zeros(shape, problem.options.temperature.dtype)
    count = jnp.zeros(len(values), jnp.int32)
    offset, relative, status, error = on_host(
        functools.partial(shared_factors.all_values, len(values)),
        (values, values, count, values[:, 0]),
        Links.of(problem),
    )
    status = jnp.where(problem.valid, status, jnp.int32(Status.BAD_INPUT))
    shared = Solution(
        offset=offset,
        relative=relative,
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


def solved(problem: Problem, solution: Solution) -> Solved:
    """What the host needs to know of every goal's chain."""
    converged = solution.status == Status.CONVERGED
    parts = solution.offset, solution.relative, solution.resting, converged, solution.shared
    return Solved(Links.of(problem), *parts)


def sum_along(chains: Solved, b: Array, transposed: bool) -> Array:
    """`(I − P)⁻¹ b` or its transpose, for `b` `[S, L]`, given a solution that was shared."""
    return on_host(functools.partial(shared_chains.sum_along, transposed), b, chains, b)


def tangent(problem: Problem, d_problem: Problem, solution: Solution) -> Array:
    """The change in the values `[L, S]`, right to any order, at a fixed temperature above 0."""

    def change(problem: Problem) -> Array:
        given = solved(problem, solution)
        return given.links.temperature * change_in_log_z(len(given.offset), given, given.offset)

    return tangent_of(change, (problem,), (d_problem,))


def change_in_log_z(n_lanes: int, given: Solved | Entries, like: Array) -> Array:
    """Zeros that have the derivatives of `log z`."""
    point = given.links.log_weight, given.links.log_prize
    derivative = functools.partial(_derivative, n_lanes)
    return by_derivatives(derivative, lax.stop_gradient(given), point, like)


def _derivative(n_lanes: int, like: Any, roles: tuple, wanted: int, *arguments: Any) -> Array:
    function = functools.partial(shared_chains.derivative, n_lanes, like.shape, roles, wanted)
    return on_host(function, like, *arguments)
