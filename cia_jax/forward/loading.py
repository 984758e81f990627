"""Loading trips on a batch of goals, a group at a time, and adding up their flows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..model import checks
from ..model.mdp import MDP
from ..numerics.control_flow import anywhere
from ..numerics.failure import nan_unless
from ..numerics.softmax import finite_part
from ..numerics.unstable import is_traced
from ..planning.options import Options, batch_shape, options_of
from ..planning.plan import Plan
from ..planning.routed import Routes, by_links
from ..planning.solution import RUNNING, Status
from ..planning.solve import plan_of
from .marginals import occupancy

# Goals that need a table of their policies are taken in groups of about this many numbers.
_GROUP_NUMBERS = 2**24
NEVER_ARRIVES = len(Status)
"""The status of a plan that was solved, but under which trips that have a route do not arrive."""


class Trips(NamedTuple):
    """Arrays `[R]`: so many trips start in a state, towards the goal of a member of the batch."""

    member: Array
    state: Array
    number: Array


class Load(NamedTuple):
    """What `assignment.Flows` reports, and the worst status of any goal's solve."""

    state_action: Array
    value: Array
    status: Array


def load(mdp: MDP, options: Options, trips: Trips) -> Load:
    """From one factorisation where that can be vouched for, and otherwise from whole plans."""

    def general() -> Load:
        exits, temperature = options.exit_probability, options.temperature
        discounted = options.horizon is None and (is_traced(exits) or bool(np.asarray(exits).any()))
        may_be_cold = is_traced(temperature) or not np.asarray(temperature).any()
        return _from_plans(mdp, options, trips, discounted, may_be_cold)

    if not (mdp.certain and by_links(mdp, options)):
        return general()
    value, status = _start_values(mdp, options, trips)

    def shared() -> Load:
        return _from_values(mdp, options, trips, value, status)

    declined = anywhere(status == RUNNING) if is_traced(status) else int(status) == RUNNING
    try:
        declined = bool(declined)
    except jax.errors.ConcretizationTypeError:  # Under `jit`, both have to be compiled.
        return lax.cond(declined, general, shared)
    return general() if declined else shared()


@jax.jit
def _start_values(mdp: MDP, options: Options, trips: Trips) -> tuple[Array, Array]:
    high, low, status = Routes.of(mdp, options).values(trips.member, trips.state)
    return high + low, status


@jax.jit
def _from_values(mdp: MDP, options: Options, trips: Trips, value: Array, status: Array) -> Load:
    """The flow on a link is the derivative of the trips' total value in the link's reward."""
    temperature = options.temperature

    def total(reward: Array) -> tuple[Array, Array]:
        routes = Routes.of(dataclasses.replace(mdp, reward=reward), options)
        log_z = finite_part(value) / lax.stop_gradient(temperature)
        worth = temperature * (log_z + routes.change(trips.member, trips.state))
        return (trips.number * worth).sum(), worth

    reward = jnp.broadcast_to(mdp.reward, (mdp.n_states, mdp.n_actions))
    flow, worth = jax.grad(total, has_aux=True)(reward.astype(temperature.dtype))
    # Rounding can take either sign where next to nothing passes.
    flow -= lax.stop_gradient(jnp.minimum(flow, 0))
    return _checked(Load(flow, jnp.where(value == -jnp.inf, value, worth), status), trips)


@jax.jit(static_argnums=(3, 4))
def _from_plans(
    mdp: MDP, options: Options, trips: Trips, discounted: bool, may_be_cold: bool
) -> Load:
    (n_goals,), size = batch_shape(mdp, options), mdp.n_states
    each = size * mdp.n_actions * (options.horizon or 1)
    width = int(np.clip(_GROUP_NUMBERS // each, 1, n_goals))

    def add(sums: Load, first: Array) -> tuple[Load, None]:
        members, place = jnp.minimum(first + jnp.arange(width), n_goals - 1), trips.member - first
        inside = (place >= 0) & (place < width)
        at = jnp.clip(place, 0, width - 1), trips.state
        endings = mdp.terminal, mdp.exits, options.terminal_value
        terminal, exits, last = jax.tree.map(lambda x: x[members] if x.ndim > 1 else x, endings)
        own = dataclasses.replace(mdp, terminal=terminal, exits=exits)
        own = _without_traps(own, last) if discounted else own
        plan = plan_of(own, dataclasses.replace(options, terminal_value=last))
        driven = _driven(plan) if discounted or may_be_cold else plan
        value, worth = (x.value.reshape(width, -1, size) for x in (plan, driven))
        routed = inside & (value[:, 0][at] > -jnp.inf)
        start = jnp.zeros((width, size), trips.number.dtype).at[at].add(routed * trips.number)
        found = occupancy(
            dataclasses.replace(driven, mdp=dataclasses.replace(driven.mdp, given_initial=start))
        )
        stranded = jnp.where(worth == -jnp.inf, found.state.reshape(worth.shape), 0).sum((1, 2))
        arrives = driven.converged & (stranded <= 1e-6 * start.sum(1))
        status = jnp.where(plan.converged & ~arrives, NEVER_ARRIVES, plan.status).max()
        flow = sums.state_action + found.state_action.reshape(-1, size, mdp.n_actions).sum(0)
        value = jnp.where(inside, value[:, 0][at], sums.value)
        return Load(flow, value, jnp.maximum(sums.status, status)), None

    nothing = jnp.zeros((size, mdp.n_actions), trips.number.dtype), jnp.zeros_like(trips.number)
    firsts = jnp.arange(0, n_goals, width, dtype=jnp.int32)
    return _checked(lax.scan(add, Load(*nothing, jnp.int32(0)), firsts)[0], trips)


def _without_traps(mdp: MDP, last: Array | None) -> MDP:
    """Under a discount, a place with no way on to the goal would have a value, and draw trips."""
    given = lax.stop_gradient(mdp)
    free = jax.tree.map(
        lambda x: jnp.where(x == -jnp.inf, x, 0), (given.reward, given.outcome_reward)
    )
    free = given.replace(reward=free[0], outcome_reward=free[1])
    q = plan_of(free, options_of(free, temperature=0, discount=1, terminal_value=last)).q
    return dataclasses.replace(mdp, reward=jnp.where(q == -jnp.inf, q, mdp.reward))


def _driven(plan: Plan) -> Plan:
    """A plan with the same policy, whose visits count every step whatever the discount.

    At temperature 0 it takes the fewest steps among the best ways, and so no lap of a free loop.
    """
    cold, last = plan.temperature == 0, plan.options.terminal_value
    reward = jnp.where(cold & (plan.policy > 0), -1, plan.log_policy)
    mdp = plan.mdp.replace(reward=None, outcome_reward=None, action_prior=None)
    given: Any = {"horizon": plan.horizon, "step_reward": reward}
    if plan.horizon is None:
        mdp, given = mdp.replace(reward=reward), {"discount": 1}
    temperature = jnp.where(cold, 0, jnp.ones_like(plan.temperature))
    return plan_of(mdp, options_of(mdp, temperature=temperature, terminal_value=last, **given))


def _checked(found: Load, trips: Trips) -> Load:
    valid = checks.WEIGHT.accepts(trips.number).all()
    status = jnp.where(valid, found.status, jnp.int32(Status.BAD_INPUT))
    ok = status == Status.CONVERGED
    return Load(nan_unless(ok, found.state_action), nan_unless(ok, found.value), status)
