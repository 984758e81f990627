"""The backward pass over a finite horizon."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..model.storage import Lanes, States
from ..numerics.compensated import common_part
from ..numerics.softmax import discounted
from ..numerics.tables import blank_table, write_row
from .problem import Problem
from .solution import Solution, Status
from .stages import Message, Stage
from .terms import at_step, terms_of, zero_values

# Finding the common part of the values costs a quarter of a step, so it is done once in so many.
_BLOCKS = (6, 5, 4)


def solve(problem: Problem) -> Solution:
    """Fills the table of values, from the last step to the first."""
    terms, horizon = terms_of(problem), problem.horizon

    def record(tables: Message, step: Array | int, message: Message) -> Message:
        return jax.tree.map(lambda table, row: write_row(table, row, step), tables, message)

    last = last_message(terms, horizon)
    tables = record(jax.tree.map(lambda x: blank_table(x, horizon + 1), last), horizon, last)
    first, tables = backward(problem, terms, lambda x, at, new: record(x, at.step, new), tables)
    return Solution(tables.offset, tables.relative, status_of(problem, first))


def first_value(problem: Problem) -> tuple[Array, Lanes]:
    """The values `[L, S]` at step 0, and their status, with no table."""
    first, _ = backward(problem, terms_of(problem), lambda *_: None, None, frugal=True)
    return (first.offset + first.relative).T, status_of(problem, first)


def backward(
    problem: Problem, terms: Terms, visit: Callable, carry: Any, *, frugal: bool = False
) -> tuple[Message, Any]:
    """The message at step 0, and what `carry = visit(carry, stage, message)` made of each step.

    Steps run in blocks of one length, so that an accelerator never waits on a branch. The first few
    may be spare, and repeat the horizon itself, at which every state is terminal. If `frugal`, a
    derivative holds about 2√T steps at once and recomputes the rest.
    """
    horizon, step_reward = problem.horizon, problem.options.step_reward
    block = min(horizon, min(_BLOCKS, key=lambda length: -horizon % length))
    n_blocks = -(-horizon // block)
    n_runs = max(math.isqrt(horizon), 1) if frugal and n_blocks > math.isqrt(horizon) else 1
    steps = jnp.arange(n_runs * -(-n_blocks // n_runs) * block, dtype=jnp.int32)
    has_spare = len(steps) > horizon

    @jax.checkpoint
    @jax.named_scope("backward_step")
    def retreat(common: Lanes, state: tuple[Message, Any], step: Array) -> tuple[tuple, None]:
        (ahead, carry), now = state, terms
        shift = jnp.where(step % block == block - 1, common, 0)
        if has_spare:
            now = dataclasses.replace(terms, terminal=terms.terminal | (step >= horizon))
            step = jnp.minimum(step, horizon)
        offset = lax.stop_gradient(discounted(at_step(terms, step).discount, ahead.offset + shift))
        stage = Stage(now, step_reward, horizon, step, ahead, offset)
        message = Message(offset, bellman.backup(stage.centred, ahead.relative))
        return (message, visit(carry, stage, message)), None

    def one_block(state: tuple[Message, Any], steps: Array) -> tuple[tuple, None]:
        common = _common_part(lax.stop_gradient(state[0].relative), terms.terminal)
        return lax.scan(lambda *xs: retreat(common, *xs), state, steps, reverse=True)

    def one_run(state: tuple, steps: Array) -> tuple[tuple, None]:
        return lax.scan(one_block, state, steps, reverse=True)

    start, steps = (last_message(terms, horizon), carry), steps.reshape(n_runs, -1, block)
    if n_runs == 1:
        return one_run(start, steps[0])[0]
    return lax.scan(jax.checkpoint(one_run), start, steps, reverse=True)[0]


def last_message(terms: Terms, horizon: int) -> Message:
    """At the horizon, every state is worth its terminal value."""
    zeros = zero_values(terms)
    return Message(zeros[:1], zeros + at_step(terms, horizon).terminal_value)


def status_of(problem: Problem, first: Message) -> Lanes:
    """How the pass that ended with this message went."""
    fits = (first.offset + first.relative < jnp.inf).all(0) & jnp.isfinite(first.offset[0])
    status = jnp.where(fits, Status.CONVERGED, Status.OUT_OF_PRECISION)
    return jnp.where(problem.valid, status, Status.BAD_INPUT).astype(jnp.int32)


def _common_part(relative: States, terminal: States) -> Lanes:
    # Terminal states below the rest are left out: a plan that gains for ever stays away from them.
    return common_part(relative, ~terminal & (relative > -jnp.inf))
