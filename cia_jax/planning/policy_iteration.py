"""The fixed point of the backup by Newton's method, which is soft policy iteration.

Values are a high and a low float, with the backup centred on the high one, so that float32
resolves a reward of 0.001 under a value of 100,000. Each state's residual is judged against the
terms that make it up, so a huge value elsewhere has no say. Between Newton steps come plain sweeps,
which always converge, and whose number grows whenever a round gains too little.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.compensated import two_sum
from ..numerics.primitives import anywhere
from ..numerics.reductions import maxima, sums
from ..numerics.softmax import finite_part
from . import linear
from .backup import Backup
from .problem import Method, Problem
from .residual import MOST_COPIED, Residual, precision
from .solution import Solution, Status

RUNNING = -1
# Where rounding allows no better, this share of a state's scale passes as its error.
LOOSEST_TOLERANCE = 1e-3
_FEWEST_SWEEPS = 4
_MOST_SINGULAR_ROUNDS = 12
# About the cost of a sparse factorisation.
_MOST_SWEEPS_IF_DIRECT = 200


class Lanes(NamedTuple):
    """The state of each lane, `[S, L]` or `[L]`. It freezes when the lane's status is set."""

    offset: Array
    relative: Array
    status: Array
    iterations: Array
    error: Array
    tie: Array
    excess: Array
    """The sum of what the residuals had beyond their goals, in the last round."""
    finished: Array
    """Whether that round's linear solve went as far as it was asked to."""
    stalls: Array
    """The rounds in a row in which a whole Newton step left a residual that is nearly rounding."""
    singular: Array
    """The rounds that gained little from a linear system that was singular to rounding."""

    @classmethod
    def at_zero(cls, backup: Backup, valid: Array) -> Self:
        """Before the first round."""
        zeros = backup.zeros
        count, never = zeros[0].astype(jnp.int32), zeros[0] + jnp.inf
        status = count + jnp.where(valid, RUNNING, jnp.int32(Status.BAD_INPUT))
        start = two_sum(zeros, jnp.where(backup.terminal, backup.terminal_value, zeros))
        return cls(*start, status, count, never, zeros, never, count != 0, count, count)

    @classmethod
    def first(cls, backup: Backup, problem: Problem) -> Self:
        """`at_zero`, but for a dense solve after the sweeps that cost about one factorisation."""
        lanes, storage = cls.at_zero(backup, problem.arrays.valid), problem.storage
        if problem.method.linear != "dense" or storage.layout is None:
            return lanes
        sweeps = min(storage.n_states, problem.method.max_iterations // 4)
        value = lax.fori_loop(
            0, sweeps, lambda _, x: backup.for_loops().sweep(x), lanes.offset + lanes.relative
        )
        offset, relative = two_sum(backup.zeros, value)
        return lanes._replace(
            offset=offset, relative=relative, iterations=lanes.iterations + sweeps
        )

    def where(self, lanes: Array, other: Self) -> Self:
        """This state in the flagged lanes, and `other` in the rest."""
        return jax.tree.map(lambda x, y: jnp.where(lanes, x, y), self, other)

    def ending(self, lanes: Array, status: Array | int) -> Self:
        """With this status for the flagged lanes that are still running."""
        status = jnp.where(lanes & (self.status == RUNNING), status, self.status)
        return self._replace(status=status.astype(jnp.int32))

    def solution(self, **more: Array) -> Solution:
        """The result, with harmless numbers for the lanes that failed."""
        ok = self.status == Status.CONVERGED
        offset, relative, tie = (jnp.where(ok, x, 0).T for x in (*self[:2], self.tie))
        level = jnp.zeros_like(offset[:, :1])
        return Solution(
            offset, relative, self.status, level, self.iterations, self.error, tie, **more
        )


class Pace(NamedTuple):
    """What all lanes share."""

    sweeps: Array
    """The number of plain sweeps after a Newton step. It grows while a policy is slow to settle."""
    budget: Array
    """The most sweeps for a step's linear solve. It grows while that is what holds a lane back."""
    effort: linear.Effort

    def allowance(self, slow: Array) -> Array:
        """The sweeps for this round's linear solve. A policy that is still moving gets few."""
        return jnp.where(
            anywhere(slow), jnp.minimum(self.budget, 16 + self.sweeps // 2), self.budget
        )

    @classmethod
    def first(cls) -> Self:
        """Before the first round."""
        return cls(jnp.int32(2 * _FEWEST_SWEEPS), jnp.int32(24), linear.Effort.none())


class Progress(NamedTuple):
    """How near each lane is to the fixed point."""

    goal: Array
    """`[S, L]`: the residual that is small enough."""
    tolerated: Array | float
    """The part of that which the user's tolerance allows."""
    source: Array
    """`[S, L]`: the residual, but 0 where it is well within its goal. Chasing the rounding of large
    values would keep moving them, and drown the next largest scale."""
    excess: Array
    settled: Array
    near: Array
    ratio: Array
    """The share of the excess that the last round left."""
    broken: Array
    """Whether some value has left the range of its float type."""

    @classmethod
    def of(
        cls,
        now: Residual,
        lanes: Lanes,
        backup: Backup,
        method: Method,
        strict: Array | bool = False,
        leeway: Array | float = 0.0,
    ) -> Self:
        """From the residual, and from what the last round saw."""
        tolerated: Array | float = 0.0
        if method.tolerance is not None:
            # Summed along any chain, each of these two is at most the scale.
            acting = ~backup.terminal & (lanes.relative > -jnp.inf)
            least = jnp.where(acting, jnp.abs(lanes.offset), jnp.inf).min(0)
            share = now.earned + backup.leak * jnp.where(least < jnp.inf, least, 0)
            tolerated = method.tolerance / 2 * share
        goal = precision(now.terms.dtype) * now.terms + leeway * jnp.abs(lanes.offset)
        goal = jnp.maximum(goal, tolerated)
        # A value that has just fallen to −inf counts as a large residual.
        size = jnp.where(now.change == -jnp.inf, 2**20 * goal, jnp.abs(now.change))
        # Each stall widens the goal, and 256 times it is still nearly rounding.
        goals = goal, goal * (1 << 2 * lanes.stalls).astype(goal.dtype), 256 * goal
        excess, unsettled, far = sums(*(jnp.maximum(size - x, 0) for x in goals))
        source = jnp.where(strict | (size > goal / 2), finite_part(now.change), 0)
        ratio, broken = excess / lanes.excess, ~jnp.isfinite(excess)
        return cls(goal, tolerated, source, excess, unsettled == 0, far == 0, ratio, broken)

    @property
    def slow(self) -> Array:
        """Whether the last round gained little."""
        return self.ratio > 0.25

    @property
    def forcing(self) -> Array:
        """The share of the residual that a step may leave (after Eisenstat and Walker).

        While the policy is still moving, a close solve for the present one would be wasted.
        """
        return jnp.fmin(jnp.maximum(self.ratio**2, 0.01), 0.4)


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed. Every lane must have a discount."""
    backup, method = Backup.of(problem), problem.method

    dense, storage = method.linear == "dense", problem.storage
    one_lane = (
        len(backup.temperature) == 1
        and storage.for_loops(storage).by_term
        and storage.n_actions > 1
    )
    greedy = backup.temperature[0] == 0 if one_lane and not dense else None

    def advance(state: tuple[Lanes, Pace]) -> tuple[Lanes, Pace]:
        lanes, pace = state
        now = Residual.of(backup, lanes.offset, lanes.relative)
        progress = Progress.of(now, lanes, backup, method)
        lanes = concluded(lanes, now, progress, progress.settled, 1 / backup.leak, method)
        lanes = lanes.ending(progress.broken, Status.OUT_OF_PRECISION)
        running = lanes.status == RUNNING

        def improve() -> tuple[Lanes, Pace]:
            attempt = linear.inverse(now.chain, method.linear, greedy)
            source, goal = running * progress.source, progress.goal / 4
            step = attempt(
                source,
                goal,
                progress.forcing,
                pace.allowance(running & progress.slow & lanes.finished),
                pace.effort,
                False,
            )
            sweeps = functools.partial(
                swept, functools.partial(now.centred.for_loops().sweep, precise=True)
            )
            if greedy is not None:
                sweeps = functools.partial(
                    lax.cond,
                    greedy,
                    functools.partial(swept, now.centred.for_loops().hard_sweep),
                    sweeps,
                )
            return improved(lanes, now, progress, step, running, pace, method, sweeps)

        return lax.cond(anywhere(running), improve, lambda: (lanes, pace))

    start = Lanes.first(backup, problem), Pace.first()
    return lax.while_loop(lambda s: anywhere(s[0].status == RUNNING), advance, start)[0].solution()


def concluded(
    lanes: Lanes, now: Residual, progress: Progress, done: Array, steps: Array, method: Method
) -> Lanes:
    """Ends the lanes that are `done`, given a bound on their expected number of discounted steps.

    A state's error is the sum of the residuals along the chain, and its scale is the sum of what is
    earned. Their ratio is at most its largest at any one step. The other terms of a residual are
    changes in value, whose sum exceeds the scale by no more than the root of the number of steps.
    """
    doubt = jnp.maximum(now.doubt - progress.tolerated, 0)
    rounding = jnp.minimum(doubt, 4 * precision(doubt.dtype) * now.terms)
    beyond = jnp.where(doubt > rounding, doubt / jnp.maximum(jnp.abs(lanes.offset), now.earned), 0)
    by_step, by_terms, by_value, worst = maxima(
        doubt / now.earned, rounding / now.terms, beyond, now.doubt
    )
    share = by_terms * (1 + jnp.sqrt(steps) + MOST_COPIED * steps) + by_value * steps
    share = jnp.fmin(by_step, share)
    resolved = share <= max(LOOSEST_TOLERANCE, method.tolerance or 0)
    # Any longer, and the length could rest on a probability that was too small to store.
    resolved &= steps < jnp.finfo(now.terms.dtype).tiny ** -0.5
    running = lanes.status == RUNNING
    lanes = lanes._replace(
        iterations=lanes.iterations + running,
        error=jnp.where(running, worst * steps, lanes.error),
        tie=jnp.where(running & done, jnp.maximum(lanes.tie, now.tie), lanes.tie),
    )
    lanes = lanes.ending(done, jnp.where(resolved, Status.CONVERGED, Status.OUT_OF_PRECISION))
    return lanes.ending(lanes.iterations >= method.max_iterations, Status.OUT_OF_ITERATIONS)


def swept(back_up: Callable, relative: Array, ignored: Array, count: Array) -> Array:
    """The values after some plain sweeps, which leave the `ignored` part of the residual alone."""
    return lax.fori_loop(0, count, lambda _, x: back_up(x) - ignored, relative)


def improved(
    lanes: Lanes,
    now: Residual,
    progress: Progress,
    step: linear.Attempt,
    stepping: Array,
    pace: Pace,
    method: Method,
    sweep: Callable[[Array, Array, Array], Array],
    strict: Array | bool = False,
) -> tuple[Lanes, Pace]:
    """The state after a Newton step and its sweeps, in the lanes that are `stepping`."""
    eps = jnp.finfo(step.x.dtype).eps
    length, residual = sums(jnp.abs(step.x), jnp.abs(progress.source))
    usable, dying = jnp.isfinite(length), now.change == -jnp.inf
    moved = jnp.where(dying, -jnp.inf, lanes.relative + jnp.where(usable, step.x, 0))
    slight = 64 * precision(eps.dtype) * strict * (jnp.abs(lanes.offset) + now.terms)
    count = jnp.where(anywhere(stepping & jnp.isnan(step.host_error)), _FEWEST_SWEEPS, 0)
    slow = anywhere(stepping & progress.slow)
    sweeps = jnp.where(slow, pace.sweeps, count) * (method.linear != "dense")
    if method.linear != "dense":
        ignored = finite_part(now.change) - progress.source
        further = sweep(moved, ignored, sweeps)
        moved = jnp.where(jnp.abs(further - moved) < slight, moved, further)
    kept = jnp.abs(moved) < slight
    offset, relative = two_sum(lanes.offset, moved)
    offset, relative = jnp.where(kept, lanes.offset, offset), jnp.where(kept, moved, relative)

    near = progress.near
    stalled = near & progress.slow & step.finished
    error = jnp.where(jnp.isnan(step.host_error), eps * length / residual, step.host_error)
    singular = progress.slow & step.finished & ~near & (~usable | (error > 1 / 64))
    new = lanes._replace(
        offset=offset,
        relative=relative,
        iterations=lanes.iterations
        + sweeps
        + (step.effort.spent - pace.effort.spent).astype(jnp.int32) // 4,
        tie=jnp.zeros_like(offset),
        excess=progress.excess,
        finished=step.finished,
        stalls=jnp.where(stalled, lanes.stalls + 1, lanes.stalls * near),
        singular=lanes.singular + singular,
    )
    new = new.ending(new.singular > _MOST_SINGULAR_ROUNDS, Status.OUT_OF_PRECISION)
    most = method.max_iterations // 4 + 1
    longer = jnp.minimum(
        pace.sweeps * 7 // 4,
        jnp.where(anywhere(step.host_error >= 0), _MOST_SWEEPS_IF_DIRECT, most),
    )
    larger = jnp.minimum(pace.budget * 3 // 2, most + 24)
    pace = Pace(
        jnp.where(slow, longer, pace.sweeps),
        jnp.where(
            anywhere(~step.finished & (step.effort.spent >= pace.effort.spent + pace.budget)),
            larger,
            pace.budget,
        ),
        step.effort.plus(sweeps),
    )
    return new.where(stepping, lanes), pace
