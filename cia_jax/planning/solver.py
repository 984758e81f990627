"""The solvers as one JAX primitive, with rules of its own for `vmap` and for derivatives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from ..numerics.primitives import bind, call_primitive, is_zero, moving, tangent_of
from . import acyclic, finite, many_goals, policy, policy_iteration, stages, undiscounted
from .backup import Backup
from .lanes import in_groups, over_lanes
from .problem import Problem
from .solution import Solution

_solve_p = call_primitive("solve")


def solve_problem(problem: Problem) -> Solution:
    """The values of every member of the batch."""
    return bind(_solve_p, _run, (problem,))


def _run(problem: Problem) -> Solution:
    return over_lanes(_solve_lanes, problem)


def _solve_lanes(problem: Problem) -> Solution:
    method = problem.method
    if method.horizon is not None:
        return finite.solve(problem)
    if problem.storage.schedule is not None:
        return acyclic.solve(problem)
    if many_goals.applies(problem):
        return many_goals.solve(problem)
    if method.undiscounted or method.linear == "sparse":
        return in_groups(undiscounted.solve, problem)
    return in_groups(policy_iteration.solve, problem)


def _batch(
    leaves: Sequence, axes: Sequence, *, inputs: Any, outputs: Any, **_: Any
) -> tuple[list, list]:
    """A mapped axis becomes one more batch axis, so it joins the lanes and runs as fast."""
    fronted = [
        x[None] if at is None else jnp.moveaxis(x, at, 0)
        for x, at in zip(leaves, axes, strict=True)
    ]
    (problem,), solution = inputs.unflatten(fronted), None
    shares = outputs.unflatten(range(outputs.num_leaves)).shared is not None

    def member(mapped: dict[int, Array]) -> Solution:
        own = [mapped.get(i, x) for i, x in enumerate(leaves)]
        return solve_problem(*inputs.unflatten(own))

    # Models with different index tables share no gather.
    if all(len(table) == 1 for table in jax.tree.leaves(problem.storage)):
        storage = jax.tree.map(lambda x: x[0], problem.storage)
        solution = solve_problem(dataclasses.replace(problem, storage=storage))
        if not shares:
            solution = dataclasses.replace(solution, shared=None)
    # And the goals of each member share a factorisation only if members are taken in turn.
    if solution is None or (shares and solution.shared is None):
        solution = jax.lax.map(
            member, {i: fronted[i] for i, at in enumerate(axes) if at is not None}
        )
    result = jax.tree.leaves(solution)
    return result, [0] * len(result)


@jax.custom_jvp
def _values(terms: Any, solution: Solution) -> tuple:
    """The solved values as a function of what determines them, for the rule below."""
    return solution.relative, solution.level


@functools.partial(_values.defjvp, symbolic_zeros=True)
def _values_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (terms, solution), slopes = primals, moving(tangents[0])
    values = solution.relative, solution.level
    if isinstance(terms, Problem):
        return values, policy.tangent(terms, slopes, solution)
    return values, (stages.tangent(terms, slopes, solution), None)


def _jvp(primals: Sequence, tangents: Sequence, *, inputs: Any, **_: Any) -> tuple[list, list]:
    (problem,) = inputs.unflatten(primals)
    solution = solve_problem(problem)

    def values(problem: Problem, solution: Solution) -> tuple:
        if problem.method.horizon is None:
            return _values(problem, solution)
        # Made once, outside the loop over the steps.
        return _values((Backup.of(problem), problem.arrays.step_reward), solution)

    relative, level = tangent_of(
        lambda problem: over_lanes(values, problem, solution),
        (problem,),
        moving(inputs.unflatten(tangents)),
    )
    zeros = jax.tree.map(lambda x: ad.Zero(jax.typeof(x).to_tangent_aval()), solution)
    slopes = dataclasses.replace(zeros, relative=relative, level=level)
    return jax.tree.leaves(solution), jax.tree.leaves(slopes, is_leaf=is_zero)


batching.primitive_batchers[_solve_p] = _batch
ad.primitive_jvps[_solve_p] = _jvp
