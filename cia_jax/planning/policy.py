"""A solved plan with no horizon: its policy, its chain, and the derivative of its values."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.failure import nan_unless_zero
from ..numerics.primitives import anywhere, tangent_of
from .backup import Backup, Choice
from .chain import Chain
from .solution import Solution, Status
from .sums import System


class Policy(NamedTuple):
    """A solved plan with no horizon."""

    plain: Backup
    backup: Backup
    """The centred backup, of which `relative` is the fixed point."""
    relative: Array
    choice: Choice
    solution: Solution

    @classmethod
    def of(cls, backup: Backup, solution: Solution) -> "Policy":
        """Recovers the policy from the values."""
        centred, relative, tie = _centred(backup, solution), solution.relative.T, solution.tie
        assert tie is not None
        choice = centred.choose(centred.action_values(relative), lambda: tie.T)
        return cls(backup, centred, relative, choice, solution)

    def chain(self, believed: bool) -> tuple[Chain, Array]:
        """The policy in the believed or the real dynamics, and the states that it never leaves.

        The chain is stopped at those, and throughout a lane that failed, so its sums are finite.
        """
        recurrent = self.for_ever(believed, Chain.recurrent)
        failed = self.solution.status != Status.CONVERGED
        return self.whole_chain(believed).stopped(recurrent | failed), recurrent

    def whole_chain(self, believed: bool) -> Chain:
        """The chain, even if it never ends."""
        dynamics = self.backup.believed(self.relative) if believed else self.plain.transitions
        return Chain.of(self.plain, dynamics, self.choice.policy)

    def for_ever(self, believed: bool, find: Callable[[Chain], Array]) -> Array:
        """The states that `find` flags, or none at no cost if every episode ends."""
        none = jnp.zeros(self.relative.shape, bool)
        if self.solution.endless is None:
            return none
        chain = lax.stop_gradient(self.whole_chain(believed))
        return lax.cond(anywhere(self.solution.endless), lambda: find(chain), lambda: none)


def tangent(
    primals: tuple, tangents: tuple, solution: Solution, budget: int
) -> tuple[Array, Array]:
    """The change in `relative` and `level`, by the implicit function theorem."""
    policy = Policy.of(primals[0], solution)

    def bound(backup: Backup) -> Array:
        return _centred(backup, solution).bound(policy.relative, policy.choice)

    chain, recurrent = policy.chain(believed=True)
    source = tangent_of(bound, primals[:1], tangents[:1])
    if solution.endless is not None:
        source = nan_unless_zero(~recurrent, source)
    system = System.of(chain)
    z = system.solve(source, budget)
    level = system.level(z)
    return (z - (system.share == 0) * level).T, level[:, None]


def _centred(backup: Backup, solution: Solution) -> Backup:
    assert solution.level is not None
    return backup.centred(solution.offset.T).centred(solution.level.T)
