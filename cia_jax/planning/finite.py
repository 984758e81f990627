"""The backward pass over a finite horizon, and its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.storage import Actions
from ..numerics.pieces import each, largest
from ..numerics.primitives import anywhere, flip, tangent_of, write_row
from ..numerics.softmax import finite_part
from .backup import Backup, Choice
from .problem import Problem
from .solution import Solution, Status

# Finding the common part of the values costs a quarter of a step.
_CENTRE_EVERY = 4


def solve(problem: Problem) -> Solution:
    """Fills the table of values, from the last step to the first."""
    backup, horizon, step_reward = Backup.of(problem), _horizon(problem), problem.arrays.step_reward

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

    last = _last(backup, horizon)
    tables = tuple(jnp.zeros((x.shape[1], horizon + 1, len(x)), x.dtype) for x in last)
    first, tables = lax.fori_loop(0, horizon, advance, (last, record(tables, horizon, *last)))
    return Solution(*tables, status=_status(problem, *first))


def first_value(problem: Problem) -> tuple[Array, Array]:
    """The values at step 0, and their status, with no table.

    Under differentiation only about 2√T steps are held at once, and the rest are recomputed.
    """
    backup, horizon, step_reward = Backup.of(problem), _horizon(problem), problem.arrays.step_reward

    @jax.checkpoint
    def advance(message: tuple, inputs: tuple) -> tuple:
        step, extra = inputs
        return _retreat(
            Backup.value, backup.plus(extra).at_step(step), horizon - 1 - step, *message
        ), None

    def run(message: tuple, inputs: tuple) -> tuple:
        return lax.scan(advance, message, inputs, reverse=True)

    length = math.isqrt(horizon) or 1
    steps, whole = (jnp.arange(horizon), _by_step(step_reward)), horizon // length * length
    message = _last(backup, horizon)
    if whole < horizon:
        message, _ = run(message, jax.tree.map(lambda x: x[whole:], steps))
    segments = jax.tree.map(
        lambda x: x[:whole].reshape(whole // length, length, *x.shape[1:]), steps
    )
    (offset, relative), _ = lax.scan(jax.checkpoint(run), message, segments, reverse=True)
    return (offset + relative).T, _status(problem, offset, relative)


def _horizon(problem: Problem) -> int:
    assert problem.method.horizon is not None
    return problem.method.horizon


def _last(backup: Backup, horizon: int) -> tuple[Array, Array]:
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
    """The most that can be taken from all values without carrying any across 0.

    A mean would do harm: one huge penalty would wipe out the digits of every other state. Terminal
    states below the rest are left out, since a plan that gains for ever stays away from them.
    """
    low = jnp.where(terminal | (relative == -jnp.inf), jnp.inf, relative).min(0)
    common = jnp.minimum(jnp.maximum(low, 0), relative.max(0))
    return jnp.where(jnp.isfinite(common), common, 0)


def _status(problem: Problem, offset: Array, relative: Array) -> Array:
    fits = (offset + relative < jnp.inf).all(0) & jnp.isfinite(offset[0])
    status = jnp.where(fits, Status.CONVERGED, Status.OUT_OF_PRECISION)
    return jnp.where(problem.arrays.valid, status, Status.BAD_INPUT).astype(jnp.int32)


def _by_step(x: Array | None) -> Any:
    return None if x is None else x.swapaxes(0, 1)


class Stage(NamedTuple):
    """One step of a solved plan."""

    step: Array
    plain: Backup
    """The step's rewards as they are earned."""
    backup: Backup
    """The centred backup that takes `ahead` to this step's relative values."""
    ahead: Array
    offset: Array
    choice: Choice


def _centred(backup: Backup, step: Array, step_reward: Array | None, offsets: Array) -> Backup:
    return backup.plus(step_reward).at_step(step).centred(offsets[step + 1], offsets[step])


def _choose(centred: Backup, ahead: Array, steps_left: Array) -> Choice:
    q = centred.action_values(ahead)

    def tie(q: Actions) -> Array:
        # Rounding is in proportion to the terms of the best action, and wanders over the steps.
        best = largest(q)
        sizes = each(
            lambda q, r: jnp.where(q == best, abs(q) + abs(r), 0),
            q,
            lax.stop_gradient(centred.reward),
        )
        wander = jnp.minimum(jnp.sqrt(steps_left.astype(best.dtype)), 16)
        return (
            2 * jnp.finfo(best.dtype).eps * wander * jnp.where(best == -jnp.inf, 0, largest(sizes))
        )

    if not centred.transitions.storage.unrolled:
        return centred.choose(q, tie(q))
    # The branch also makes XLA compute Q once, and not again inside each kernel that reads it.
    cold, zeros = anywhere(centred.temperature == 0), centred.zeros
    return centred.choose(q, lax.cond(cold, tie, lambda _: zeros, lax.stop_gradient(q)))


def walk(
    problem: Problem,
    solution: Solution,
    visit: Callable,
    start: Any,
    *,
    reverse: bool = False,
    steps: int | None = None,
) -> tuple[Any, Any]:
    """Scans `visit(carry, stage)` over the steps. Its outputs, lanes last, return `[L, T, ...]`."""
    backup, horizon = Backup.of(problem), _horizon(problem)
    offsets = jnp.moveaxis(solution.offset, 0, -1)

    @jax.checkpoint
    def advance(carry: Any, inputs: tuple) -> tuple:
        step, step_reward, ahead = inputs[0], inputs[1], flip(inputs[2])
        centred = _centred(backup, step, step_reward, offsets)
        choice = _choose(centred, ahead, horizon - step)
        stage = Stage(step, backup.plus(step_reward), centred, ahead, offsets[step], choice)
        carry, output = visit(carry, stage)
        return carry, jax.tree.map(jnp.transpose, output)

    tables = _by_step(problem.arrays.step_reward), _by_step(solution.relative[:, 1:])
    inputs = jax.tree.map(lambda x: x[:steps], (jnp.arange(horizon), *tables))
    carry, outputs = lax.scan(advance, start, inputs, reverse=reverse)
    return carry, jax.tree.map(_by_step, outputs)


def tangent(primals: tuple, tangents: tuple, solution: Solution) -> Array:
    """The change in the values: a linear backward pass, whose transpose is the forward pass.

    Each step's policy is recomputed from the table, so reverse mode keeps nothing else.
    """
    (backup, step_reward), (d_backup, d_step_reward) = primals, tangents
    horizon = solution.relative.shape[1] - 1
    offsets = jnp.moveaxis(solution.offset, 0, -1)

    @jax.checkpoint
    def advance(d_ahead: Array, inputs: tuple) -> tuple[Array, Array]:
        step, extra, d_extra = inputs
        # Indexed in place, because scanning over the table would first copy it.
        ahead = flip(lax.dynamic_index_in_dim(solution.relative, step + 1, 1, keepdims=False))
        choice = _choose(_centred(backup, step, extra, offsets), ahead, horizon - step)
        change = tangent_of(
            lambda backup, extra, ahead: _centred(backup, step, extra, offsets).bound(
                ahead, choice
            ),
            (backup, extra, ahead),
            (d_backup, d_extra, d_ahead),
        )
        return change, flip(d_ahead)

    d_last = tangent_of(lambda b: finite_part(_last(b, horizon)[1]), (backup,), (d_backup,))
    steps = jnp.arange(horizon), _by_step(step_reward), _by_step(d_step_reward)
    d_first, d_rest = lax.scan(advance, d_last, steps, reverse=True)
    return jnp.concatenate([flip(d_first)[:, None], _by_step(d_rest)], axis=1)
