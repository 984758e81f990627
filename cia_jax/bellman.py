"""The equations of control as inference. Every solver, derivative and sampler calls these.

    Q(s, a)  = E[r + γ V(s')]                           soft backup
             = β log E exp((γ^t r + V(s')) / β)         exact backup
             = (1/λ) log E exp(λ (r + γ V(s')))         soft backup with a risk λ
    V(s)     = β log Σ_a w(a|s) exp(Q(s, a) / β)
    π(a|s)   = w(a|s) exp((Q(s, a) − V(s)) / β)

β is the temperature, γ the discount and w the prior over actions. The part of r that all outcomes
share comes out of each expectation. `terms.discounting_evidence` multiplies it by γ^t beforehand.

Every array ends in an axis of lanes, one for each member of the batch, and `Actions` and `Outcomes`
reduce over their first axis.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .model.dynamics import Dynamics
from .model.storage import Actions, Lanes, Outcomes, States
from .numerics.pieces import where, zeros_like
from .numerics.records import record, static
from .numerics.softmax import (
    Distribution,
    boltzmann,
    discounted,
    finite_part,
    levelled,
    lower_bound,
    scale,
    soft_maximum,
)


@record
class Prior:
    """`w(a|s) = weight / count`, where None stands for 1."""

    weight: Actions | Array | None = None
    count: States | None = None
    """Under the uniform prior, the number of allowed actions."""


@record
class Terms:
    """The symbols of the equations, at one step. `planning.terms` makes them from a model."""

    dynamics: Dynamics
    reward: Actions
    """r: −inf for a forbidden action."""
    payoff: Outcomes | None
    """What an outcome itself pays, beside V(s'). Where outcomes are averaged, it is part of r."""
    allowed: Actions
    prior: Prior
    terminal: States
    terminal_value: States
    temperature: Lanes
    discount: Lanes | None
    """None stands for 1, as it does in the exact backup once its rewards are discounted."""
    exit_probability: Lanes
    """`1 − γ`, with the digits that γ itself would lose."""
    risk: Lanes | None
    exact: bool = static()
    precise: bool = static()
    """Whether V keeps the share of an action whose probability is below the rounding of 1."""
    tie: States | None = None
    """Values that are this close to the best count as the best."""

    @property
    def averages(self) -> bool:
        """Whether outcomes are reduced by their mean."""
        return not self.exact and self.risk is None


def outcome_values(terms: Terms, value: States) -> Outcomes:
    """`payoff + γ V(s')`, with no next value after an outcome that ends the episode."""
    dynamics = terms.dynamics
    worth = dynamics.at_next_state(scale(terms.discount, value))
    worth = worth if terms.payoff is None else worth + terms.payoff
    if terms.exact and terms.tie is not None:  # This backup picks among outcomes, so they can tie.
        return levelled(worth, dynamics.probability, dynamics.storage.at_state(terms.tie))
    return worth


def action_values(terms: Terms, value: States) -> Actions:
    """Q, from the next step's V."""
    reward, dynamics = terms.reward, terms.dynamics
    if terms.exact:
        return reward + dynamics.soft_mean(outcome_values(terms, value), terms.temperature)
    if terms.risk is not None:
        return reward + dynamics.certainty_equivalent(outcome_values(terms, value), terms.risk)
    return reward + scale(terms.discount, dynamics.expect(value))


def soft_value(
    q: Actions | Array, temperature: Lanes, prior: Prior, precise: bool = False
) -> Array:
    """`V = β log Σ_a w exp(Q/β)`, which at β = 0 is the largest Q."""
    return soft_maximum(q, temperature, prior.weight, prior.count, precise)


def soft_policy(
    q: Actions | Array,
    temperature: Lanes,
    prior: Prior,
    best: Array | None = None,
    keep: Callable | None = None,
) -> Distribution:
    """`π = w exp((Q − V)/β)`. At β = 0, actions that reach `best` share it in proportion to w."""
    return boltzmann(q, temperature, prior.weight, best, keep)


def backup(terms: Terms, value: States) -> States:
    """V, from the next step's V."""
    storage, prior = terms.dynamics.storage, terms.prior
    if terms.exact and prior.weight is None and storage.by_term:
        # Two soft maxima at one temperature are one, over all outcomes, which needs one logarithm.
        q = storage.as_actions(terms.reward + outcome_values(terms, value))
        prior = Prior(storage.as_actions(terms.dynamics.probability), prior.count)
    else:
        q = action_values(terms, value)
    acting = soft_value(q, terms.temperature, prior, terms.precise)
    return where(terms.terminal, terms.terminal_value, acting)


def greedy_backup(terms: Terms, value: States) -> States:
    """`backup` at β = 0, without its exponentials."""
    return where(terms.terminal, terms.terminal_value, action_values(terms, value).max())


def policy(
    terms: Terms, q: Actions, best: States | None = None, keep: Callable | None = None
) -> Distribution:
    """π at every state. A terminal state has nothing to choose.

    `best` is the least Q that counts as the largest. By default it follows from `terms.tie`.
    `keep` is as for `boltzmann`.
    """
    if best is None and terms.tie is not None:
        best = q.max() - terms.dynamics.storage.at_rows(lax.stop_gradient(terms.tie))
    probability, log = soft_policy(q, terms.temperature, terms.prior, best, keep)
    return Distribution(where(terms.terminal, 0, probability), where(terms.terminal, -jnp.inf, log))


def tilted_dynamics(terms: Terms, value: States) -> Dynamics:
    """The dynamics as the backup weighs them, which is Q's derivative in each outcome's value.

    That is `p(s') exp(V(s')/β)`, normalised, for the exact backup: the posterior's dynamics, which
    count on luck. With a risk it is `p(s') exp(λ γ V(s'))`, and otherwise it is p itself.
    """
    dynamics = terms.dynamics
    if terms.averages:
        return dynamics
    worth, real = outcome_values(terms, value), dynamics.probability
    if terms.exact:
        tilted = boltzmann(worth, terms.temperature, real).probability
        return dynamics.reweighted(tilted, zeros_like(dynamics.excess))
    tilted = boltzmann(scale(terms.risk, worth), jnp.ones_like(terms.temperature), real).probability
    mass = 1 + dynamics.storage.at_action(dynamics.excess)
    return dynamics.reweighted(mass * tilted, dynamics.excess)


def evidence_lower_bound(terms: Terms, value: States, policy: Distribution) -> States:
    """`E_π Q − β KL(π ‖ w)`: at most V, for any policy π.

    The best policy makes it tight, so with π held fixed it has V's derivative, even at ties.
    """
    q, prior = action_values(terms, value), terms.prior
    acting = lower_bound(policy, q, terms.temperature, prior.weight, prior.count)
    return where(terms.terminal, finite_part(terms.terminal_value), acting)


def tilted_expectation(terms: Terms, value: States, x: States) -> Actions:
    """`E x(s')` in the exact backup's tilted dynamics, for a finite `x`, without forming them."""
    return jax.jvp(lambda value: action_values(terms, value), (value,), (x,))[1]


def expected_return(terms: Terms, policy: Distribution, later: Actions | float = 0.0) -> States:
    """`G = E_π [r + γ E G(s')]`, given `E G(s')`. Without that, it is what one step earns."""
    gain = terms.reward + scale(terms.discount, later)
    gain = gain if terms.payoff is None else gain + terms.dynamics.mean(terms.payoff)
    taken = policy.log > -jnp.inf
    mean = where(taken, scale(policy.probability, gain), 0).sum()
    return where(terms.terminal, terms.terminal_value, where(taken.max(), mean, -jnp.inf))


def entropy(terms: Terms, policy: Distribution, later: States) -> States:
    """`H = E_π [−log π + γ E H(s')]`, from the next step's H."""
    onward = (policy.probability * terms.dynamics.pull(later)).sum()
    return policy.entropy + discounted(terms.discount, onward)
