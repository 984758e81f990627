"""The terms of the Bellman equations, made from a problem and adapted to a step or a solver."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..bellman import Prior, Terms
from ..model.dynamics import Dynamics
from ..model.storage import Actions, Outcomes, States
from ..numerics.pieces import where
from ..numerics.softmax import scale
from .problem import Problem


def terms_of(problem: Problem) -> Terms:
    """From a problem with one axis of lanes."""
    storage, mdp, options = problem.storage, problem.mdp, problem.options
    dynamics = Dynamics.of(storage, mdp.probability, mdp.terminated, problem.eps)
    given = options.temperature, options.discount, options.exit_probability, options.risk
    temperature, discount, exit_probability, risk = jax.tree.map(storage.per_lane, given)
    last = options.terminal_value
    zero = jnp.zeros((1, mdp.n_states), temperature.dtype)
    terminal_value = storage.per_state(zero if last is None else last)

    possible, payoff = dynamics.probability > 0, None
    if mdp.outcome_reward is not None:
        payoff = storage.per_outcome(mdp.outcome_reward)
    if mdp.exits is not None:
        closed = storage.at_next_state(
            storage.per_state(jnp.where(mdp.exits | mdp.terminal, zero, -jnp.inf))
        )
        payoff = added(payoff, where(dynamics.terminated, closed, 0))
    if payoff is not None:
        possible &= payoff > -jnp.inf
    if dynamics.terminated is not None and last is not None:
        collected = storage.at_next_state(scale(discount, terminal_value))
        payoff = added(payoff, where(dynamics.terminated, collected, 0))

    reward = storage.per_action(mdp.reward)
    allowed, weight = storage.by_action(possible.max(), False) & (reward > -jnp.inf), None
    if mdp.action_prior is not None:
        weight = storage.per_action(mdp.action_prior)
        allowed, weight = allowed & (weight > 0), where(weight > 0, weight, 1)
    reward, exact = where(allowed, reward, -jnp.inf), options.backup == "exact"
    if payoff is not None and not exact and risk is None:
        reward, payoff = reward + dynamics.mean(payoff), None
    return Terms(
        dynamics=dynamics,
        reward=reward,
        payoff=payoff,
        allowed=allowed,
        prior=Prior(weight, _count(allowed, zero) if options.prior == "uniform" else None),
        terminal=storage.at_rows(storage.per_state(mdp.terminal)),
        terminal_value=storage.at_rows(terminal_value),
        temperature=temperature,
        discount=discount,
        exit_probability=zero[:, 0] if exit_probability is None else exit_probability,
        risk=risk,
        exact=exact,
        precise=options.horizon is None,
    )


def with_step_reward(terms: Terms, step_reward: Array | None, step: Array) -> Terms:
    """With that step of `[L, T, S, A]` added to the reward."""
    if step_reward is None:
        return terms
    extra = terms.dynamics.storage.per_action(step_reward, step)
    allowed, count = terms.allowed & (extra > -jnp.inf), terms.prior.count
    prior = Prior(terms.prior.weight, None if count is None else _count(allowed, count))
    return replace(terms, reward=terms.reward + extra, allowed=allowed, prior=prior)


def discounting_evidence(terms: Terms, step: Array | int) -> Terms:
    """The exact backup discounts the evidence at a step, and not the value after it."""
    if not terms.exact or terms.discount is None:
        return terms
    factor = jnp.where(step == 0, 1, lax.pow(terms.discount, jnp.maximum(step, 1)))
    earned = terms.reward, terms.payoff, terms.terminal_value
    reward, payoff, last = jax.tree.map(lambda x: scale(factor, x), earned)
    return replace(terms, reward=reward, payoff=payoff, terminal_value=last, discount=None)


def with_exit_value(terms: Terms, extra: float) -> Terms:
    """With every outcome that ends the episode worth `extra` more."""
    if terms.dynamics.terminated is None:
        return terms
    exits = where(terms.dynamics.terminated, jnp.asarray(extra, terms.temperature.dtype), 0)
    if terms.averages:
        return replace(terms, reward=terms.reward + terms.dynamics.mean(exits))
    return replace(terms, payoff=added(terms.payoff, exits))


def for_loops(terms: Terms) -> Terms:
    """In the form that runs quickest inside a loop."""
    return terms.dynamics.storage.for_loops(terms)


def zero_values(terms: Terms) -> States:
    """A value of 0 for every state and lane."""
    # Not a literal, on which XLA would spend seconds of compilation folding reductions.
    zero = 0 * lax.stop_gradient(terms.temperature)
    return jnp.broadcast_to(zero, (len(terms.terminal), len(zero)))


def added(a: Outcomes | None, b: Outcomes | None) -> Outcomes | None:
    """The sum, in which None is 0."""
    return b if a is None else a if b is None else a + b


def _count(allowed: Actions, like: Array) -> States:
    return jnp.maximum(allowed.astype(like.dtype).sum(), 1)
