"""The policy at a few states of a large batch of plans, without computing it at the rest."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..numerics.devices import everywhere
from ..numerics.failure import nan_unless
from .lanes import over_lanes
from .plan import Plan
from .policy import Policy
from .problem import Problem
from .solution import Solution, Status


def worth_excerpting(plan: Plan, n_rows: int) -> bool:
    """Whether `log_policy_at` applies, and is much less work than the whole table."""
    layout = plan.mdp.layout
    if (
        plan.horizon
        or layout is None
        or layout.place is not None
        or plan.batch_rank > 1
        or len(plan.batch_shape) > plan.batch_rank
    ):
        return False
    width, n_actions, n_states = layout.next_state[0].shape[-3:]
    return 2 * n_rows * (1 + width * n_actions) <= plan.status.size * n_states


def log_policy_at(plan: Plan, member: Array, state: Array) -> Array:
    """`plan.log_policy[member, state]`. Each row is a lane of a model of just its outcomes."""
    problem, solved = Problem.of(plan.mdp, plan.settings), plan.solution
    if not plan.batch_shape:
        arrays, solved = jax.tree.map(lambda x: x[None], (problem.arrays, solved))
        problem = dataclasses.replace(problem, arrays=arrays)
    star, states, outcomes = problem.storage.around(state)

    def rows(x: Array | None, *index: Array) -> Array | None:
        if x is None:
            return None
        lane = member if len(x) > 1 else jnp.zeros_like(member)
        return everywhere(x)[lane.reshape(-1, *(1,) * (index[0].ndim - 1 if index else 0)), *index]

    def alike(x: Array | None) -> Array | None:
        return None if x is None else jnp.broadcast_to(x[:, None], (*states.shape, *x.shape[1:]))

    def by_outcome(x: Array | None) -> Array | None:
        found = rows(None if x is None else x.reshape(len(x), -1), jnp.maximum(outcomes, 0))
        return alike(None if found is None else jnp.where(outcomes < 0, False, found))

    given = problem.arrays
    changes: dict[str, Any] = {
        name: by_outcome(getattr(given, name))
        for name in ("probability", "outcome_reward", "terminated")
    }
    changes |= {
        name: alike(rows(getattr(given, name), state)) for name in ("reward", "action_prior")
    }
    changes |= {
        name: rows(getattr(given, name), states)
        for name in ("terminal", "initial", "terminal_value")
    }
    changes |= {
        name: rows(getattr(given, name))
        for name in ("temperature", "discount", "leak", "risk", "valid")
    }
    tables: dict[str, Any] = {
        name: rows(getattr(solved, name), states) for name in ("offset", "relative", "tie")
    }
    tables |= {name: rows(getattr(solved, name)) for name in ("status", "level")}

    def kernel(problem: Problem, solution: Solution) -> Array:
        log_policy = jnp.concatenate(Policy.of(problem, solution, 1).choice.log_policy)
        return nan_unless(solution.status == Status.CONVERGED, log_policy[:, 0].T)

    excerpt = dataclasses.replace(
        problem, storage=star, arrays=dataclasses.replace(given, **changes)
    )
    return over_lanes(kernel, excerpt, Solution(**tables))
