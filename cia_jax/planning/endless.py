"""Telling infinite values from slow convergence when nothing is discounted.

Every claim rests on a certificate. The backup is monotone and commutes with adding a constant. So
if it raises each value in a set even when all that is outside the set is worth −inf, it raises
them for ever; and if it lowers each even when the outside is worth +inf, they fall for ever.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.fixpoint import settle, settle_within
from ..numerics.pieces import each, largest
from ..numerics.primitives import anywhere
from ..numerics.softmax import finite_part
from .backup import Backup
from .chain import Chain
from .residual import Residual


def ruined(backup: Backup, dead: Array) -> Array:
    """`dead`, and every state whose value it forces to −inf."""

    def spread(dead: Array) -> Array:
        return dead | (backup.sweep(jnp.where(dead, -jnp.inf, backup.zeros)) == -jnp.inf)

    return settle(spread, dead)


def way_out(backup: Backup, dead: Array) -> Array:
    """The return along some shortest way to the end of an episode, or −inf if there is none."""
    dynamics, storage = backup.transitions, backup.transitions.storage
    q = backup.action_values(jnp.where(dead, -jnp.inf, backup.zeros))
    reward = each(lambda q, r: jnp.where(q > -jnp.inf, r, q), q, backup.reward)

    def spread(found: Array) -> Array:
        ahead = jax.tree.map(
            lambda p, x: jnp.where(p > 0, x, -jnp.inf),
            dynamics.probability,
            backup.outcome_values(found),
        )
        best = storage.by_action([largest(group) for group in ahead], -jnp.inf)
        return jnp.where(dead | (found > -jnp.inf), found, largest(each(jnp.add, reward, best)))

    start = jnp.where(backup.leak > 0, backup.zeros, -jnp.inf)
    start = jnp.where(backup.terminal, backup.terminal_value, start)
    return settle(spread, jnp.where(dead, -jnp.inf, start))


def _change_within(backup: Backup, value: Array, wall: float) -> Callable[[Array], Array]:
    """The backup's change to `value`, as a function of the set outside which all is `wall`."""
    sealed, alive = backup.sealed(wall), value > -jnp.inf
    return lambda inside: (
        sealed.sweep(jnp.where(inside | ~alive, value, wall), precise=True) - finite_part(value)
    )


def _core(holds: Callable[[Array], Array], candidates: Array, limit: Array | int) -> Array:
    """The largest subset on which `holds(subset)`, or nothing if `limit` rounds do not find it."""
    core, settled = settle_within(lambda inside: inside & holds(inside), candidates, limit)
    return core & settled


def rising(backup: Backup, value: Array, margin: Array, among: Array, limit: Array | int) -> Array:
    """States that can keep among themselves while every value gains at least `margin`."""
    change = _change_within(backup, value, -jnp.inf)
    return _core(lambda inside: change(inside) >= margin, among & ~backup.terminal, limit)


def falling(backup: Backup, value: Array, margin: Array, among: Array, limit: Array | int) -> Array:
    """States that lose more than `margin` a step however good it would be to get out."""
    # Finite, since +inf would meet −inf, and far beyond any value that could be resolved.
    change = _change_within(backup, value, float(jnp.finfo(value.dtype).max) ** 0.75)
    return _core(lambda inside: change(inside) < -margin, among & ~backup.terminal, limit)


class Survey(NamedTuple):
    """What can be told from a model's rewards and structure, before solving it."""

    dead: Array
    """`[S, L]`: the value is −inf."""
    trapped: Array
    """`[S, L]`: no episode from here can end."""
    lingers: Array
    """At temperature 0, some loop may cost nothing, so that there may be many fixed points."""
    creeps: Array
    """Above temperature 0, some loop costs nothing and has a way out. Each longer horizon then
    adds more ways of leaving it, and the values grow for ever, if only as its logarithm."""


def survey(backup: Backup, dead: Array) -> tuple[Survey, Array]:
    """Surveys a model, given some states that are known to be worth −inf.

    Also returns values to start from. A policy that is greedy for them heads for an exit, whereas
    one that is greedy for zeros wanders. Zeros are kept wherever the start could affect the answer.
    """
    dead, zeros = ruined(backup, dead), backup.zeros
    guess = way_out(backup, dead)
    shut_in, inside = (guess == -jnp.inf) & ~dead, ~dead & ~backup.terminal & (backup.leak == 0)
    cold = backup.temperature == 0
    lingers = cold & (inside & (_change_within(backup, zeros, -jnp.inf)(inside) >= 0)).any(0)
    warm = ~cold if backup.risk is None else ~cold & (backup.risk >= 0)
    free_loop = rising(backup, zeros, zeros, inside & ~shut_in & warm, len(dead) + 1)
    guess = jnp.where((shut_in | lingers) & ~backup.terminal, 0, guess)
    return Survey(dead, shut_in, lingers, free_loop.any(0)), guess


def infinite(
    centred: Backup, now: Residual, survey: Survey, probe: Array, limit: Array
) -> tuple[Array, Array]:
    """The lanes that are shown to grow for ever, and the states shown to fall for ever."""
    rounding = 8 * (now.floor + jnp.finfo(probe.dtype).eps * jnp.abs(finite_part(probe)).max(0))
    margin = jnp.maximum(rounding.max(0), jnp.finfo(probe.dtype).tiny)
    among = ~survey.dead & (centred.leak == 0)
    gaining = among & ((now.change > margin) | survey.lingers)
    grows = rising(centred, probe, margin, gaining, limit).any(0)
    # A way out counts only if it leads to no state that is yet to be shown −inf.
    grows |= survey.creeps & ~(survey.trapped & (now.change < -rounding)).any(0)
    # To a cautious agent, a loop that it is likely but not sure to leave can be worth −inf too.
    losing = survey.trapped if centred.risk is None else survey.trapped | (centred.risk < 0)
    return grows, falling(centred, probe, rounding, among & losing, limit)


def long_horizons(
    backup: Backup, wanted: Array, dead: Array, size: Array, tolerance: float, budget: int
) -> tuple[Array, Array, Array]:
    """Values at a long horizon, the `wanted` states that needed them, and whether those settled.

    The horizon doubles until every state that they can reach has settled or, if dead, has fallen.
    """
    last = jnp.where(backup.terminal, backup.terminal_value, backup.zeros)
    anything = [(ok & ~backup.terminal).astype(size.dtype) for ok in backup.allowed]
    reached = Chain.of(backup, backup.transitions, anything).following(wanted)
    # Values that only ever rise at temperature 0 were never overshot, and may be slow to sweep.
    climbs = (backup.temperature == 0) & (~reached | (backup.sweep(last) >= last)).all(0)
    wanted, reached = wanted & ~climbs, reached & ~climbs
    rounding = 4 * jnp.finfo(size.dtype).eps * size

    def double(state: tuple) -> tuple:
        horizon, value, _ = state
        before, new = lax.fori_loop(
            0, horizon, lambda _, x: (x[1], backup.sweep(x[1], precise=True)), (value, value)
        )
        still = (jnp.abs(new - before) <= rounding) & (jnp.abs(new - value) <= tolerance * size)
        return 2 * horizon, new, (~reached | jnp.where(dead, new <= value, still)).all(0)

    start = jnp.int32(4), last, ~reached.any(0)
    end = lax.while_loop(lambda s: anywhere(~s[2]) & (s[0] <= budget // 2 + 4), double, start)
    return end[1], wanted, end[2]
