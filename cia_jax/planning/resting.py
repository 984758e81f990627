"""The backup `max(0, V)` of states that may rest for ever, in a zero-reward end component."""

import jax.numpy as jnp
from jax import Array

from .. import bellman
from ..bellman import Terms
from .convergence import Iterate
from .residual import Residual
from .terms import for_loops


def residual_or_rest(
    terms: Terms, iterate: Iterate, may_rest: Array
) -> tuple[Residual, Array, Array]:
    """The residual of `max(0, backup)` where resting is allowed, who rests, and at what loss."""
    now = Residual.of(terms, iterate.offset, iterate.relative, iterate.tie)
    value, dead = iterate.offset + iterate.relative, iterate.relative == -jnp.inf
    rest_gap = jnp.where(may_rest, value + now.change, jnp.inf)
    resting = rest_gap <= _indifference(now, iterate)
    return now.stopped(resting | dead, jnp.where(dead, 0, -value)), resting, rest_gap


def backup_or_rest(now: Residual, iterate: Iterate, may_rest: Array, relative: Array) -> Array:
    """`max(0, backup)` where resting is allowed. A state that cannot end stays at −inf."""
    ahead = bellman.backup(for_loops(now.centred), relative)
    rests = may_rest & (iterate.offset + ahead <= _indifference(now, iterate))
    return jnp.where(
        iterate.relative == -jnp.inf, -jnp.inf, jnp.where(rests, -iterate.offset, ahead)
    )


def _indifference(now: Residual, iterate: Iterate) -> Array:
    """What going on must be worth to beat resting."""
    return jnp.maximum(iterate.tie, 4 * now.roundoff)
