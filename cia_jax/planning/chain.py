"""The Markov chain that a stationary policy makes of a model, and sums along it."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.storage import Actions
from ..model.transitions import Transitions
from ..numerics import linear
from ..numerics.fixpoint import settle
from ..numerics.pieces import each, largest, total
from ..numerics.records import record
from .backup import Backup


@record
class Chain:
    """The discounted matrix `P(s, s') = γ Σ_a π(a|s) p(s'|s, a)`, in every lane."""

    transitions: Transitions
    flow: Actions
    """`γ π`."""
    leak: Array
    """`1 − Σ P(s, ·)`, without cancellation."""

    @classmethod
    def of(cls, backup: Backup, transitions: Transitions, policy: Actions) -> Self:
        """The chain of `policy` in `transitions`, at the backup's discount."""
        flow = [backup.discounted(p) for p in policy]
        leak = backup.leak + total(each(jnp.multiply, flow, transitions.shortfall))
        return cls(transitions, flow, jnp.where(total(policy) > 0, leak, 1))

    def stopped(self, chance: Array) -> Self:
        """The chain that also stops, before each step, with this probability."""
        chance = chance.astype(self.leak.dtype)
        flow = [f * (1 - chance) for f in self.flow]
        return dataclasses.replace(self, flow=flow, leak=self.leak + chance * (1 - self.leak))

    def pull(self, x: Array) -> Array:
        """`P x`."""
        return total(each(jnp.multiply, self.flow, self.transitions.pull(x)))

    def push(self, mass: Array) -> Array:
        """`Pᵀ mass`."""
        return self.transitions.push([f * mass for f in self.flow])

    def leading_to(self, flags: Array) -> Array:
        """The flagged states, and those from which the chain can reach one."""

        def grow(found: Array) -> Array:
            hits = self.transitions.reaches(found)
            return found | largest(each(lambda f, hit: (f > 0) & hit, self.flow, hits))

        return settle(grow, flags)

    def following(self, flags: Array) -> Array:
        """The flagged states, and those that the chain can reach from one."""
        return settle(lambda found: found | (self.push(found.astype(self.leak.dtype)) > 0), flags)

    def recurrent(self) -> Array:
        """The states that the chain, once there, visits for ever."""
        storage, size = self.transitions.storage, len(self.leak)

        def highest_reachable(labels: Array) -> Array:
            def spread(labels: Array) -> Array:
                ahead = jax.tree.map(
                    lambda p, to: jnp.where(p > 0, labels[to], -size),
                    self.transitions.onward,
                    storage.next_state(),
                )
                best = storage.by_action([largest(group) for group in ahead], -size)
                taken = each(lambda f, x: jnp.where(f > 0, x, -size), self.flow, best)
                return jnp.maximum(labels, largest(taken))

            return settle(spread, labels)

        # The highest-numbered state of a closed class is the highest that all of it can reach.
        state = jnp.arange(size, dtype=jnp.int32)[:, None]
        highest = highest_reachable(jnp.where(self.leak > 0, size, state))
        return self.following((highest == state) & (-highest_reachable(-highest) == state))

    def approximate(
        self, b: Array, tolerance: Array | float, budget: Array | int, transposed: bool = False
    ) -> tuple[Array, Array]:
        """An `x` with `x − P x ≈ b`, and what it leaves of `b`."""
        step = self.push if transposed else self.pull
        if len(b) <= linear.DIRECT_STATES:
            matrix = self.transitions.storage.matrix(self.transitions.onward, self.flow)
            inverse = linear.fundamental_matrix(matrix, self.leak)
            x = (inverse * b[:, None]).sum(0) if transposed else (inverse * b).sum(1)
        else:
            x = linear.iterate(
                step, self.leak, b, tolerance=tolerance, budget=budget, transposed=transposed
            )
        return x, b - (x - step(x))

    def total(self, b: Array, budget: int, transposed: bool = False) -> Array:
        """`Σ Pᵗ b`: the expected sum of `b` along the chain, or if transposed, the visits from `b`.

        It is differentiable to any order. A lane whose residual does not pass its check is NaN.
        """
        frozen = lax.stop_gradient(self)
        solve = functools.partial(frozen._checked, budget=budget)
        step = self.push if transposed else self.pull
        return lax.custom_linear_solve(
            lambda x: x - step(x),
            b,
            solve=lambda _, b: solve(b, transposed),
            transpose_solve=lambda _, b: solve(b, not transposed),
        )

    def _checked(self, b: Array, transposed: bool, budget: int) -> Array:
        eps = float(jnp.finfo(b.dtype).eps)
        tolerance = max(eps**0.8 / 4, 4 * eps)
        x, left = self.approximate(b, tolerance, budget, transposed)
        size, given, left = (linear.norm(v, transposed) for v in (x, b, left))
        # Rounding in x hides a residual, so a huge x is trusted only if its method has no such loss.
        steady = linear.leaks_evenly(self.leak) | (len(b) <= linear.DIRECT_STATES)
        resolved = eps * size <= jnp.where(steady, 1 / eps**0.5, 4e-3) * given
        ok = (left <= 4 * tolerance * given + 32 * eps * size) & resolved
        return jnp.where(ok, x, jnp.nan)
