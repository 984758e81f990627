"""The Markov chain that a stationary policy makes of a model."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from ..model.storage import Actions, Outcomes
from ..model.transitions import Transitions
from ..numerics.compensated import rounded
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
    """`1 − Σ P(s, ·)`: the chance of stopping. It is computed without cancellation, since at
    discount 0.9999 it holds all the information that float32 would round away from P."""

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

    def merged(self) -> Self:
        """The same chain. A dense one is summed over its actions, for work on each entry."""
        dynamics = self.transitions
        if dynamics.storage.layout is not None:
            return self
        flow, one = jnp.concatenate(self.flow), [jnp.ones_like(self.leak)[None]]
        return dataclasses.replace(self, transitions=dynamics.mixed(flow), flow=one)

    def weights(self) -> Outcomes:
        """Each outcome's part of P."""
        groups = self.transitions.onward, self.transitions.storage.at_action(self.flow)
        return [[p * flow for p in group] for group, flow in zip(*groups, strict=True)]

    def pull(self, x: Array) -> Array:
        """`P x`."""
        return total(each(jnp.multiply, self.flow, self.transitions.pull(x)))

    def following_likeliest(self) -> Callable[[Array], Array]:
        """`pull` for the likeliest action alone, which gathers A times less. For one lane."""
        step = self.transitions.storage.follow(self.flow, self.transitions.onward)
        onward = total(self.flow)
        return lambda x: onward * step(x)

    def push(self, mass: Array) -> Array:
        """`Pᵀ mass`."""
        return self.transitions.push([f * mass for f in self.flow])

    def mean(self, x: Outcomes) -> Array:
        """`Σ P x`, for one finite number an outcome."""
        means = self.transitions.storage.dot(self.transitions.onward, x)
        return total(each(jnp.multiply, self.flow, means))

    def leaving(self) -> Array:
        """`1 − P(s, s)`, without cancellation."""
        storage = self.transitions.storage
        states = jnp.arange(storage.n_states, dtype=jnp.int32)[:, None]
        groups = zip(storage.next_state(), storage.at_state(states), strict=True)
        return self.leak + self.mean([[to[..., None] != s for to in group] for group, s in groups])

    def drop(self, x: Array) -> tuple[Array, Array]:
        """`x − P x` from differences of `x`, so that nothing large cancels, and its terms' size."""
        rises = self.transitions.storage.differences(x)
        size = jnp.abs(self.leak * x) + self.mean(jax.tree.map(jnp.abs, rises))
        return self.leak * x - self.mean(rises), size

    def net_outflow(self, mass: Array) -> tuple[Array, Array]:
        """`mass − Pᵀ mass`, conserving mass exactly, and the size of what passes each state.

        Flows in and out nearly cancel. Each is cut into a multiple of a coarse unit, in which sums
        are exact, and a small remainder (Rump, Ogita and Oishi's extraction).
        """
        storage, size = self.transitions.storage, jnp.abs(mass) + self.push(jnp.abs(mass))

        def at_origin(x: Array) -> Outcomes:
            groups = zip(self.transitions.onward, storage.at_state(x), strict=True)
            return [[here] * len(group) for group, here in groups]

        def parts(flow: Array, size: Array) -> Array:
            coarse = (flow + 4 * size) - 4 * size
            return jnp.concatenate([coarse, flow - coarse], -1)

        flows = jax.tree.map(lambda w, x: rounded(w * x), self.weights(), at_origin(mass))
        leaving = total(storage.add_up(jax.tree.map(parts, flows, at_origin(size))))
        arriving = storage.into_states(jax.tree.map(parts, flows, storage.at_next_state(size)))
        coarse, fine = jnp.split(leaving - arriving, 2, -1)
        return (self.leak * mass + coarse) + fine, size

    def leading_to(self, flags: Array) -> Array:
        """The flagged states, and those from which the chain can reach one."""

        def grow(found: Array) -> Array:
            hits = self.transitions.reaches(found)
            return found | largest(each(lambda f, hit: (f > 0) & hit, self.flow, hits))

        return settle(grow, flags)
