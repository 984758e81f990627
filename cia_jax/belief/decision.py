"""Choosing an action when the state is known only as a belief."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from .. import bellman
from ..bellman import Prior, Terms
from ..numerics.failure import nan_unless
from ..numerics.records import record, static
from ..numerics.softmax import finite_part, weigh


@record
class Decision:
    """What to do with a belief. A member whose input was bad, or whose plan failed, is NaN."""

    q: Array
    """`[..., A]`, given that the episode goes on. −inf if the action may be forbidden."""
    policy: Array
    """`[..., A]`: all zeros if there is nothing to choose."""
    value: Array
    """`[...]`: with the terminal value, for the share of the belief that is on terminal states."""


def expectation(belief: Array, x: Array) -> Array:
    """`Σ_s belief · x`, where `x` may hold −inf. States are the last axis but one."""
    if belief.ndim < 3 or x.ndim < 4:
        return weigh(belief, x).sum(-2)
    # Many beliefs `[N, S, L]` and several functions `[A, 1, S, L]` make a product of matrices.
    both = jnp.stack([finite_part(x[:, 0]), (x[:, 0] == -jnp.inf).astype(x.dtype)])
    mean, dead = jnp.einsum("nsl,iasl->ianl", belief, both, precision="highest")
    return jnp.where(dead > 0, -jnp.inf, mean)


def conditioned(mass: Array) -> tuple[Array, Array]:
    """The total `[..., L]` of a mass on states `[..., S, L]`, and the belief that it stands for."""
    total = mass.sum(-2)
    return total, mass / jnp.where(total > 0, total, 1)[..., None, :]


@record
class Chooser:
    """The terms of the backup that turn Q into a value and a policy. Nodes are N beliefs."""

    allowed: Array
    """`[A, S, L]`."""
    weight: Array | None
    terminal: Array
    terminal_value: Array
    temperature: Array
    uniform: bool = static()

    @classmethod
    def of(cls, terms: Terms) -> Self:
        """From one step's terms."""
        weight: Any = terms.prior.weight
        return cls(
            allowed=terms.allowed.joined(),
            weight=None if weight is None else weight.joined(),
            terminal=terms.terminal,
            terminal_value=terms.terminal_value,
            temperature=terms.temperature,
            uniform=terms.prior.count is not None,
        )

    def going(self, mass: Array) -> tuple[Array, Array]:
        """The chance that the episode goes on, and the belief if it does."""
        return conditioned(jnp.where(self.terminal, 0, mass))

    def value(self, beliefs: Array, q: Array) -> Array:
        """`[N, L]` from beliefs `[N, S, L]` and Q `[A, N, L]`."""
        return bellman.soft_value(q, self.temperature, self._prior(beliefs))

    def decide(self, belief: Array, q: Array, tie: Array, ok: Array) -> Decision:
        """For one belief `[S, L]` with Q `[A, L]`. Actions within `tie` of the best are equal."""
        chance, going = self.going(belief)
        q = jnp.where(chance > 0, q, -jnp.inf)[:, None]
        best = q.max(0) - jax.lax.stop_gradient(tie * (self.temperature == 0))
        policy = bellman.soft_policy(
            q, self.temperature, self._prior(going[None]), best
        ).probability
        ended = expectation(jnp.where(self.terminal, belief, 0), self.terminal_value)
        value = ended + weigh(chance, self.value(going[None], q)[0])
        ok &= belief.sum(0) > 0
        return jax.tree.map(lambda x: nan_unless(ok, x), Decision(q[:, 0].T, policy[:, 0].T, value))

    def _prior(self, beliefs: Array) -> Prior:
        """The mean weight, or the count of the actions allowed wherever the agent may be."""
        if self.uniform:
            safe = (self.allowed[:, None] | (beliefs == 0)).all(-2)
            return Prior(count=jnp.maximum(safe.sum(0), 1).astype(beliefs.dtype))
        if self.weight is None:
            return Prior()
        mean = expectation(beliefs, self.weight[:, None])
        return Prior(jnp.where(mean > 0, mean, 1))
