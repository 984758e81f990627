"""Values and policies at a few entries of a problem of many goals, with no table of either.

Time and memory then follow the number of links, whatever the number of goals or of one state's
actions. See `many_goals`.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.mdp import MDP
from ..numerics.devices import everywhere
from ..numerics.host import on_host
from ..numerics.softmax import finite_part, soft_maximum
from . import many_goals, shared_factors
from .goal_equations import at_lanes
from .links import Links
from .options import Options, batch_shape
from .problem import Problem
from .shared_chains import Entries
from .solution import Status


def by_links(mdp: MDP, options: Options) -> bool:
    """Whether `Routes` can stand in for a plan, at any temperature above 0."""
    linear = options.linear_in_z and many_goals.may_be_linear(mdp, options, mdp.storage)
    return linear and len(batch_shape(mdp, options)) <= 1


def suits_fits(mdp: MDP, options: Options) -> bool:
    """Whether a fit had better use `Routes` than a plan."""
    large = options.linear_solver == "sparse" and mdp.schedule is None
    return by_links(mdp, options) and (large or many_goals.pays(mdp, options))


class Routes(NamedTuple):
    """A problem that is `by_links`. Indices are `[R]`."""

    problem: Problem
    links: Links
    n_lanes: int

    @classmethod
    def of(cls, mdp: MDP, options: Options) -> Self:
        """From a model with one batch axis or none."""
        temperature, (n_lanes,) = options.temperature, batch_shape(mdp, options) or (1,)
        options = dataclasses.replace(options, temperature=jnp.atleast_1d(temperature))
        problem = jax.tree.map(everywhere, Problem.of(mdp, options))
        return cls(problem, Links.of(problem), n_lanes)

    def values(self, lane: Array, state: Array) -> tuple[Array, Array, Array]:
        """V in two parts, with no derivative, and the worst lane's status. `RUNNING` declines."""
        like = jnp.zeros(len(lane), self.links.temperature.dtype)
        high, low, status = on_host(
            functools.partial(shared_factors.some_values, self.n_lanes),
            (like, like, jnp.int32(0)),
            *lax.stop_gradient((self.links, lane, state)),
        )
        return high, low, jnp.where(self.problem.valid.all(), status, jnp.int32(Status.BAD_INPUT))

    def change(self, lane: Array, state: Array) -> Array:
        """Zeros that have the derivatives of `log z` there."""
        like = jnp.zeros(len(lane), self.links.temperature.dtype)
        return many_goals.change_in_log_z(self.n_lanes, Entries(self.links, lane, state), like)

    def states_of(self, state: Array, action: Array) -> Array:
        """`[1 + K, R]`: each state, and then where its action can lead."""
        link = self.problem.storage.sources(state, action)
        return jnp.concatenate([state[None], self.links.head[link]])

    def log_policy(
        self, lane: Array, state: Array, action: Array, high: Array, low: Array
    ) -> Array:
        """`log π = log Σ M(s, s') z(s') / z(s)`, given V in two parts at `states_of`."""
        links, link = self.links, self.problem.storage.sources(state, action)
        head, temperature, here = links.head[link], self._temperature(lane), finite_part(low[0])
        rise = ((high[1:] - high[0]) + (low[1:] - here)) / temperature
        if links.terminated is not None:
            prize = at_lanes(links.log_prize, lane, head) - (high[0] + here) / temperature
            if links.exits is not None:
                prize = jnp.where(at_lanes(links.exits, lane, head), prize, -jnp.inf)
            rise = jnp.where(links.terminated[0, link], prize, rise)
        acts = (link >= 0) & (low[0] > -jnp.inf) & ~at_lanes(links.terminal, lane, state)
        terms = jnp.where(acts, at_lanes(links.log_weight, lane, link) + rise, -jnp.inf)
        return terms[0] if len(terms) == 1 else soft_maximum(terms, jnp.ones((), terms.dtype))

    def solved_log_policy(self, lane: Array, state: Array, action: Array) -> tuple[Array, Array]:
        """`log_policy` with no plan at hand, and the status from `values`."""
        states = self.states_of(state, action)
        entries = jnp.tile(lane, len(states)), states.ravel()
        high, low, status = self.values(*entries)
        low += self._temperature(entries[0]) * self.change(*entries)
        parts = high.reshape(states.shape), low.reshape(states.shape)
        return self.log_policy(lane, state, action, *parts), status

    def _temperature(self, lane: Array) -> Array:
        """As a mere unit of V: its derivatives are in those of the weights and of `log z`."""
        return lax.stop_gradient(at_lanes(self.links.temperature, lane, 0))
