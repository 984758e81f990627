"""A plan with a horizon, one step at a time."""

import dataclasses
import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..model.dynamics import Dynamics
from ..model.storage import Actions, States
from ..numerics.control_flow import shortcut_unless, stored
from ..numerics.hoisting import hoisted
from ..numerics.softmax import Distribution, tie_tolerance
from ..numerics.tables import blank_table, widened, write_row
from .centring import centred
from .problem import Problem
from .solution import Solution
from .terms import discounting_evidence, terms_of, with_step_reward


class Message(NamedTuple):
    """The values at one step, as `offset + relative`. See `centring`."""

    offset: Array
    """`[1, L]`: one for all states."""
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
    """The next step's values."""
    offset: Array

    @classmethod
    def of(cls, terms: Terms, step_reward: Array | None, solution: Solution, step: Array) -> Self:
        """From a solved plan's tables. For `Rows`, each may have a step of its own."""
        storage, (offset, relative) = terms.dynamics.storage, (solution.offset, solution.relative)
        read = functools.partial(storage.from_table, lanes=len(terms.temperature))
        ahead = Message(read(offset, step + 1), read(relative, step + 1))
        return cls(terms, step_reward, offset.shape[1] - 1, step, ahead, read(offset, step))

    @cached_property
    def plain(self) -> Terms:
        """With this step's rewards, as they are earned."""
        return with_step_reward(self.terms, self.step_reward, self.step)

    @cached_property
    def centred(self) -> Terms:
        """The terms that take the next step's relative values to this one's."""
        return centred(discounting_evidence(self.plain, self.step), self.ahead.offset, self.offset)

    @cached_property
    def q(self) -> Actions:
        """Q, less the offset."""
        return self._kept(bellman.action_values(self.centred, self.ahead.relative))

    @cached_property
    def policy(self) -> Distribution:
        """π at every state."""
        return bellman.policy(self.centred, self.q, self.best, self._kept)

    @cached_property
    def best(self) -> States:
        """The largest `q`. At temperature 0 it is less by a rounding, so that equal ones tie."""
        cold, q = self.terms.temperature == 0, self.q

        def less_ties(peak: States) -> States:
            # What is cheap is worked out afresh, or XLA would copy it for a branch seldom taken.
            terms = dataclasses.replace(self).centred
            cheap = terms.averages and terms.dynamics.storage.gathers
            values = bellman.action_values(terms, self.ahead.relative) if cheap else q
            tie = tie_tolerance(values, terms.reward, self.horizon - self.step)
            return peak - lax.stop_gradient(jnp.where(cold, tie, 0))

        peak = self._kept(q.max())
        unrolled = self.terms.dynamics.storage.unrolled
        return shortcut_unless(cold, less_ties, lambda x: x, peak) if unrolled else less_ties(peak)

    def _kept(self, x: Any) -> Any:
        """`x`, stored in a large model, or XLA would compute it again in each action's kernel."""
        return stored(x) if self.terms.dynamics.storage.unrolled else x

    def dynamics(self, tilted: bool) -> Dynamics:
        """The dynamics as the backup weighs them, or as they really are."""
        if tilted:
            return bellman.tilted_dynamics(self.centred, self.ahead.relative)
        return self.terms.dynamics


def walk(
    problem: Problem, solution: Solution, visit: Callable, start: States | None = None
) -> list[Array]:
    """Scans `mass, rows = visit(mass, stage)` forward over the steps of a solved plan.

    Rows `[n, L]` come back as tables `[L, T, n]`. With a `start` for the mass, the first table
    begins with that, and is one longer.
    """
    lanes, horizon, problem = problem.n_lanes, problem.horizon, problem.vectorised()
    terms, step_reward = terms_of(problem), problem.options.step_reward
    start = None if start is None else widened(start.T, problem.n_lanes).T

    def at_stage(mass: States | None, step: Array) -> tuple:
        return visit(mass, Stage.of(terms, step_reward, solution, step))

    one_step = jax.checkpoint(hoisted(at_stage, start, jnp.int32(0)))
    rows = jax.eval_shape(one_step, start, jnp.int32(0))[1]
    tables = [blank_table(lanes, horizon, row) for row in rows]
    if start is not None:
        tables[0] = write_row(blank_table(lanes, horizon + 1, start), start, 0)

    def advance(state: tuple, step: Array) -> tuple[tuple, None]:
        mass, rows = one_step(state[0], step)
        filling = zip(state[1], rows, strict=True)
        return (mass, [write_row(x, row, step + x.shape[1] - horizon) for x, row in filling]), None

    return lax.scan(advance, (start, tables), jnp.arange(horizon, dtype=jnp.int32))[0][1]
