"""Asking `loops`, on the host, whether a policy gains for ever or is improper, and never ends."""

import functools

import jax.numpy as jnp
from jax import Array

from .. import bellman
from ..bellman import Terms
from ..numerics.control_flow import settle
from ..numerics.host import on_host
from ..numerics.pieces import zeros_like
from . import loops
from .convergence import Iterate
from .outcome_graph import Tables, by_pair, by_slot
from .residual import Residual
from .terms import with_exit_value


def inspected(
    terms: Terms,
    iterate: Iterate,
    probing: Array,
    now: Residual,
    resting: Array,
    rest_gap: Array,
    wanted: Array,
) -> tuple[Array, Array]:
    """The lanes that grow for ever, and the ties that let all episodes end: +inf where none can."""
    storage, relative = terms.dynamics.storage, iterate.relative
    tilted = now.chain.dynamics.probability
    worth = zeros_like(tilted) + storage.at_action(now.q)
    if terms.exact:
        worth = bellman.outcome_values(now.centred, relative) + storage.at_action(
            now.centred.reward
        )
    behaviour = loops.Behaviour(
        policy=by_pair(now.policy.probability),
        tilted=by_slot(storage, tilted),
        worth=by_slot(storage, worth),
        value=(iterate.offset + relative).T,
        resting=resting.T,
        rest_gap=rest_gap.T,
        probing=probing,
    )
    inspect = functools.partial(loops.inspect, terms.exact)
    grows, tie = on_host(inspect, (wanted, relative.T), Tables.of(terms), behaviour, wanted)
    if terms.risk is None:
        return grows, tie.T
    falling = _falling(now, relative, wanted & (terms.risk < 0))
    return grows, jnp.where(falling, jnp.inf, tie.T)


def _falling(now: Residual, relative: Array, lanes: Array) -> Array:
    """States that lose at each step however good it would be to get out, and so are worth −inf.

    To a cautious agent, that can be so of a loop that it is sure to leave.
    """
    # Finite, since +inf would meet −inf, and far beyond any value that could be resolved.
    wall = float(jnp.finfo(relative.dtype).max) ** 0.75
    hopeful, alive = with_exit_value(now.centred, wall), relative > -jnp.inf

    def losing(inside: Array) -> Array:
        ahead = bellman.backup(hopeful, jnp.where(inside | ~alive, relative, wall))
        return inside & (ahead - relative < -8 * now.roundoff)

    return settle(losing, lanes & alive & ~now.centred.terminal)
