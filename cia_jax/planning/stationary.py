"""A solved plan with no horizon: its policy, and sums along the chain that this makes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..bellman import Terms
from ..model.dynamics import Dynamics
from ..model.storage import Actions, States
from ..numerics.control_flow import anywhere
from ..numerics.pieces import where
from ..numerics.primitives import deferred
from ..numerics.softmax import Distribution
from . import many_goals, sums
from .centring import centred
from .chain import Chain
from .lanes import in_groups
from .problem import Problem
from .shared_chains import Solved
from .solution import Solution, Status
from .sums import Sum
from .terms import terms_of


class Stationary(NamedTuple):
    """The one stage of a plan with no horizon, which every step repeats."""

    problem: Problem
    solution: Solution
    plain: Terms
    """With the rewards as they are earned."""
    centred: Terms
    """The terms of which `relative` is the fixed point."""
    relative: States
    q: Actions
    """Q, less the offset."""
    policy: Distribution

    @classmethod
    def of(cls, problem: Problem, solution: Solution) -> "Stationary":
        """Recovers the policy from the values."""
        plain, relative = terms_of(problem), problem.storage.per_state(solution.relative)
        terms = centred_on(plain, solution)
        q = bellman.action_values(terms, relative)
        probability, log = bellman.policy(terms, q)
        # An action that is nearly certain gets its tiny log from the others' probabilities.
        others = where(probability > 0.75, 0, probability).sum()
        log = where(probability > 0.75, jnp.log1p(-jnp.where(others < 0.5, others, 0)), log)
        return cls(problem, solution, plain, terms, relative, q, Distribution(probability, log))

    @property
    def offset(self) -> States:
        """All of the values but `relative`."""
        return self.solution.base.T

    @property
    def resting(self) -> States:
        """The states in which an episode rests for ever, which counts as its end."""
        resting = self.solution.resting
        return jnp.zeros((1, 1), bool) if resting is None else resting.T

    def dynamics(self, tilted: bool) -> Dynamics:
        """The dynamics as the backup weighs them, or as they really are."""
        return (
            bellman.tilted_dynamics(self.centred, self.relative) if tilted else self.plain.dynamics
        )

    def chain(self, tilted: bool) -> Chain:
        """The policy in those dynamics. It stops at once in a lane that failed."""
        chain = Chain.of(self.plain, self.dynamics(tilted), self.policy.probability)
        return chain.stopped(self.resting | (self.solution.status != Status.CONVERGED))

    def expected_sum(self, b: States, tilted: bool, scale: States | None = None) -> Sum:
        """From each state, the expected discounted sum of `b` along that chain."""
        problem, solution = self.problem, self.solution
        # The real dynamics of the exact backup are not the ones that its goals share.
        shares = solution.shared is not None and (tilted or not self.plain.exact)
        chains = many_goals.solved(problem, solution) if shares else None
        solve = _chain_solver(problem, solution, chains, tilted)
        return sums.expected_sum(self.chain(tilted), b, solve, scale)

    def expected_visits(self, start: States, tilted: bool) -> States:
        """The expected discounted visits to each state: the transpose of `expected_sum`."""
        transpose = jax.linear_transpose(lambda b: self.expected_sum(b, tilted), start)
        return transpose(Sum(start, start.sum(0)))[0]


def centred_on(terms: Terms, solution: Solution) -> Terms:
    """The terms of which the solution's relative values are the fixed point."""
    parts = solution.offset, solution.level, solution.tie
    offset, level, tie = jax.tree.map(terms.dynamics.storage.per_state, parts)
    return dataclasses.replace(centred(centred(terms, offset), level), tie=tie)


def _chain_solver(
    problem: Problem, solution: Solution, chains: Solved | None, tilted: bool
) -> Callable[[Sum, bool], Sum]:
    """A function `(b, transposed) -> (I − P)⁻¹ b` for the plan's chain, with no derivative."""
    given = lax.stop_gradient(((problem, solution), chains))
    return lambda b, way: deferred(functools.partial(_solve, tilted, way), given, b)


def _solve(tilted: bool, transposed: bool, given: tuple, b: Sum) -> Sum:
    (problem, solution), chains = given

    def refined(problem: Problem, solution: Solution, b: Sum) -> Sum:
        patience: Array | float = jnp.nan if solution.patience is None else solution.patience[0]
        chain = Stationary.of(problem, solution).chain(tilted)
        return _turned(sums.refined(chain, problem.options, patience, _turned(b), transposed))

    def general() -> Sum:
        return _turned(in_groups(refined, problem, solution, _turned(b)))._replace(scale=b.scale)

    def shared() -> Sum:
        return b._replace(
            rest=many_goals.sum_along(chains, b.rest, transposed), level=jnp.zeros_like(b.level)
        )

    if chains is None:
        return general()
    return lax.cond(anywhere(~solution.shared), general, shared)


def _turned(x: Sum) -> Sum:
    return jax.tree.map(jnp.transpose, x)
