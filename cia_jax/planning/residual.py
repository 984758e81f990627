"""How far a guess is from the stationary values, and how much of that is rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..model.storage import Actions
from ..numerics.pieces import each, total
from ..numerics.softmax import finite_part
from .backup import Backup
from .chain import Chain


class Residual(NamedTuple):
    """The backup, linearised at a guess. Arrays are `[S, L]`."""

    change: Array
    """What one backup adds to the guess."""
    floor: Array
    """The rounding in `change`."""
    size: Array
    """The size of each value, or of the terms that make it up if they are larger."""
    chain: Chain

    @property
    def doubt(self) -> Array:
        """The residual, floored at rounding."""
        return jnp.maximum(jnp.abs(self.change), self.floor)

    @property
    def rounding(self) -> Array:
        """The rounding that reaches a state, from itself or from others."""
        return jnp.minimum(self.floor.max(0), jnp.finfo(self.size.dtype).eps * self.size)


def residual(backup: Backup, centred: Backup, offset: Array, relative: Array) -> Residual:
    """The residual at `offset + relative`, given `centred = backup.centred(offset)`."""
    alive, eps = relative > -jnp.inf, jnp.finfo(offset.dtype).eps
    change = jnp.where(alive, centred.sweep(relative, precise=True) - relative, 0)
    policy = centred.choose(centred.action_values(relative)).policy
    terms = total(each(jnp.multiply, policy, _term_sizes(backup, offset))) + eps * jnp.abs(offset)
    if backup.exact or backup.weight is not None or backup.count is not None:
        terms += backup.temperature * (total(policy) > 0)
    chain = Chain.of(backup, centred.believed(relative), policy)
    return Residual(change, eps / 2 * terms, jnp.maximum(jnp.abs(offset), terms), chain)


def _term_sizes(backup: Backup, offset: Array) -> Actions:
    dynamics = backup.transitions
    sizes = each(
        lambda r, lost: jnp.abs(finite_part(r)) + jnp.abs((backup.leak + lost) * offset),
        backup.reward,
        dynamics.shortfall,
    )
    for weights, terms in (
        (dynamics.onward, backup.rise(offset)),
        (dynamics.probability, backup.payoff),
    ):
        if terms is not None:
            weighted = jax.tree.map(lambda p, x: p * jnp.abs(finite_part(x)), weights, terms)
            sizes = each(jnp.add, sizes, dynamics.storage.add_up(weighted))
    return sizes
