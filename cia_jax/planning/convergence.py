"""When policy iteration is done with a lane, and what it then vouches for."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..bellman import Terms
from ..numerics.compensated import two_sum
from ..numerics.reductions import maxima, sums
from ..numerics.softmax import finite_part
from .options import Options
from .residual import MOST_COPIED, Residual, precision
from .solution import RUNNING, Solution, Status

# Where rounding allows no better, this share of a state's scale passes as its error.
LOOSEST_TOLERANCE = 1e-3


class Iterate(NamedTuple):
    """The values so far and their history, `[S, L]` or `[L]`. A status freezes a lane."""

    offset: Array
    relative: Array
    status: Array
    iterations: Array
    error: Array
    tie: Array
    excess: Array
    """What the last round's residuals had beyond their goals, in all."""
    finished: Array
    """Whether that round's linear solve went as far as it was asked to."""
    stalls: Array
    """The Newton steps that gained little on a residual that was already nearly rounding."""
    singular: Array
    """Those that gained little because their linear system was singular to rounding."""

    @classmethod
    def at(cls, offset: Array, relative: Array, valid: Array) -> Self:
        """Before the first round."""
        count, never = jnp.zeros(offset.shape[1:], jnp.int32), jnp.full_like(offset[0], jnp.inf)
        status = count + jnp.where(valid, RUNNING, jnp.int32(Status.BAD_INPUT))
        parts, tie = two_sum(offset, relative), jnp.zeros_like(offset)
        return cls(*parts, status, count, never, tie, never, count != 0, count, count)

    @property
    def running(self) -> Array:
        """The lanes that have no status yet."""
        return self.status == RUNNING

    def where(self, lanes: Array, other: Self) -> Self:
        """This state in the flagged lanes, and `other` in the rest."""
        return jax.tree.map(lambda x, y: jnp.where(lanes, x, y), self, other)

    def ending(self, lanes: Array, status: Array | int) -> Self:
        """With this status for the flagged lanes that are still running."""
        status = jnp.where(lanes & self.running, status, self.status)
        return self._replace(status=status.astype(jnp.int32))

    def solution(self, **more: Array) -> Solution:
        """The result, with harmless numbers for the lanes that failed."""
        ok = self.status == Status.CONVERGED
        offset, relative, tie = (jnp.where(ok, x, 0).T for x in (*self[:2], self.tie))
        level = jnp.zeros_like(offset[:, :1])
        return Solution(
            offset, relative, self.status, level, self.iterations, self.error, tie, **more
        )


class Convergence(NamedTuple):
    """How near each lane is to the fixed point. Arrays are `[L]` unless they say otherwise."""

    goal: Array
    """`[S, L]`: the residual that is small enough."""
    tolerated: Array | float
    """The part of that which the user's tolerance allows."""
    source: Array
    """`[S, L]`: the residual, but 0 where it is well within its goal. Chasing the rounding of large
    values would keep moving them, and drown the next largest scale."""
    excess: Array
    ratio: Array
    """The share of the excess that the last round left."""
    settled: Array
    near: Array
    """Whether every residual is nearly rounding."""

    @classmethod
    def of(
        cls,
        now: Residual,
        iterate: Iterate,
        terms: Terms,
        options: Options,
        leeway: Array | float = 0.0,
    ) -> Self:
        """From the residual. `leeway` is a share of each value that joins its goal."""
        tolerated: Array | float = 0.0
        if options.tolerance is not None:
            # Summed along any chain, each of these two is at most the scale.
            acting = ~terms.terminal & (iterate.relative > -jnp.inf)
            least = jnp.where(acting, jnp.abs(iterate.offset), jnp.inf).min(0)
            share = now.earned + terms.exit_probability * jnp.where(least < jnp.inf, least, 0)
            tolerated = options.tolerance / 2 * share
        goal = precision(now.size.dtype) * now.size + leeway * jnp.abs(iterate.offset)
        goal = jnp.maximum(goal, tolerated)
        # A value that has just fallen to −inf counts as a large residual.
        size = jnp.where(now.change == -jnp.inf, 2**20 * goal, jnp.abs(now.change))
        # Each stall widens the goal fourfold, so that four reach what is nearly rounding.
        goals = goal, goal * (1 << 2 * iterate.stalls).astype(goal.dtype), 256 * goal
        excess, unsettled, far = sums(*(jnp.maximum(size - x, 0) for x in goals))
        source = jnp.where(size > goal / 2, finite_part(now.change), 0)
        return cls(
            goal, tolerated, source, excess, excess / iterate.excess, unsettled == 0, far == 0
        )

    @property
    def overflowed(self) -> Array:
        """Whether some value has left the range of its float type."""
        return ~jnp.isfinite(self.excess)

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


def concluded(
    iterate: Iterate, now: Residual, near: Convergence, done: Array, steps: Array, options: Options
) -> Iterate:
    """Ends the lanes that are `done`, given a bound on their expected number of discounted steps.

    A state's error is the sum of the residuals along the chain, and its scale is the sum of what is
    earned. Their ratio is at most its largest at any one step. Failing that, a residual is rounding
    in the changes of value, whose sum exceeds the scale by about the root of the number of steps,
    or else a share of the value itself, at every step.
    """
    bound = jnp.maximum(now.bound - near.tolerated, 0)
    roundoff = jnp.minimum(bound, 4 * precision(bound.dtype) * now.size)
    beyond = jnp.where(bound > roundoff, bound / jnp.maximum(abs(iterate.offset), now.earned), 0)
    by_step, by_terms, by_value, worst = maxima(
        bound / now.earned, roundoff / now.size, beyond, now.bound
    )
    share = by_terms * (1 + jnp.sqrt(steps) + MOST_COPIED * steps) + by_value * steps
    resolved = jnp.fmin(by_step, share) <= max(LOOSEST_TOLERANCE, options.tolerance or 0)
    # Any longer, and the length could rest on a probability that was too small to store.
    resolved &= steps < jnp.finfo(bound.dtype).tiny ** -0.5
    iterate = iterate._replace(
        iterations=iterate.iterations + iterate.running,
        error=jnp.where(iterate.running, worst * steps, iterate.error),
        tie=jnp.where(iterate.running & done, jnp.maximum(iterate.tie, now.tie), iterate.tie),
    )
    iterate = iterate.ending(done & resolved, Status.CONVERGED)
    iterate = iterate.ending(done | near.overflowed, Status.OUT_OF_PRECISION)
    return iterate.ending(iterate.iterations >= options.max_iterations, Status.OUT_OF_ITERATIONS)
