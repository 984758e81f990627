"""One attempt at `(I − P) x = b` for a chain, or at its transpose, by any of three methods.

- "dense": LU on the device, for small models.
- "iterative": accelerated sweeps on the device, for discounts that end episodes soon enough.
- "sparse": a direct solve that follows the model's graph. With no cycle that is substitution.
  Otherwise it is LU on the host, once sweeps have cost more than that would.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..model.mdp import MDP
from ..numerics import dense_lu
from ..numerics.compensated import rounded
from ..numerics.iterative import block_of, iterate
from ..numerics.primitives import anywhere
from . import acyclic, factorisation
from .chain import Chain

# Sweeps suit a discount of up to 0.999. Past that, a direct solve pays on larger models.
_LEAST_LEAK = 0.00099
_DENSE_STATES, _DENSE_STATES_IF_PATIENT = 160, 400
# Quick problems are over within this many sweeps, and never wait for the host.
_FIRST_LOOK = 48


def method_for(mdp: MDP, least_leak: float) -> str:
    """The method for a model in which each step ends the episode with at least this chance."""
    patient = least_leak < _LEAST_LEAK
    if mdp.schedule is not None:
        return "sparse"
    if mdp.n_states <= (_DENSE_STATES_IF_PATIENT if patient else _DENSE_STATES):
        return "dense"
    return "sparse" if patient else "iterative"


class Effort(NamedTuple):
    """The sweeps spent on a problem, and the number after which to factorise instead."""

    spent: Array
    patience: Array
    """NaN until the host has looked at the model's graph."""

    @classmethod
    def none(cls, patience: Array | float = jnp.nan) -> Self:
        """Before any work."""
        return cls(jnp.float32(0), jnp.asarray(patience, jnp.float32))

    def plus(self, sweeps: Array) -> Self:
        """After this many more sweeps."""
        return self._replace(spent=self.spent + sweeps.astype(self.spent.dtype))


class Attempt(NamedTuple):
    """An approximate solution `x + low`."""

    x: Array
    low: Array
    finished: Array
    """`[L]`: false if more sweeps would have helped."""
    host_error: Array
    """`[L]`: a bound on the relative error where the host solved, and NaN elsewhere."""
    effort: Effort


def inverse(chain: Chain, method: str, greedy: Array | None = None) -> Callable:
    """A function `(b, goal, reduction, budget, effort, transposed) -> Attempt`.

    Its middle arguments are those of `iterate`, and direct methods ignore them. If `greedy` is
    true, sweeps follow only the likeliest action, which serves a Newton step at temperature 0.
    """
    storage = chain.transitions.storage
    direct: Callable | None = None
    if method == "dense":
        whole = chain.merged()
        factors = dense_lu.factorised(
            whole.transitions.storage.matrix(whole.weights()), whole.leaving()
        )
        direct = functools.partial(dense_lu.solve, factors)
    elif storage.schedule is not None:
        direct = acyclic.substitution(chain)

    def attempt(
        b: Array, goal: Array, reduction: Array, budget: Array, effort: Effort, transposed: bool
    ) -> Attempt:
        zero, unknown = jnp.zeros_like(b), jnp.full_like(b[0], jnp.nan)
        if direct is not None:
            return Attempt(
                rounded(direct(b, transposed)), zero, jnp.isnan(unknown), unknown, effort
            )
        patience = jnp.where(jnp.isnan(effort.patience), _FIRST_LOOK, effort.patience)
        if method == "sparse":
            budget = jnp.minimum(budget, patience - effort.spent)
        quick = storage.for_loops(chain)
        sweep = block_of(quick.push if transposed else quick.pull)
        if greedy is not None:
            sweep = functools.partial(_either, greedy, block_of(quick.following_likeliest()), sweep)
        x, solved, spent = iterate(sweep, b, goal, reduction, budget, transposed)
        swept = Attempt(rounded(x), zero, solved, unknown, effort.plus(spent))
        if method == "iterative":
            return swept
        wanted = ~solved & (swept.effort.spent >= patience)
        return lax.cond(
            anywhere(wanted),
            lambda: _factorised(chain, b, wanted, swept, transposed),
            lambda: swept,
        )

    return attempt


def _either(flag: Array, this: Callable, that: Callable, b: Array, count: int) -> tuple:
    return lax.cond(flag, lambda: this(b, count), lambda: that(b, count))


def _factorised(chain: Chain, b: Array, wanted: Array, swept: Attempt, transposed: bool) -> Attempt:
    x, low, error, patience = factorisation.solve(
        chain.merged(), b, wanted, *swept.effort, transposed
    )
    done, effort = ~jnp.isnan(error), swept.effort._replace(patience=patience)
    return Attempt(jnp.where(done, x, swept.x), low, done | swept.finished, error, effort)
