"""The fixed point of the backup by Newton's method, which is soft policy iteration.

Values are a high and a low float, with the backup centred on the high one, so that float32
resolves a reward of 0.001 under a value of 100,000. Each state's residual is judged against the
terms that make it up, so a huge value elsewhere has no say. Between Newton steps come plain sweeps,
which always converge, and whose number grows whenever a round gains too little.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.compensated import two_sum
from ..numerics.primitives import anywhere
from ..numerics.reductions import sums
from ..numerics.softmax import finite_part
from . import linear
from .backup import Backup
from .convergence import Convergence, Iterate, concluded
from .problem import Method, Problem
from .residual import Residual
from .solution import Solution, Status

_FEWEST_SWEEPS = 4
# About the cost of a sparse factorisation.
_MOST_SWEEPS_IF_DIRECT = 200
_MOST_SINGULAR_ROUNDS = 12


class Pace(NamedTuple):
    """How much work a round may do. All lanes share it."""

    sweeps: Array
    """The number of plain sweeps after a Newton step. It grows while a policy is slow to settle."""
    budget: Array
    """The most sweeps for a step's linear solve. It grows while that is what holds a lane back."""
    effort: linear.Effort

    @classmethod
    def first(cls) -> Self:
        """Before the first round."""
        return cls(jnp.int32(2 * _FEWEST_SWEEPS), jnp.int32(24), linear.Effort.none())

    def allowance(self, moving: Array) -> Array:
        """The sweeps for this round's linear solve: few, while some policy is still moving."""
        few = jnp.minimum(self.budget, 16 + self.sweeps // 2)
        return jnp.where(anywhere(moving), few, self.budget)

    def after(self, step: linear.Attempt, slow: Array, sweeps: Array, method: Method) -> Self:
        """The next round's pace."""
        most = method.max_iterations // 4 + 1
        limit = jnp.where(anywhere(step.host_error >= 0), _MOST_SWEEPS_IF_DIRECT, most)
        cut_short = anywhere(
            ~step.finished & (step.effort.spent >= self.effort.spent + self.budget)
        )
        return self._replace(
            sweeps=jnp.where(slow, jnp.minimum(self.sweeps * 7 // 4, limit), self.sweeps),
            budget=jnp.where(cut_short, jnp.minimum(self.budget * 3 // 2, most + 24), self.budget),
            effort=step.effort.plus(sweeps),
        )


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed. Every lane must have a discount."""
    backup, method = Backup.of(problem), problem.method
    greedy = _is_greedy(backup, method)

    def advance(state: tuple[Iterate, Pace]) -> tuple[Iterate, Pace]:
        iterate, pace = state
        now = Residual.of(backup, iterate.offset, iterate.relative)
        near = Convergence.of(now, iterate, backup, method)
        iterate = concluded(iterate, now, near, near.settled, 1 / backup.leak, method)
        running, quick = iterate.running, now.centred.for_loops()

        def sweep(*operands: Array) -> Array:
            def soft(*operands: Array) -> Array:
                return swept(lambda x: quick.sweep(x, precise=True), *operands)

            if greedy is None:
                return soft(*operands)
            return lax.cond(greedy, lambda *xs: swept(quick.hard_sweep, *xs), soft, *operands)

        def improve() -> tuple[Iterate, Pace]:
            budget = pace.allowance(running & near.slow & iterate.finished)
            step = linear.inverse(now.chain, method.linear, greedy)(
                running * near.source, near.goal / 4, near.forcing, budget, pace.effort, False
            )
            return improved(iterate, now, near, step, running, pace, method, sweep)

        return lax.cond(anywhere(running), improve, lambda: (iterate, pace))

    start = first_iterate(backup, problem), Pace.first()
    return lax.while_loop(lambda s: anywhere(s[0].running), advance, start)[0].solution()


def _is_greedy(backup: Backup, method: Method) -> Array | None:
    """Whether there is one lane, at temperature 0, or None where that would save nothing."""
    storage = backup.for_loops().transitions.storage
    pays = method.linear != "dense" and storage.by_term and storage.n_actions > 1
    return backup.temperature[0] == 0 if pays and len(backup.temperature) == 1 else None


def first_iterate(backup: Backup, problem: Problem) -> Iterate:
    """Values of 0. For a dense LU, sweeps come first: as many as one costs save several."""
    zeros, storage, sweeps = backup.zeros, problem.storage, 0
    value = jnp.where(backup.terminal, backup.terminal_value, zeros)
    if problem.method.linear == "dense" and storage.layout is not None:
        sweeps = min(storage.n_states, problem.method.max_iterations // 4)
        value = lax.fori_loop(0, sweeps, lambda _, x: backup.for_loops().sweep(x), value)
    iterate = Iterate.at(zeros, value, problem.arrays.valid)
    return iterate._replace(iterations=iterate.iterations + sweeps)


def swept(back_up: Callable, relative: Array, ignored: Array, count: Array) -> Array:
    """The values after some plain sweeps, which leave the `ignored` part of the residual alone."""
    return lax.fori_loop(0, count, lambda _, x: back_up(x) - ignored, relative)


def improved(
    iterate: Iterate,
    now: Residual,
    near: Convergence,
    step: linear.Attempt,
    stepping: Array,
    pace: Pace,
    method: Method,
    sweep: Callable[[Array, Array, Array], Array],
    slight: Array | float = 0.0,
) -> tuple[Iterate, Pace]:
    """The state after a Newton step and its sweeps, in the lanes that are `stepping`.

    `sweep` is `swept` for some backup. A move that is under `slight` stays in the low part of its
    value, and is not left to sweeps.
    """
    length, residual = sums(jnp.abs(step.x), jnp.abs(near.source))
    usable, slow = jnp.isfinite(length), anywhere(stepping & near.slow)
    moved = iterate.relative + jnp.where(usable, step.x, 0)
    moved, sweeps = jnp.where(now.change == -jnp.inf, -jnp.inf, moved), jnp.int32(0)
    if method.linear != "dense":
        inexact = anywhere(stepping & jnp.isnan(step.host_error))
        sweeps = jnp.where(slow, pace.sweeps, jnp.int32(_FEWEST_SWEEPS) * inexact)
        further = sweep(moved, finite_part(now.change) - near.source, sweeps)
        moved = jnp.where(jnp.abs(further - moved) < slight, moved, further)
    offset, relative = two_sum(iterate.offset, moved)

    # A whole step that gains little has met rounding, either in the residual or in its own solve.
    futile = near.slow & step.finished
    magnified = jnp.finfo(length.dtype).eps * length / residual
    error = jnp.where(jnp.isnan(step.host_error), magnified, step.host_error)
    # Four sweeps of a linear solve count as one backup.
    backups = sweeps + (step.effort.spent - pace.effort.spent).astype(jnp.int32) // 4
    new = iterate._replace(
        offset=jnp.where(jnp.abs(moved) < slight, iterate.offset, offset),
        relative=jnp.where(jnp.abs(moved) < slight, moved, relative),
        iterations=iterate.iterations + backups,
        tie=jnp.zeros_like(offset),
        excess=near.excess,
        finished=step.finished,
        stalls=(iterate.stalls + futile) * near.near,
        singular=iterate.singular + (futile & ~near.near & (~usable | (error > 1 / 64))),
    )
    new = new.ending(new.singular > _MOST_SINGULAR_ROUNDS, Status.OUT_OF_PRECISION)
    return new.where(stepping, iterate), pace.after(step, slow, sweeps, method)
