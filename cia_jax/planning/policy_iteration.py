"""The fixed point of the backup by Newton's options, which is soft policy iteration.

Values are a high and a low float, with the backup centred on the high one, so that float32
resolves a reward of 0.001 under a value of 100,000. Each state's residual is judged against the
terms that make it up, so a huge value elsewhere has no say. Between Newton steps come plain
backups, which always converge, and whose number grows whenever a round gains too little.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..numerics.compensated import two_sum
from ..numerics.control_flow import anywhere, in_blocks, iterated, on_cpu
from ..numerics.reductions import sums
from ..numerics.softmax import finite_part
from . import linear
from .convergence import Convergence, Iterate, concluded
from .options import Options
from .problem import Problem
from .residual import Residual
from .solution import Solution, Status
from .terms import for_loops, terms_of, zero_values

_FEWEST_BACKUPS = 4
# About the cost of a sparse factorisation.
_MOST_BACKUPS_IF_DIRECT = 200
_MOST_SINGULAR_ROUNDS = 12


class Pace(NamedTuple):
    """How much work a round may do. All lanes share it."""

    backups: Array
    """The plain backups after a Newton step. They grow while a policy is slow to settle."""
    budget: Array
    """The most products for a step's linear solve. It grows while that holds a lane back."""
    effort: linear.Effort

    @classmethod
    def first(cls) -> Self:
        """Before the first round."""
        return cls(jnp.int32(2 * _FEWEST_BACKUPS), jnp.int32(24), linear.Effort.none())

    def allowance(self, moving: Array) -> Array:
        """The products for this round's linear solve: few, while some policy is still moving."""
        few = jnp.minimum(self.budget, 16 + self.backups // 2)
        return jnp.where(anywhere(moving), few, self.budget)

    def after(self, step: linear.Attempt, slow: Array, backups: Array, options: Options) -> Self:
        """The next round's pace."""
        most = options.max_iterations // 4 + 1
        limit = jnp.where(anywhere(step.host_error >= 0), _MOST_BACKUPS_IF_DIRECT, most)
        cut_short = anywhere(
            ~step.finished & (step.effort.spent >= self.effort.spent + self.budget)
        )
        return self._replace(
            backups=jnp.where(slow, jnp.minimum(self.backups * 7 // 4, limit), self.backups),
            budget=jnp.where(cut_short, jnp.minimum(self.budget * 3 // 2, most + 24), self.budget),
            effort=step.effort.plus(backups),
        )


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed. Every lane must have a discount."""
    terms, options = terms_of(problem), problem.options
    greedy = _is_greedy(terms, options)

    def advance(state: tuple[Iterate, Pace]) -> tuple[Iterate, Pace]:
        iterate, pace = state
        now = Residual.of(terms, iterate.offset, iterate.relative)
        near = Convergence.of(now, iterate, terms, options)
        iterate = concluded(iterate, now, near, near.settled, 1 / terms.exit_probability, options)
        running, quick = iterate.running, for_loops(now.centred)

        def repeat(*operands: Array) -> Array:
            soft, hard = (
                functools.partial(backed_up, functools.partial(equation, quick))
                for equation in (bellman.backup, bellman.greedy_backup)
            )
            return soft(*operands) if greedy is None else lax.cond(greedy, hard, soft, *operands)

        def improve() -> tuple[Iterate, Pace]:
            budget = pace.allowance(running & near.slow & iterate.finished)
            step = linear.inverse(now.chain, options.linear_solver, greedy)(
                running * near.source, near.goal / 4, near.forcing, budget, pace.effort, False
            )
            return improved(iterate, now, near, step, running, pace, options, repeat)

        # With no lane running the round does next to nothing, so an accelerator reads no flag.
        return lax.cond(anywhere(running) | ~on_cpu(), improve, lambda: (iterate, pace))

    start = first_iterate(terms, problem), Pace.first()
    return lax.while_loop(lambda s: anywhere(s[0].running), advance, start)[0].solution()


def _is_greedy(terms: Terms, options: Options) -> Array | None:
    """Whether there is one lane, at temperature 0, or None where that would save nothing."""
    storage = for_loops(terms).dynamics.storage
    pays = options.linear_solver != "dense" and storage.by_term and storage.n_actions > 1
    if not pays or len(terms.temperature) > 1:
        return None
    return (terms.temperature[0] == 0) & on_cpu()


def first_iterate(terms: Terms, problem: Problem) -> Iterate:
    """Values of 0. For a dense LU, backups come first: as many as one costs save several."""
    zeros, storage, backups = zero_values(terms), problem.storage, 0
    value = jnp.where(terms.terminal, terms.terminal_value, zeros)
    if problem.options.linear_solver == "dense" and storage.gathers:
        backups = min(storage.n_states, problem.options.max_iterations // 4)
        value = iterated(functools.partial(bellman.backup, for_loops(terms)), value, backups)
    iterate = Iterate.at(zeros, value, problem.valid)
    return iterate._replace(iterations=iterate.iterations + backups)


def backed_up(back_up: Callable, relative: Array, ignored: Array, count: Array) -> Array:
    """The values after some plain backups, which leave the `ignored` part of the residual alone."""
    return iterated(lambda x: back_up(x) - ignored, relative, count)


def improved(
    iterate: Iterate,
    now: Residual,
    near: Convergence,
    step: linear.Attempt,
    stepping: Array,
    pace: Pace,
    options: Options,
    repeat: Callable[[Array, Array, Array], Array],
    slight: Array | float = 0.0,
) -> tuple[Iterate, Pace]:
    """The state after a Newton step and its backups, in the lanes that are `stepping`.

    `repeat` is `backed_up` for some backup. A move that is under `slight` stays in the low part of
    its value, and is not left to backups.
    """
    length, residual = sums(jnp.abs(step.x), jnp.abs(near.source))
    usable, slow = jnp.isfinite(length), anywhere(stepping & near.slow)
    moved = iterate.relative + jnp.where(usable, step.x, 0)
    moved, backups = jnp.where(now.change == -jnp.inf, -jnp.inf, moved), jnp.int32(0)
    if options.linear_solver != "dense":
        inexact = anywhere(stepping & jnp.isnan(step.host_error))
        backups = in_blocks(jnp.where(slow, pace.backups, jnp.int32(_FEWEST_BACKUPS) * inexact))
        further = repeat(moved, finite_part(now.change) - near.source, backups)
        moved = jnp.where(jnp.abs(further - moved) < slight, moved, further)
    offset, relative = two_sum(iterate.offset, moved)

    # A whole step that gains little has met rounding, either in the residual or in its own solve.
    futile = near.slow & step.finished
    magnified = jnp.finfo(length.dtype).eps * length / residual
    error = jnp.where(jnp.isnan(step.host_error), magnified, step.host_error)
    # Four products of a linear solve count as one backup.
    spent = backups + (step.effort.spent - pace.effort.spent).astype(jnp.int32) // 4
    new = iterate._replace(
        offset=jnp.where(jnp.abs(moved) < slight, iterate.offset, offset),
        relative=jnp.where(jnp.abs(moved) < slight, moved, relative),
        iterations=iterate.iterations + spent,
        tie=jnp.zeros_like(offset),
        excess=near.excess,
        finished=step.finished,
        stalls=(iterate.stalls + futile) * near.near,
        singular=iterate.singular + (futile & ~near.near & (~usable | (error > 1 / 64))),
    )
    new = new.ending(new.singular > _MOST_SINGULAR_ROUNDS, Status.OUT_OF_PRECISION)
    return new.where(stepping, iterate), pace.after(step, slow, backups, options)
