"""Where a plan goes: the forward pass, which is the transpose of the backward one."""

import jax
import jax.numpy as jnp
from jax import Array

from ..model.storage import Actions
from ..model.transitions import Transitions
from ..numerics.failure import nan_unless
from ..numerics.records import record
from ..planning.plan import Plan, has_posterior, over_members, require_plan, start_distribution
from ..planning.policy import Policy
from ..planning.problem import Problem
from ..planning.solution import Solution, Status
from ..planning.stages import Stage, walk


@record
class Marginals:
    """Probabilities at each step or, with no horizon, expected discounted visits."""

    state: Array
    """`[..., T+1, S]` or `[..., S]`. An episode counts once, at the step and state of its end."""
    state_action: Array
    """`[..., T, S, A]` or `[..., S, A]`."""


def occupancy(plan: Plan) -> Marginals:
    """Where the policy goes in the real dynamics, starting from `initial`."""
    return _marginals(require_plan(plan), False)


def posterior(plan: Plan) -> Marginals:
    """The smoothing marginals, given that every step was optimal. Needs the exact backup.

    The evidence bends the start and the dynamics as well as the choice of actions.
    """
    require_plan(plan).require_posterior("posterior")
    return _marginals(plan, True)


@jax.jit(static_argnums=1)
def _marginals(plan: Plan, believed: bool) -> Marginals:
    plan.require_room_for_actions("the marginals")

    def kernel(problem: Problem, solution: Solution) -> Marginals:
        start, ok = origin(problem, solution, believed)
        run = _visits if plan.horizon is None else _probabilities
        return jax.tree.map(lambda x: nan_unless(ok, x), run(problem, solution, start, believed))

    return over_members(kernel, plan)


def origin(problem: Problem, solution: Solution, believed: bool) -> tuple[Array, Array]:
    """The distribution of the first state, `[S, L]`, and the lanes in which there is one."""
    if believed:
        start, log_evidence = start_distribution(problem, solution)
        return start, has_posterior(problem, solution) & (log_evidence > -jnp.inf)
    shape = problem.storage.n_states, len(problem.arrays.temperature)
    return jnp.broadcast_to(problem.arrays.initial.T, shape), solution.status == Status.CONVERGED


def _ended(dynamics: Transitions, flow: Actions) -> Array | float:
    return 0.0 if dynamics.terminated is None else dynamics.endings().push(flow)


def _probabilities(problem: Problem, solution: Solution, start: Array, believed: bool) -> Marginals:
    def visit(going: Array, at: Stage) -> tuple[Array, tuple]:
        dynamics = at.backup.believed(at.ahead) if believed else at.plain.transitions
        flow = [going * policy for policy in at.choice.policy]
        going = dynamics.push(flow)
        return going, (going + _ended(dynamics, flow), jnp.concatenate(flow))

    _, (later, state_action) = walk(problem, solution, visit, start)
    return Marginals(jnp.concatenate([start.T[:, None], later], axis=1), state_action)


def _visits(problem: Problem, solution: Solution, start: Array, believed: bool) -> Marginals:
    plan = Policy.of(problem, solution)
    chain, visits = plan.chain(believed), plan.expected_visits(start, believed)
    # Rounding can take either sign where next to nothing arrives.
    visits -= jax.lax.stop_gradient(jnp.minimum(visits, 0))
    state = visits + _ended(chain.transitions, [flow * visits for flow in chain.flow])
    acting = jnp.where(plan.resting, 0, visits)
    return Marginals(state.T, jnp.concatenate([acting * p for p in plan.choice.policy]).T)
