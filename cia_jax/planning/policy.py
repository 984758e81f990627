"""A solved plan with no horizon: its policy, sums along its chain, and its values' derivative."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.transitions import Transitions
from ..numerics.pieces import each, total
from ..numerics.primitives import anywhere, deferred, tangent_of
from . import many_goals, sums
from .backup import Backup, Choice
from .chain import Chain
from .lanes import in_groups
from .problem import Problem
from .shared_chains import Chains
from .solution import Solution, Status
from .sums import Sum


class Policy(NamedTuple):
    """A solved plan with no horizon."""

    problem: Problem
    solution: Solution
    plain: Backup
    backup: Backup
    """The centred backup, of which `relative` is the fixed point."""
    relative: Array
    choice: Choice

    @classmethod
    def of(cls, problem: Problem, solution: Solution, n_rows: int | None = None) -> "Policy":
        """Recovers the policy from the values. With `n_rows`, only those states' `choice`."""
        backup = Backup.of(problem)
        backup = (
            backup
            if n_rows is None
            else problem.storage.only(jnp.arange(n_rows), backup, jnp.int32(0))
        )
        centred, relative = _centred(backup, solution), solution.relative.T
        q, policy, log_policy = centred.choose(centred.action_values(relative))
        # An action that is nearly certain gets its tiny log from the others' probabilities.
        others = total([jnp.where(p > 0.75, 0, p) for p in policy])
        certain = jnp.log1p(-jnp.where(others < 0.5, others, 0))
        log_policy = each(lambda p, log: jnp.where(p > 0.75, certain, log), policy, log_policy)
        return cls(problem, solution, backup, centred, relative, Choice(q, policy, log_policy))

    @property
    def resting(self) -> Array:
        """`[S, L]`: the states in which an episode rests for ever, which counts as its end."""
        resting = self.solution.resting
        return jnp.zeros((1, 1), bool) if resting is None else resting.T

    def dynamics(self, believed: bool) -> Transitions:
        """The dynamics as the backup weighs them, or as they really are."""
        return self.backup.believed(self.relative) if believed else self.plain.transitions

    def chain(self, believed: bool) -> Chain:
        """The policy in those dynamics. It stops at once in a lane that failed."""
        chain = Chain.of(self.plain, self.dynamics(believed), self.choice.policy)
        return chain.stopped(self.resting | (self.solution.status != Status.CONVERGED))

    def solver(self, believed: bool) -> Callable[[Sum, bool], Sum]:
        """A function `(b, transposed) -> (I − P)⁻¹ b` for that chain, with no derivative."""
        problem, solution = self.problem, self.solution
        # The real dynamics of the exact backup are not the ones that its goals share.
        shares = solution.shared is not None and (believed or problem.method.backup == "soft")
        chains = many_goals.chains_of(problem, solution) if shares else None
        return _solver(problem, solution, chains, believed)

    def expected_sum(self, b: Array, believed: bool, scale: Array | None = None) -> Sum:
        """From each state, the expected discounted sum of `b`."""
        return sums.expected_sum(self.chain(believed), b, self.solver(believed), scale)

    def expected_visits(self, start: Array, believed: bool) -> Array:
        """The expected discounted visits to each state: the transpose of `expected_sum`."""
        transpose = jax.linear_transpose(lambda b: self.expected_sum(b, believed), start)
        return transpose(Sum(start, start.sum(0)))[0]


def _solver(
    problem: Problem, solution: Solution, chains: Chains | None, believed: bool
) -> Callable:
    given = lax.stop_gradient((problem, solution)), chains
    return lambda b, way: deferred(functools.partial(_solve, believed, way), given, b)


def _solve(believed: bool, transposed: bool, given: tuple, b: Sum) -> Sum:
    (problem, solution), chains = given

    def refined(problem: Problem, solution: Solution, b: Sum) -> Sum:
        patience = jnp.nan if solution.patience is None else solution.patience[0]
        chain = Policy.of(problem, solution).chain(believed)
        return _turned(sums.refined(chain, problem.method, patience, _turned(b), transposed))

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


def tangent(problem: Problem, d_problem: Problem, solution: Solution) -> tuple[Array, Array]:
    """The change in `relative` and `level`, by the implicit function theorem."""
    if solution.shared is not None and problem.method.linear_in_z:
        chains = many_goals.chains_of(problem, solution)
        solver = _solver(problem, solution, chains, believed=True)

        def solve(b: Array, transposed: bool) -> Array:
            x = solver(Sum(b, b.sum(0)), transposed)
            return x.rest + x.level

        whole = many_goals.tangent(problem, d_problem, solution, chains, solve)
        return whole, jnp.zeros_like(whole[:, :1])

    policy = Policy.of(problem, solution)

    def bound(problem: Problem) -> Array:
        return _centred(Backup.of(problem), solution).bound(policy.relative, policy.choice)

    source = tangent_of(bound, (problem,), (d_problem,))
    change = policy.expected_sum(jnp.where(policy.resting, 0, source), believed=True)
    return change.rest.T, change.level[:, None]


def _centred(backup: Backup, solution: Solution) -> Backup:
    assert solution.level is not None and solution.tie is not None
    return backup.centred(solution.offset.T).centred(solution.level.T).tied(solution.tie.T)
