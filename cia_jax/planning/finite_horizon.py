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
from .terms import discounting_evidence, terms_of, zero_values

# Finding the common part of the values costs a quarter of a step, so it is done once a block. Of
# these lengths, the one that best divides the horizon is taken.
_BLOCK_LENGTHS = (6, 5, 4)


def solve(problem: Problem) -> Solution:
    """Fills the table of values, from the last step to the first."""
    lanes, horizon, problem = problem.n_lanes, problem.horizon, problem.vectorised()
    terms = terms_of(problem)

    def fill(table: Array, at: Stage, relative: States) -> Array:
        return write_row(table, relative, at.step, problem.storage.gathers)

    last = last_message(terms, horizon)
    blank = blank_table(lanes, horizon + 1, last.relative)
    offsets, first, table = backward(problem, terms, fill, blank)
    # Afterwards, since spare steps write to this row too.
    table = write_row(table, last.relative, horizon, gathered=False)
    offset = jnp.concatenate([offsets, last.offset[None]]).transpose(2, 0, 1)
    return Solution(offset, table, status_of(problem, first))


def first_value(problem: Problem) -> tuple[Array, Lanes]:
    """The values `[L, S]` at step 0, and their status, with no table."""
    problem = problem.vectorised()
    _, first, _ = backward(problem, terms_of(problem), lambda *_: None, None, recompute=True)
    return (first.offset + first.relative).T, status_of(problem, first)


def backward(
    problem: Problem, terms: Terms, visit: Callable, carry: Any, *, recompute: bool = False
) -> tuple[Array, Message, Any]:
    """Backs the values up from the horizon, and calls `carry = visit(carry, stage, relative)`.

    Steps run in blocks of one length, so that an accelerator never waits on a branch. Where those
    reach past the horizon, the spare steps repeat the horizon itself, at which every state is
    terminal. With `recompute`, a derivative holds about 2√T steps at once and recomputes the rest.

    Returns each step's offset `[T, 1, L]`, the message at step 0, and the last carry.
    """
    horizon, step_reward = problem.horizon, problem.options.step_reward
    block, starts = _blocks(horizon, recompute)

    def retreat(relative: States, carry: Any, offsets: Array, start: Array, i: Array) -> tuple:
        step, now = start + i, terms
        if block * starts.size > horizon:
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

        def step_back(done: Array, state: tuple) -> tuple:
            return one_step(*state, offsets, start, block - 1 - jnp.int32(done))

        relative, carry = lax.fori_loop(0, block, step_back, (ahead.relative, carry))
        return (Message(offsets[0], relative), carry), offsets[:-1]

    def one_run(state: tuple, starts: Array) -> tuple[tuple, Array]:
        return lax.scan(one_block, state, starts, reverse=True)

    run: Any = jax.checkpoint(one_run) if len(starts) > 1 else one_run
    (first, carry), offsets = lax.scan(run, (last, carry), starts, reverse=True)
    return offsets.reshape(-1, *first.offset.shape)[:horizon], first, carry


def _blocks(horizon: int, recompute: bool) -> tuple[int, np.ndarray]:
    """The length of a block, and each block's first step, `[runs, blocks]`.

    A run is what a derivative recomputes at a time. It has √T to 2√T steps, or else all of them.
    """
    length = min(horizon, min(_BLOCK_LENGTHS, key=lambda length: -horizon % length))
    needed, fewest = math.ceil(horizon / length), math.isqrt(horizon) // length + 1
    choices = range(min(fewest, needed), 2 * fewest + 1) if recompute else [needed]
    in_run = min(choices, key=lambda count: -needed % count)
    starts = length * np.arange(needed + -needed % in_run, dtype=np.int32)
    return length, starts.reshape(-1, in_run)


def _offsets(terms: Terms, ahead: Message, block: int) -> Array:
    """`[block + 1, 1, L]`: an offset for each step of a block, and then that of the step after."""
    # Terminal states below the rest are left out: a plan that gains for ever stays away from them.
    relative = lax.stop_gradient(ahead.relative)
    level = ahead.offset + common_part(relative, ~terms.terminal & (relative > -jnp.inf))
    offsets = [ahead.offset]
    for _ in range(block):
        offsets.append(level := discounted(discounting_evidence(terms, 0).discount, level))
    return jnp.stack(offsets[::-1])


def last_message(terms: Terms, horizon: int) -> Message:
    """At the horizon, every state is worth its terminal value."""
    zeros = zero_values(terms)
    return Message(zeros[:1], zeros + discounting_evidence(terms, horizon).terminal_value)


def status_of(problem: Problem, first: Message) -> Lanes:
    """How the pass that ended with this message went."""
    fits = (first.offset + first.relative < jnp.inf).all(0) & jnp.isfinite(first.offset[0])
    status = jnp.where(fits, Status.CONVERGED, Status.OUT_OF_PRECISION)
    return jnp.where(problem.valid, status, Status.BAD_INPUT).astype(jnp.int32)
