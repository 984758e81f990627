"""A plan with a horizon, one step at a time."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..model.dynamics import Dynamics
from ..model.rows import Rows
from ..model.storage import Actions, States
from ..numerics.control_flow import shortcut_unless
from ..numerics.hoisting import hoisted
from ..numerics.softmax import Distribution, tie_tolerance
from ..numerics.tables import blank_table, read_row, write_row
from .centring import centred
from .problem import Problem
from .solution import Solution
from .terms import at_step, terms_of, with_step_reward


class Message(NamedTuple):
    """The values at one step, as `offset + relative`. See `centring`."""

    offset: States
    """`[1, L]`."""
    relative: States


@dataclasses.dataclass
class Stage:
    """One step of a plan. What follows from the next step's values is worked out when asked for."""

    terms: Terms
    """Those that all steps share."""
    step_reward: Array | None
    horizon: int
    step: Array
    ahead: Message
    offset: States

    @classmethod
    def of(cls, terms: Terms, step_reward: Array | None, solution: Solution, step: Array) -> Self:
        """From a solved plan's tables. For `Rows`, each may have a step of its own."""
        storage, (offset, relative) = terms.dynamics.storage, (solution.offset, solution.relative)
        read = storage.per_state if isinstance(storage, Rows) else read_row
        ahead = Message(read(offset, step + 1), read(relative, step + 1))
        return cls(terms, step_reward, offset.shape[1] - 1, step, ahead, read(offset, step))

    @cached_property
    def plain(self) -> Terms:
        """With this step's rewards, as they are earned."""
        return with_step_reward(self.terms, self.step_reward, self.step)

    @cached_property
    def centred(self) -> Terms:
        """The terms that take the next step's relative values to this one's."""
        return centred(at_step(self.plain, self.step), self.ahead.offset, self.offset)

    @cached_property
    def q(self) -> Actions:
        """Q, less the offset."""
        return bellman.action_values(self.centred, self.ahead.relative)

    @cached_property
    def policy(self) -> Distribution:
        """π. At temperature 0, actions that are equal but for rounding share it."""
        cold, best = self.terms.temperature == 0, self.q.max()

        def tie() -> States:
            # Centred afresh, or the rewards would be written out for a branch that is seldom taken.
            reward = dataclasses.replace(self).centred.reward
            return jnp.where(cold, tie_tolerance(self.q, reward, self.horizon - self.step), 0)

        # The branch also makes XLA compute Q once, and not again inside each action's kernel.
        unrolled = self.terms.dynamics.storage.unrolled
        tolerance = shortcut_unless(cold, tie, lambda: jnp.zeros_like(best)) if unrolled else tie()
        return bellman.policy(dataclasses.replace(self.centred, tie=tolerance), self.q)

    def dynamics(self, tilted: bool) -> Dynamics:
        """The dynamics as the backup weighs them, or as they really are."""
        if tilted:
            return bellman.tilted_dynamics(self.centred, self.ahead.relative)
        return self.terms.dynamics


def by_state(x: Actions) -> Array:
    """`[S·A, L]`: a row for `tabulate`, in the order that users see."""
    return jnp.concatenate([part.swapaxes(0, 1) for part in x.parts], 1).reshape(
        -1, x.parts[0].shape[-1]
    )


def walk(problem: Problem, solution: Solution, visit: Callable, start: Any, **how: Any) -> tuple:
    """`tabulate` for `visit(carry, stage)`, over the steps of a solved plan."""
    terms, step_reward = terms_of(problem), problem.options.step_reward

    def at_stage(carry: Any, step: Array) -> tuple:
        return visit(carry, Stage.of(terms, step_reward, solution, step))

    return tabulate(at_stage, start, problem.horizon, **how)


def tabulate(visit: Callable, start: Any, steps: int, first: Any = None) -> tuple[Any, Any]:
    """Scans `carry, rows = visit(carry, step)`. Rows `[n, L]` come back as tables `[L, steps, n]`.

    A table that has a row in `first` begins with that row, and is one longer.
    """
    visit = jax.checkpoint(hoisted(visit, start, jnp.int32(0)))
    structure: Any
    rows, structure = jax.tree.flatten(jax.eval_shape(visit, start, jnp.int32(0))[1])
    firsts = [None] * len(rows) if first is None else structure.flatten_up_to(first)

    def begin(row: Any, first: Array | None) -> Array:
        table = blank_table(row, steps + (first is not None))
        return table if first is None else write_row(table, first, 0)

    def advance(state: tuple, step: Array) -> tuple[tuple, None]:
        carry, rows = visit(state[0], step)
        filling = zip(state[1], jax.tree.leaves(rows), strict=True)
        return (carry, [write_row(t, row, step + t.shape[1] - steps) for t, row in filling]), None

    state = start, list(map(begin, rows, firsts))
    carry, tables = lax.scan(advance, state, jnp.arange(steps, dtype=jnp.int32))[0]
    return carry, structure.unflatten(tables)
