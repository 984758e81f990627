"""The fixed point of the backup, for plans with no horizon.

Each round takes a Newton step, which is soft policy iteration, and then some plain sweeps. Newton
ends in a few rounds whatever the discount. The sweeps always converge, and their number grows
whenever a round gains too little. Values are a high and a low float, with the backup centred on
the high one, so that float32 resolves a reward of 0.001 under a value of 100,000.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics import linear
from ..numerics.primitives import anywhere
from ..numerics.softmax import finite_part
from . import endless
from .backup import Backup
from .newton import RUNNING, Progress, follows_best, newton_step
from .problem import Method, Problem
from .residual import residual
from .solution import Solution, Status


class _Lanes(NamedTuple):
    """The state of each lane. It freezes when the lane's status is set."""

    offset: Array
    relative: Array
    status: Array
    iterations: Array
    error: Array
    tie: Array
    endless: Array
    steps: Array
    """The expected number of discounted steps, when last measured."""
    least: Array
    """The smallest residual so far."""
    polished: Array
    survey: endless.Survey
    replayed: Array
    pinned: Array
    """`[S, L]`: states whose values were taken from a replay, and must stay."""


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed."""
    backup, method = Backup.of(problem), problem.method
    zeros, none = backup.zeros, backup.zeros != 0
    dead = none if method.undiscounted else endless.ruined(backup, none)
    zero, count = zeros[0], zeros[0].astype(jnp.int32)
    start = _Lanes(
        offset=zeros,
        relative=jnp.where(
            backup.terminal, backup.terminal_value, jnp.where(dead, -jnp.inf, zeros)
        ),
        status=count + jnp.where(problem.arrays.valid, RUNNING, jnp.int32(Status.BAD_INPUT)),
        iterations=count,
        error=zero + jnp.inf,
        tie=zeros,
        endless=none[0],
        steps=zero + 1,
        least=zero + jnp.inf,
        polished=count,
        survey=endless.Survey(dead, none, none[0], none[0]),
        replayed=none[0],
        pinned=none,
    )

    def advance(state: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
        lanes, sweeps = state
        running = lanes.status == RUNNING
        new = _round(backup, method, lanes, sweeps)
        slow = anywhere((new.status == RUNNING) & running & (new.least >= lanes.least / 4))
        new = jax.tree.map(lambda new, old: jnp.where(running, new, old), new, lanes)
        return new, jnp.minimum(
            jnp.where(slow, sweeps + 1 + sweeps // 3, sweeps), method.max_iterations // 4 + 1
        )

    sweeps = jnp.int32(1 if len(zeros) <= linear.DIRECT_STATES else 4)
    end, _ = lax.while_loop(lambda s: anywhere(s[0].status == RUNNING), advance, (start, sweeps))
    ok = end.status == Status.CONVERGED
    return Solution(
        offset=jnp.where(ok, end.offset, 0).T,
        relative=jnp.where(ok, end.relative, 0).T,
        status=end.status,
        level=zero[:, None],
        iterations=end.iterations,
        error_bound=end.error,
        tie=jnp.where(ok, end.tie, 0).T,
        endless=ok & end.endless if method.undiscounted else None,
    )


def _round(backup: Backup, method: Method, lanes: _Lanes, sweeps: Array) -> _Lanes:
    survey, relative = lanes.survey, lanes.relative
    if method.undiscounted:
        dead = relative == -jnp.inf
        stale = (lanes.iterations == 0) | (dead != survey.dead).any(0)
        stale = anywhere(stale & (lanes.status == RUNNING))
        survey, guess = lax.cond(
            stale, lambda: endless.survey(backup, dead), lambda: (survey, relative)
        )
        relative = jnp.where(
            survey.dead, -jnp.inf, jnp.where(lanes.iterations == 0, guess, relative)
        )
    offset, relative = _two_sum(lanes.offset, relative)
    centred = backup.centred(offset)
    now = residual(backup, centred, offset, relative)
    idle = jnp.zeros_like(survey.dead)
    if method.undiscounted:
        # Where an episode never ends and nothing changes, any value is a fixed point.
        still = (jnp.abs(now.change) <= 4 * now.rounding) & (survey.trapped | survey.lingers)
        idle = ~now.chain.leading_to(~(still | lanes.pinned) | (now.chain.leak > 0))
        now = now._replace(chain=now.chain.stopped(idle), change=jnp.where(idle, 0, now.change))

    progress = Progress.of(now, method, lanes.steps, lanes.least, lanes.polished)
    step, trusted, error = newton_step(
        now, progress, survey.lingers, lanes.status == RUNNING, sweeps, follows_best(backup, method)
    )
    status = progress.status(error)
    doomed = survey.dead
    if method.undiscounted:
        # Sweeps alone can swing for ever on a cycle. Even an untrusted Newton step evens that out.
        probe = jnp.where(trusted, relative, relative + step)
        grows, doomed = endless.infinite(centred, now, survey, probe, 4 + sweeps // 4)
        status = jnp.where(
            grows, Status.NO_FINITE_SOLUTION, jnp.where(doomed.any(0), RUNNING, status)
        )
    iterations = lanes.iterations + 1
    late = (status == RUNNING) & (iterations >= method.max_iterations)
    status = jnp.where(late, Status.OUT_OF_ITERATIONS, status).astype(jnp.int32)

    going = (status == RUNNING) & (lanes.status == RUNNING)
    sweeps = jnp.where(anywhere(going), sweeps, 0)
    moved = relative + jnp.where(trusted, step, 0)
    moved = lax.fori_loop(0, sweeps, lambda _, x: centred.sweep(x, precise=True), moved)
    measured = error / progress.doubt
    steps = jnp.where(progress.finishing & jnp.isfinite(measured), measured, progress.steps)
    new = lanes._replace(
        offset=offset,
        relative=jnp.where(going, jnp.where(doomed, -jnp.inf, moved), relative),
        status=status,
        iterations=iterations + jnp.where(going, sweeps, 0),
        error=error,
        # Errors in neighbouring values mostly cancel, so ties are far closer than the bound.
        tie=2 * (2 + jnp.sqrt(steps)) * jnp.maximum(jnp.abs(now.change), now.rounding),
        endless=idle.any(0),
        steps=steps,
        least=jnp.minimum(lanes.least, jnp.abs(now.change).max(0)),
        polished=jnp.where(progress.close, lanes.polished + 1, 0),
        survey=survey,
    )
    if not method.undiscounted:
        return new
    # Of many fixed points, only sweeps from 0 tell which one longer horizons approach. An agent
    # that can wait for nothing may also enter a trap just before the horizon.
    unsure = idle | (survey.lingers & survey.dead.any(0) & ~survey.dead)
    unsure &= (status == Status.CONVERGED) & (lanes.status == RUNNING) & ~lanes.replayed
    return lax.cond(
        anywhere(unsure), lambda: _replay(backup, method, new, unsure, idle, progress), lambda: new
    )


def _replay(
    backup: Backup, method: Method, lanes: _Lanes, unsure: Array, idle: Array, progress: Progress
) -> _Lanes:
    """Starts again from the limit of longer horizons, in lanes where that is somewhere else."""
    dead, allowed = lanes.survey.dead, progress.tolerance * progress.size
    limit, unsure, found = endless.long_horizons(
        backup, unsure, dead, progress.size, progress.tolerance, method.max_iterations
    )
    again = (unsure & (jnp.abs(limit - lanes.offset - lanes.relative) > 4 * allowed)).any(0)
    status = jnp.where(found, jnp.where(again, RUNNING, lanes.status), Status.OUT_OF_ITERATIONS)
    return lanes._replace(
        offset=jnp.where(again, 0, lanes.offset),
        relative=jnp.where(again & ~dead, limit, lanes.relative),
        status=status.astype(jnp.int32),
        error=jnp.where(found, lanes.error, jnp.inf),
        least=jnp.where(again, jnp.inf, lanes.least),
        replayed=lanes.replayed | again,
        pinned=lanes.pinned | (again & idle),
    )


def _two_sum(offset: Array, relative: Array) -> tuple[Array, Array]:
    """The same sum, with all that fits in the offset. A value of −inf has offset 0."""
    dead, low = relative == -jnp.inf, finite_part(relative)
    high = offset + low
    part = high - offset
    low = (offset - (high - part)) + (low - part)
    return jnp.where(dead, 0, high), jnp.where(dead, -jnp.inf, low)
