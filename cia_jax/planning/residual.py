"""How far a guess is from the stationary values, and how much of that is rounding."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..model.storage import Actions, Outcomes
from ..model.transitions import Transitions
from ..numerics.pieces import each, total
from ..numerics.softmax import finite_part
from .backup import Backup, Choice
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
    terms: Array
    """The size of all the terms of `change`, to which its rounding is proportional."""
    choice: Choice
    chain: Chain
    centred: Backup

    @classmethod
    def of(cls, backup: Backup, offset: Array, relative: Array, tie: Array | None = None) -> Self:
        """At `offset + relative`.

        With `tie`, it is the residual of the policy that shares among choices so close to the best.
        """
        centred, limits = backup.centred(offset), jnp.finfo(offset.dtype)
        tied, backed_up = centred.tied(tie), centred.sweep(relative, precise=True)
        choice, dynamics = tied.choose(tied.action_values(relative)), tied.believed(relative)
        if tie is not None:
            shared = (tie > 0) & (backed_up > -jnp.inf)
            backed_up = jnp.where(shared, _earned_by(tied, dynamics, choice, relative), backed_up)
        earned, shifts = (
            total(each(jnp.multiply, choice.policy, sizes))
            for sizes in _sizes(backup, centred, dynamics, offset)
        )
        # Nothing smaller than this last term keeps its digits.
        earned += backup.temperature * abs(backup.bonus(choice)) + 4 * limits.tiny / limits.eps
        earned += jnp.where(backup.terminal, jnp.abs(offset), 0)
        change = jnp.where(relative > -jnp.inf, backed_up - relative, 0)
        terms = earned + shifts + copied(offset, relative)
        chain = Chain.of(backup, dynamics, choice.policy)
        return cls(change, earned, terms, choice, chain, centred)

    @property
    def rounding(self) -> Array:
        """The rounding in `change`."""
        return jnp.finfo(self.terms.dtype).eps * self.terms

    @property
    def doubt(self) -> Array:
        """The size of the residual, floored at rounding."""
        return jnp.maximum(jnp.abs(self.change), self.rounding / 2)

    @property
    def tie(self) -> Array:
        """At temperature 0, how far apart equal action values may have come out."""
        # Errors in neighbouring values mostly cancel, so ties are far closer than the error bound.
        tie = _TIED_ROUNDINGS * self.rounding + 4 * jnp.abs(self.change)
        return jnp.where(self.centred.temperature == 0, tie, 0)

    def stopped(self, states: Array, change: Array) -> Self:
        """With episodes ending in these states, whose residual is then `change`."""
        change = jnp.where(states, change, self.change)
        return self._replace(change=change, chain=self.chain.stopped(states))


def _earned_by(tied: Backup, dynamics: Transitions, choice: Choice, relative: Array) -> Array:
    """The backup of a policy that counts near ties as ties, at its choices' real worth."""
    value = tied.bound(relative, choice)
    if not tied.exact:
        return value
    outcomes = tied.tied(None).outcome_values(relative), tied.outcome_values(relative)
    less = jax.tree.map(lambda real, level: finite_part(real) - finite_part(level), *outcomes)
    return value + total(each(jnp.multiply, choice.policy, dynamics.mean(less)))


def _sizes(
    backup: Backup, centred: Backup, dynamics: Transitions, offset: Array
) -> tuple[Actions, Actions]:
    """For each action, the size of what it earns, and of the other terms that are rounded."""
    storage, temperature = dynamics.storage, backup.temperature

    def mean_size(weights: Outcomes, terms: Outcomes) -> Actions:
        return storage.dot(weights, jax.tree.map(lambda x: abs(finite_part(x)), terms))

    earned = [[jnp.abs(finite_part(r)) for r in backup.reward]]
    if backup.payoff is not None:
        earned.append(mean_size(dynamics.probability, backup.payoff))

    others = [[jnp.abs((backup.leak + lost) * offset) for lost in dynamics.shortfall]]
    if (rise := backup.rise(offset)) is not None:
        others.append(mean_size(dynamics.onward, rise))
    # A soft mean, over actions or over outcomes, rounds in proportion to its own temperature.
    real, unit = backup.transitions.probability, temperature / 4
    if backup.weight is not None:
        others.append([unit * jnp.abs(jnp.log(w)) for w in backup.weight])
    if backup.count is not None:
        others.append([unit * jnp.log(backup.count)] * len(backup.reward))
    if backup.exact:
        others.append(storage.add_up(jax.tree.map(lambda p: unit * p * (p < 1), real)))
    elif backup.risk is not None and centred.payoff is not None:
        reach = 1 / jnp.abs(backup.risk)
        bent = jax.tree.map(lambda p, x: (p > 0) & (reach < 2 * abs(x)), real, centred.payoff)
        others.append(storage.add_up(jax.tree.map(lambda x: jnp.where(x, reach, 0), bent)))
    add = functools.partial(each, jnp.add)
    return functools.reduce(add, earned), functools.reduce(add, others)
