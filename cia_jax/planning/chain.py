"""The Markov chain that a stationary policy makes of a model."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from ..model.storage import Actions
from ..model.transitions import Transitions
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

    def drop(self, x: Array) -> Array:
        """`x − P x`, from differences of `x`, so that nothing large cancels."""
        storage = self.transitions.storage
        rises = jax.tree.map(jnp.multiply, self.transitions.onward, storage.differences(x))
        return self.leak * x - total(each(jnp.multiply, self.flow, storage.add_up(rises)))

    def matrix(self) -> Array:
        """P as `[S, S, L]`. Only for small models."""
        return self.transitions.storage.matrix(self.transitions.onward, self.flow)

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
