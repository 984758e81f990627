"""The backward pass over a finite horizon."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..model.storage import Lanes, States
from ..numerics.compensated import common_part
from ..numerics.hoisting import hoisted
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
    lanes, horizon, problem = problem.n_lanes, problem.horizon, problem.vectorised()
    terms = terms_of(problem)

    last = last_message(terms, horizon)
    table = write_row(blank_table(lanes, horizon + 1, last.relative), last.relative, horizon, False)

    def record(table: Array, at: Stage, relative: States) -> Array:
        return write_row(table, relative, at.step, problem.storage.gathers)

    offsets, first, table = backward(problem, terms, record, table)
    offset = jnp.concatenate([offsets, last.offset[None]]).transpose(2, 0, 1)
    return Solution(offset, table, status_of(problem, first))


def first_value(problem: Problem) -> tuple[Array, Lanes]:
    """The values `[L, S]` at step 0, and their status, with no table."""
    problem = problem.vectorised()
    _, first, _ = backward(problem, terms_of(problem), lambda *_: None, None, frugal=True)
    return (first.offset + first.relative).T, status_of(problem, first)


def backward(
    problem: Problem, terms: Terms, visit: Callable, carry: Any, *, frugal: bool = False
) -> tuple[Array, Message, Any]:
    """Backs the values up from the horizon, and calls `carry = visit(carry, stage, relative)`.

    Steps run in blocks of one length, so that an accelerator never waits on a branch. The first few
    may be spare, and repeat the horizon itself, at which every state is terminal. If `frugal`, a
    derivative holds about 2√T steps at once and recomputes the rest.

    Returns each step's offset `[T, 1, L]`, the message at step 0, and the last carry.
    """
    horizon, step_reward = problem.horizon, problem.options.step_reward
    block = min(horizon, min(_BLOCKS, key=lambda length: -horizon % length))
    n_blocks = -(-horizon // block)
    root = math.isqrt(horizon) // block + 1
    n_runs = (
        -(-n_blocks // min(range(root, 2 * root + 1), key=lambda k: -n_blocks % k)) if frugal else 1
    )
    starts = block * np.arange(n_runs * -(-n_blocks // n_runs), dtype=jnp.int32)

    def retreat(relative: States, carry: Any, offsets: Array, start: Array, i: Array) -> tuple:
        step, now = start + i, terms
        if block * len(starts) > horizon:
            now = dataclasses.replace(terms, terminal=terms.terminal | (step >= horizon))
        ahead = Message(offsets[i + 1], relative)
        stage = Stage(now, step_reward, horizon, jnp.minimum(step, horizon), ahead, offsets[i])
        relative = bellman.backup(stage.centred, relative)
        return relative, visit(carry, stage, relative)

    last, zero = last_message(terms, horizon), jnp.int32(0)
    one_step = hoisted(retreat, last.relative, carry, _offsets(terms, last, block), zero, zero)
    one_step = jax.checkpoint(jax.named_scope("backward_step")(one_step))

    def one_block(state: tuple[Message, Any], start: Array) -> tuple[tuple, Array]:
        (ahead, carry), offsets = state, lax.stop_gradient(_offsets(terms, state[0], block))
        relative, carry = lax.fori_loop(
            0,
            block,
            lambda i, x: one_step(*x, offsets, start, block - 1 - jnp.int32(i)),
            (ahead.relative, carry),
        )
        return (Message(offsets[0], relative), carry), offsets[:-1]

    def one_run(state: tuple, starts: Array) -> tuple[tuple, Array]:
        return lax.scan(one_block, state, starts, reverse=True)

    run = jax.checkpoint(one_run) if n_runs > 1 else one_run
    (first, carry), offsets = lax.scan(run, (last, carry), starts.reshape(n_runs, -1), reverse=True)
    return offsets.reshape(-1, *first.offset.shape)[:horizon], first, carry


def _offsets(terms: Terms, ahead: Message, block: int) -> Array:
    """`[block + 1, 1, L]`: an offset for each step of a block, and then that of the step after."""
    # Terminal states below the rest are left out: a plan that gains for ever stays away from them.
    relative = lax.stop_gradient(ahead.relative)
    level = ahead.offset + common_part(relative, ~terms.terminal & (relative > -jnp.inf))
    offsets = [ahead.offset]
    for _ in range(block):
        offsets.append(level := discounted(at_step(terms, 0).discount, level))
    return jnp.stack(offsets[::-1])


def last_message(terms: Terms, horizon: int) -> Message:
    """At the horizon, every state is worth its terminal value."""
    zeros = zero_values(terms)
    return Message(zeros[:1], zeros + at_step(terms, horizon).terminal_value)


def status_of(problem: Problem, first: Message) -> Lanes:
    """How the pass that ended with this message went."""
    fits = (first.offset + first.relative < jnp.inf).all(0) & jnp.isfinite(first.offset[0])
    status = jnp.where(fits, Status.CONVERGED, Status.OUT_OF_PRECISION)
    return jnp.where(problem.valid, status, Status.BAD_INPUT).astype(jnp.int32)
