"""The Markov chain that a stationary policy makes of a model."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from ..bellman import Terms
from ..model.dynamics import Dynamics
from ..model.storage import Actions, Outcomes, States
from ..numerics.compensated import rounded
from ..numerics.control_flow import settle
from ..numerics.pieces import elementwise
from ..numerics.records import record
from ..numerics.softmax import discounted


@record
class Chain:
    """The discounted matrix `P(s, s') = γ Σ_a π(a|s) p(s'|s, a)`, in every lane."""

    dynamics: Dynamics
    flow: Actions
    """`γ π`."""
    exit_probability: States
    """`1 − Σ P(s, ·)`: the chance of stopping. It is computed without cancellation, since at
    discount 0.9999 it holds all the information that float32 would round away from P."""

    @classmethod
    def of(cls, terms: Terms, dynamics: Dynamics, policy: Actions) -> Self:
        """The chain of `policy` in `dynamics`, at the discount of `terms`."""
        flow = discounted(terms.discount, policy)
        exits = terms.exit_probability + (flow * dynamics.shortfall).sum()
        return cls(dynamics, flow, jnp.where(policy.sum() > 0, exits, 1))

    def stopped(self, chance: States) -> Self:
        """The chain that also stops, before each step, with this probability."""
        exits, chance = self.exit_probability, chance.astype(self.flow.dtype)
        flow, exits = self.flow * (1 - chance), exits + chance * (1 - exits)
        return dataclasses.replace(self, flow=flow, exit_probability=exits)

    def merged(self) -> Self:
        """The same chain with as few outcomes as it can have, for work on each of them."""
        dynamics, flow = self.dynamics.under(self.flow)
        return dataclasses.replace(self, dynamics=dynamics, flow=flow)

    def weights(self) -> Outcomes:
        """Each outcome's part of P."""
        return self.dynamics.onward * self.dynamics.storage.at_action(self.flow)

    def pull(self, x: States) -> States:
        """`P x`."""
        return (self.flow * self.dynamics.pull(x)).sum()

    def following_likeliest(self) -> Callable[[States], States]:
        """`pull` for the likeliest action alone, which gathers A times less. For one lane."""
        storage: Any = self.dynamics.storage
        step, onward = storage.follow(self.flow, self.dynamics.onward), self.flow.sum()
        return lambda x: onward * step(x)

    def push(self, mass: States) -> States:
        """`Pᵀ mass`."""
        return self.dynamics.push(self.flow * mass)

    def mean(self, x: Outcomes) -> States:
        """`Σ P x`, for one finite number an outcome."""
        return (self.flow * self.dynamics.storage.dot(self.dynamics.onward, x)).sum()

    def leaving(self) -> States:
        """`1 − P(s, s)`, without cancellation."""
        storage = self.dynamics.storage
        states = jnp.arange(storage.n_states, dtype=jnp.int32)[:, None]
        to = elementwise(jnp.expand_dims)(storage.next_state(), -1)
        return self.exit_probability + self.mean(to != storage.at_state(states))

    def drop(self, x: States) -> tuple[States, States]:
        """`x − P x` from differences of `x`, so that nothing large cancels, and its terms' size."""
        rises, lost = self.dynamics.storage.differences(x), self.exit_probability * x
        return lost - self.mean(rises), abs(lost) + self.mean(abs(rises))

    def net_outflow(self, mass: States) -> tuple[States, States]:
        """`mass − Pᵀ mass`, conserving mass exactly, and the size of what passes each state.

        Flows in and out nearly cancel. Each is cut into a multiple of a coarse unit, in which sums
        are exact, and a small remainder (Rump, Ogita and Oishi's extraction).
        """
        storage, size = self.dynamics.storage, jnp.abs(mass) + self.push(jnp.abs(mass))

        @elementwise
        def parts(flow: Array, size: Array) -> Array:
            coarse = (flow + 4 * size) - 4 * size
            return jnp.concatenate([coarse, flow - coarse], -1)

        flows = rounded(self.weights() * storage.at_state(mass))
        leaving = storage.add_up(parts(flows, storage.at_state(size))).sum()
        arriving = storage.into_states(parts(flows, storage.at_next_state(size)))
        coarse, fine = jnp.split(leaving - arriving, 2, -1)
        return (self.exit_probability * mass + coarse) + fine, size

    def leading_to(self, flags: States) -> States:
        """The flagged states, and those from which the chain can reach one."""
        return settle(lambda x: x | ((self.flow > 0) & self.dynamics.reaches(x)).max(), flags)
