"""The backward pass over a finite horizon."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.compensated import common_part
from ..numerics.primitives import flip, write_row
from .backup import Backup
from .problem import Problem
from .solution import Solution, Status

# Finding the common part of the values costs a quarter of a step.
_CENTRE_EVERY = 4


def solve(problem: Problem) -> Solution:
    """Fills the table of values, from the last step to the first."""
    backup, horizon, step_reward = (
        Backup.of(problem),
        horizon_of(problem),
        problem.arrays.step_reward,
    )

    def record(tables: tuple, step: Array | int, offset: Array, relative: Array) -> tuple:
        # Rows go straight into the order that users see: transposing afterwards costs as much as
        # the whole pass.
        at = jnp.int32(step)
        return write_row(tables[0], offset.T, at), write_row(tables[1], flip(relative), at)

    def advance(done: Array, state: tuple) -> tuple:
        step = horizon - 1 - done
        stage = backup.plus(None if step_reward is None else step_reward[:, step])
        message = _retreat(Backup.sweep, stage.at_step(step), done, *state[0])
        return message, record(state[1], step, *message)

    last = last_message(backup, horizon)
    tables = tuple(jnp.zeros((x.shape[1], horizon + 1, len(x)), x.dtype) for x in last)
    first, tables = lax.fori_loop(0, horizon, advance, (last, record(tables, horizon, *last)))
    return Solution(tables[0], tables[1], _status(problem, *first))


def first_value(problem: Problem) -> tuple[Array, Array]:
    """The values at step 0, and their status, with no table.

    Under differentiation only about 2√T steps are held at once, and the rest are recomputed.
    """
    backup, horizon, step_reward = (
        Backup.of(problem),
        horizon_of(problem),
        problem.arrays.step_reward,
    )

    @jax.checkpoint
    def advance(message: tuple, inputs: tuple) -> tuple:
        step, extra = inputs
        return _retreat(
            Backup.value, backup.plus(extra).at_step(step), horizon - 1 - step, *message
        ), None

    def run(message: tuple, inputs: tuple) -> tuple:
        return lax.scan(advance, message, inputs, reverse=True)

    length = math.isqrt(horizon) or 1
    steps, whole = (jnp.arange(horizon), by_step(step_reward)), horizon // length * length
    message = last_message(backup, horizon)
    if whole < horizon:
        message, _ = run(message, jax.tree.map(lambda x: x[whole:], steps))
    segments = jax.tree.map(
        lambda x: x[:whole].reshape(whole // length, length, *x.shape[1:]), steps
    )
    (offset, relative), _ = lax.scan(jax.checkpoint(run), message, segments, reverse=True)
    return (offset + relative).T, _status(problem, offset, relative)


def horizon_of(problem: Problem) -> int:
    """The horizon of a problem that has one."""
    assert problem.method.horizon is not None
    return problem.method.horizon


def last_message(backup: Backup, horizon: int) -> tuple[Array, Array]:
    """The offset and the relative values at the horizon."""
    return backup.zeros[:1], backup.zeros + backup.at_step(horizon).terminal_value


def _retreat(
    back_up: Callable, stage: Backup, done: Array, offset: Array, relative: Array
) -> tuple[Array, Array]:
    """One step back: the new offset, and the values relative to it."""
    operands = lax.stop_gradient(relative), stage.terminal
    common = lax.cond(
        done % _CENTRE_EVERY == 0, _common_part, lambda x, _: jnp.zeros_like(x[0]), *operands
    )
    here = lax.stop_gradient(stage.discounted(offset + common))
    return here, back_up(stage.centred(offset, here), relative)


def _common_part(relative: Array, terminal: Array) -> Array:
    # Terminal states below the rest are left out: a plan that gains for ever stays away from them.
    return common_part(relative, ~terminal & (relative > -jnp.inf))


def _status(problem: Problem, offset: Array, relative: Array) -> Array:
    fits = (offset + relative < jnp.inf).all(0) & jnp.isfinite(offset[0])
    status = jnp.where(fits, Status.CONVERGED, Status.OUT_OF_PRECISION)
    return jnp.where(problem.arrays.valid, status, Status.BAD_INPUT).astype(jnp.int32)


def by_step(x: Array | None) -> Any:
    """Swaps the axes of lanes and steps."""
    return None if x is None else x.swapaxes(0, 1)
