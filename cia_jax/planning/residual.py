"""How far a guess is from the stationary values, and how much of that is rounding."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..model.storage import Actions
from ..model.transitions import Transitions
from ..numerics.pieces import each, total
from ..numerics.softmax import finite_part, weigh
from .backup import Backup, Choice
from .chain import Chain

# Values that are equal come out within this many roundings of each other.
_TIED_ROUNDINGS = 16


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
        """At `offset + relative`. With `tie`, it is the residual of the policy that shares ties."""
        centred, alive = backup.centred(offset), relative > -jnp.inf
        limits, tied = jnp.finfo(offset.dtype), centred.tied(tie)
        choice, dynamics = tied.choose(centred.action_values(relative)), tied.believed(relative)
        backed_up = centred.sweep(relative, precise=True)
        if tie is not None:
            shared = (tie > 0) & ~backup.terminal
            backed_up = jnp.where(shared, _mean(centred, dynamics, choice, relative), backed_up)
        earned, shifts = (
            total(each(jnp.multiply, choice.policy, sizes))
            for sizes in _sizes(backup, centred, dynamics, offset)
        )
        earned += backup.temperature * total(
            each(lambda p, log: -p * finite_part(log), choice.policy, choice.log_policy)
        )
        # Nothing smaller than this keeps its digits.
        earned += jnp.where(backup.terminal, jnp.abs(offset), 0) + 4 * limits.tiny / limits.eps
        terms = earned + shifts + limits.eps * jnp.abs(offset)
        change = jnp.where(alive, backed_up - relative, 0)
        return cls(
            change, earned, terms, choice, Chain.of(backup, dynamics, choice.policy), centred
        )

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


def _mean(centred: Backup, dynamics: Transitions, choice: Choice, relative: Array) -> Array:
    """The mean of Q over tied actions, and for the exact backup over tied outcomes too."""
    q = choice.q
    if centred.exact:
        q = each(jnp.add, centred.reward, dynamics.mean(centred.outcome_values(relative)))
    return total(each(weigh, choice.policy, q))


def _sizes(
    backup: Backup, centred: Backup, dynamics: Transitions, offset: Array
) -> tuple[Actions, Actions]:
    """For each action, the size of what it earns, and of the other terms that are rounded."""
    storage, temperature = dynamics.storage, backup.temperature

    def mean_size(weights: list, terms: list | None) -> Actions | None:
        sizes = terms and jax.tree.map(lambda p, x: p * jnp.abs(finite_part(x)), weights, terms)
        return sizes and storage.add_up(sizes)

    def added(*parts: Actions | None) -> Actions:
        return each(lambda *xs: sum(xs[1:], xs[0]), *filter(None, parts))

    prior = backup.weight and [temperature * jnp.abs(jnp.log(w)) for w in backup.weight]
    if backup.count is not None:
        prior = [temperature * jnp.log(backup.count)] * len(backup.reward)
    reward = [jnp.abs(finite_part(r)) for r in backup.reward]
    lost = [jnp.abs((backup.leak + lost) * offset) for lost in dynamics.shortfall]

    # A soft maximum over outcomes rounds in proportion to its own temperature.
    spread, real = None, backup.transitions.probability
    if backup.exact:
        spread = storage.add_up(jax.tree.map(lambda p: temperature * p * (p < 1), real))
    elif backup.risk is not None and centred.payoff is not None:
        reach = 1 / jnp.abs(backup.risk)
        spread = storage.add_up(
            jax.tree.map(
                lambda p, x: jnp.where((p > 0) & (reach < 2 * jnp.abs(x)), reach, 0),
                real,
                centred.payoff,
            )
        )
    return (
        added(reward, mean_size(dynamics.probability, backup.payoff), prior),
        added(lost, mean_size(dynamics.onward, backup.rise(offset)), spread),
    )
