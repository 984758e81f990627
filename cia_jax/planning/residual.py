"""How far a guess is from the stationary values, and how much of that is rounding."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from .. import bellman
from ..bellman import Terms
from ..model.dynamics import Dynamics
from ..model.storage import Actions, States
from ..numerics.pieces import where
from ..numerics.softmax import Distribution, finite_part, log_of
from .centring import centred, rise
from .chain import Chain

# Values that are equal come out within this many roundings of each other.
_TIED_ROUNDINGS = 16
# At most this share of a value is ever kept in its low part's terms. See `copied`.
MOST_COPIED = 2.0**-12


def precision(dtype: jnp.dtype) -> float:
    """The residual at which a solve stops by default, as a share of the terms that make it up."""
    return max(4 * float(jnp.finfo(dtype).eps), 2e-13)


def copied(offset: Array, relative: Array) -> Array:
    """The size of a residual's terms where the backup merely copies a value to its neighbour."""
    return 2.0**-22 * jnp.abs(offset) + 8 * jnp.abs(finite_part(relative))


class Residual(NamedTuple):
    """The backup, linearised at a guess. Arrays are `[S, L]`."""

    change: Array
    """What one backup adds to the guess."""
    earned: Array
    """The size of what the policy earns in one step. Its sum along the chain is a state's scale."""
    size: Array
    """The size of all the terms of `change`, to which its roundoff is proportional."""
    q: Actions
    policy: Distribution
    chain: Chain
    centred: Terms

    @classmethod
    def of(cls, terms: Terms, offset: States, relative: States, tie: States | None = None) -> Self:
        """At `offset + relative`.

        With `tie`, it is the residual of the policy that shares among choices so close to the best.
        """
        shaped, limits = centred(terms, offset), jnp.finfo(offset.dtype)
        tied, backed_up = dataclasses.replace(shaped, tie=tie), bellman.backup(shaped, relative)
        q, dynamics = bellman.action_values(tied, relative), bellman.tilted_dynamics(tied, relative)
        policy = bellman.policy(tied, q)
        if tie is not None:
            shared = (tie > 0) & (backed_up > -jnp.inf)
            backed_up = jnp.where(shared, _earned_by(tied, dynamics, policy, relative), backed_up)
        earned, shifts = (
            (policy.probability * sizes).sum() for sizes in _sizes(terms, shaped, dynamics, offset)
        )
        bonus = terms.temperature * abs(
            policy.relative_entropy(terms.prior.weight, terms.prior.count)
        )
        # Nothing smaller than this last term keeps its digits.
        earned += bonus + 4 * limits.tiny / limits.eps
        earned += jnp.where(terms.terminal, jnp.abs(offset), 0)
        change = jnp.where(relative > -jnp.inf, backed_up - relative, 0)
        size = earned + shifts + copied(offset, relative)
        chain = Chain.of(terms, dynamics, policy.probability)
        return cls(change, earned, size, q, policy, chain, shaped)

    @property
    def roundoff(self) -> States:
        """The rounding in `change`."""
        return jnp.finfo(self.size.dtype).eps * self.size

    @property
    def bound(self) -> States:
        """The residual bound: the size of `change`, but no less than its roundoff allows."""
        return jnp.maximum(jnp.abs(self.change), self.roundoff / 2)

    @property
    def tie(self) -> States:
        """At temperature 0, how far apart equal action values may have come out."""
        # Errors in neighbouring values mostly cancel, so ties are far closer than the error bound.
        tie = _TIED_ROUNDINGS * self.roundoff + 4 * jnp.abs(self.change)
        return jnp.where(self.centred.temperature == 0, tie, 0)

    def stopped(self, states: States, change: States) -> Self:
        """With episodes ending in these states, whose residual is then `change`."""
        change = jnp.where(states, change, self.change)
        return self._replace(change=change, chain=self.chain.stopped(states))


def _earned_by(tied: Terms, dynamics: Dynamics, policy: Distribution, relative: States) -> States:
    """The backup of a policy that counts near ties as ties, at its choices' real worth."""
    value = bellman.evidence_lower_bound(tied, relative, policy)
    if not tied.exact:
        return value
    real = bellman.outcome_values(dataclasses.replace(tied, tie=None), relative)
    less = finite_part(real) - finite_part(bellman.outcome_values(tied, relative))
    return value + (policy.probability * dynamics.mean(less)).sum()


def _sizes(
    terms: Terms, shaped: Terms, dynamics: Dynamics, offset: States
) -> tuple[Actions, Actions]:
    """For each action, the size of what it earns, and of the other terms that are rounded."""
    storage, earned = dynamics.storage, abs(finite_part(terms.reward))
    if terms.payoff is not None:
        earned += storage.dot(dynamics.probability, abs(finite_part(terms.payoff)))

    others = abs((terms.exit_probability + dynamics.shortfall) * offset)
    if (gain := rise(terms, offset)) is not None:
        others += storage.dot(dynamics.onward, abs(finite_part(gain)))
    # A soft mean, over actions or over outcomes, rounds in proportion to its own temperature.
    real, unit = terms.dynamics.probability, terms.temperature / 4
    for part in terms.prior.weight, terms.prior.count:
        if part is not None:
            others += unit * abs(log_of(part))
    if terms.exact:
        others += storage.add_up(unit * real * (real < 1))
    elif terms.risk is not None and shaped.payoff is not None:
        reach = 1 / jnp.abs(terms.risk)
        others += storage.add_up(where((real > 0) & (2 * abs(shaped.payoff) > reach), reach, 0))
    return earned, others
