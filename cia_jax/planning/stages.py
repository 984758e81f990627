"""A solved plan with a horizon, step by step: its policies, and the derivative of its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.pieces import each, largest
from ..numerics.primitives import flip, tangent_of
from ..numerics.softmax import finite_part
from .backup import Backup, Choice
from .finite import by_step, horizon_of, last_message
from .problem import Problem
from .solution import Solution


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


def _choose(
    backup: Backup, step: Array, step_reward: Array | None, offsets: Array, ahead: Array
) -> Choice:
    centred = _centred(backup, step, step_reward, offsets)
    q = centred.action_values(ahead)

    def tie() -> Array:
        # Centred afresh, or the rewards would be written out for a branch that is seldom taken.
        best, reward = largest(q), _centred(backup, step, step_reward, offsets).reward
        # Rounding is in proportion to the terms of the best action, and wanders over the steps.
        sizes = each(lambda q, r: jnp.where(q == best, abs(q) + abs(r), 0), q, reward)
        wander = jnp.minimum(jnp.sqrt((len(offsets) - 1 - step).astype(best.dtype)), 16)
        size = jnp.where(best == -jnp.inf, 0, largest(sizes))
        return jnp.where(backup.temperature > 0, 0, 2 * jnp.finfo(best.dtype).eps * wander * size)

    return centred.choose(q, tie)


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
    backup, horizon = Backup.of(problem), horizon_of(problem)
    offsets = jnp.moveaxis(solution.offset, 0, -1)

    @jax.checkpoint
    def advance(carry: Any, inputs: tuple) -> tuple:
        step, step_reward, ahead = inputs[0], inputs[1], flip(inputs[2])
        centred = _centred(backup, step, step_reward, offsets)
        choice = _choose(backup, step, step_reward, offsets, ahead)
        stage = Stage(step, backup.plus(step_reward), centred, ahead, offsets[step], choice)
        carry, output = visit(carry, stage)
        return carry, jax.tree.map(jnp.transpose, output)

    tables = by_step(problem.arrays.step_reward), by_step(solution.relative[:, 1:])
    inputs = jax.tree.map(lambda x: x[:steps], (jnp.arange(horizon), *tables))
    carry, outputs = lax.scan(advance, start, inputs, reverse=reverse)
    return carry, jax.tree.map(by_step, outputs)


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
        choice = _choose(backup, step, extra, offsets, ahead)
        change = tangent_of(
            lambda backup, extra, ahead: _centred(backup, step, extra, offsets).bound(
                ahead, choice
            ),
            (backup, extra, ahead),
            (d_backup, d_extra, d_ahead),
        )
        return change, flip(d_ahead)

    d_last = tangent_of(lambda b: finite_part(last_message(b, horizon)[1]), (backup,), (d_backup,))
    steps = jnp.arange(horizon), by_step(step_reward), by_step(d_step_reward)
    d_first, d_rest = lax.scan(advance, d_last, steps, reverse=True)
    return jnp.concatenate([flip(d_first)[:, None], by_step(d_rest)], axis=1)
