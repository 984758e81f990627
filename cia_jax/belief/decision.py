"""Choosing an action when the state is known only as a belief."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from ..numerics.failure import nan_unless
from ..numerics.records import record, static
from ..numerics.softmax import boltzmann, finite_part, normaliser, soft_maximum, weigh
from ..planning.backup import Backup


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
    return weigh(belief, x).sum(-2)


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
    def of(cls, backup: Backup) -> Self:
        """From one step's backup."""
        return cls(
            allowed=jnp.concatenate(backup.allowed),
            weight=None if backup.weight is None else jnp.concatenate(backup.weight),
            terminal=backup.terminal,
            terminal_value=backup.terminal_value,
            temperature=backup.temperature,
            uniform=backup.count is not None,
        )

    def going(self, mass: Array) -> tuple[Array, Array]:
        """The chance that the episode goes on, and the belief if it does."""
        return conditioned(jnp.where(self.terminal, 0, mass))

    def value(self, beliefs: Array, q: Array) -> Array:
        """`[N, L]` from beliefs `[N, S, L]` and Q `[A, N, L]`."""
        count = None
        if self.uniform:
            safe = (self.allowed[:, None] | (beliefs == 0)).all(-2)
            count = jnp.maximum(safe.sum(0), 1).astype(q.dtype)
        return soft_maximum([q], self._weights(beliefs), self.temperature, count)

    def decide(self, belief: Array, q: Array, tie: Array, ok: Array) -> Decision:
        """For one belief `[S, L]` with Q `[A, L]`. Actions within `tie` of the best are equal."""
        chance, going = self.going(belief)
        q = jnp.where(chance > 0, q, -jnp.inf)[:, None]
        terms = [q], self._weights(going[None]), self.temperature
        (policy,), _ = boltzmann(*terms, normaliser(*terms, tie * (self.temperature == 0)))
        ended = expectation(jnp.where(self.terminal, belief, 0), self.terminal_value)
        value = ended + weigh(chance, self.value(going[None], q)[0])
        ok &= belief.sum(0) > 0
        return jax.tree.map(lambda x: nan_unless(ok, x), Decision(q[:, 0].T, policy[:, 0].T, value))

    def _weights(self, beliefs: Array) -> list[Array] | None:
        if self.weight is None:
            return None
        mean = expectation(beliefs, self.weight[:, None])
        return [jnp.where(mean > 0, mean, 1)]


def rounding(q: Array, terms: Array, steps: int) -> Array:
    """`[L]`: how far apart equal values `[A, L]` may be, after sums of `terms` of this size."""
    size = jnp.where(q == q.max(0), abs(finite_part(q)) + terms, 0).max(0)
    return 4 * jnp.finfo(q.dtype).eps * min(steps**0.5, 16) * size
