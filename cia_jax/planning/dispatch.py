"""Choosing a solver. All are one JAX primitive, with its own rules for `vmap` and derivatives."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..numerics.primitives import call, call_primitive, moving, one_by_one
from ..numerics.unstable import is_zero, zero_tangent
from . import acyclic, derivatives, finite_horizon, many_goals, policy_iteration, undiscounted
from .lanes import in_groups, over_lanes
from .problem import Problem
from .solution import Solution


def solve_problem(problem: Problem) -> Solution:
    """The values of every member of the batch."""
    return call(_primitive, _solve_batch, (problem,))


def _solve_batch(problem: Problem) -> Solution:
    return over_lanes(_solve_lanes, problem)


def _solve_lanes(problem: Problem) -> Solution:
    if problem.options.horizon is not None:
        return finite_horizon.solve(problem)
    if problem.storage.schedule is not None:
        return acyclic.solve(problem)
    if many_goals.applies(problem.mdp, problem.options, problem.storage):
        return many_goals.solve(problem)
    solver = undiscounted if problem.options.uses_host else policy_iteration
    return in_groups(solver.solve, problem)


def _batch(
    leaves: Sequence, axes: Sequence, *, inputs: Any, outputs: Any, trace: Any, **_: Any
) -> list:
    """A mapped axis becomes one more batch axis, so it joins the lanes and runs as fast."""
    fronted = [
        x[None] if at is None else jnp.moveaxis(x, at, 0)
        for x, at in zip(leaves, axes, strict=True)
    ]
    (problem,), solution = inputs.unflatten(fronted), None
    shares = outputs.unflatten(range(outputs.num_leaves)).shared is not None
    # Each member's goals share a factorisation only if members are taken in turn.
    in_turn = shares and math.prod(trace.result.status.shape) > 1

    # Models with different index tables share no gather.
    if not in_turn and all(len(table) == 1 for table in jax.tree.leaves(problem.storage)):
        solution = solve_problem(problem.stored_in(jax.tree.map(lambda x: x[0], problem.storage)))
        if not shares:
            solution = dataclasses.replace(solution, shared=None)
    if solution is None or (shares and solution.shared is None):
        solution = one_by_one(lambda *own: solve_problem(*inputs.unflatten(own)), leaves, axes)
    return jax.tree.leaves(solution)


def _jvp(primals: Sequence, tangents: Sequence, *, inputs: Any, **_: Any) -> tuple[list, list]:
    (problem,), (d_problem,) = inputs.unflatten(primals), moving(inputs.unflatten(tangents))
    solution = solve_problem(problem)
    relative, level = derivatives.tangent(problem, d_problem, solution)
    slopes = dataclasses.replace(
        jax.tree.map(zero_tangent, solution), relative=relative, level=level
    )
    return jax.tree.leaves(solution), jax.tree.leaves(slopes, is_leaf=is_zero)


_primitive = call_primitive("solve", _batch, _jvp)
