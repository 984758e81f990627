"""One attempt at `(I − P) x = b` for a chain, or at its transpose, by any of three methods.

- "dense": LU on the device, for small models.
- "iterative": accelerated products with P on the device, where episodes end soon enough.
- "sparse": a direct solve that follows the model's graph. With no cycle that is substitution.
  Otherwise it is LU on the host, once products have cost more than that would.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..numerics import dense_lu
from ..numerics.compensated import rounded
from ..numerics.control_flow import anywhere
from ..numerics.iterative import iterate, series_of
from . import acyclic, factorisation
from .chain import Chain

# Quick problems are over within this many products, and never wait for the host.
_FIRST_LOOK = 48


class Effort(NamedTuple):
    """The products spent on a problem, and the number after which to factorise instead."""

    spent: Array
    patience: Array
    """NaN until the host has looked at the model's graph."""

    @classmethod
    def none(cls, patience: Array | float = jnp.nan) -> Self:
        """Before any work."""
        return cls(jnp.float32(0), jnp.asarray(patience, jnp.float32))

    def plus(self, products: Array) -> Self:
        """After this many more products."""
        return self._replace(spent=self.spent + products.astype(self.spent.dtype))


class Attempt(NamedTuple):
    """An approximate solution `x + low`."""

    x: Array
    low: Array
    finished: Array
    """`[L]`: false if more products would have helped."""
    host_error: Array
    """`[L]`: a bound on the relative error where the host solved, and NaN elsewhere."""
    effort: Effort


def inverse(chain: Chain, method: str, greedy: Array | None = None) -> Callable:
    """A function `(b, goal, reduction, budget, effort, transposed) -> Attempt`.

    Its middle arguments are those of `iterate`, and direct methods ignore them. If `greedy` is
    true, products follow only the likeliest action, which serves a Newton step at temperature 0.
    """
    storage = chain.dynamics.storage
    direct: Callable | None = None
    if method == "dense":
        whole = chain.merged()
        factors = dense_lu.factorised(
            whole.dynamics.storage.matrix(whole.weights()), whole.leaving()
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
        series = series_of(quick.push if transposed else quick.pull)
        if greedy is not None:
            series = functools.partial(
                _either, greedy, series_of(quick.following_likeliest()), series
            )
        x, solved, spent = iterate(series, b, goal, reduction, budget, transposed)
        iterated = Attempt(rounded(x), zero, solved, unknown, effort.plus(spent))
        if method == "iterative":
            return iterated
        wanted = ~solved & (iterated.effort.spent >= patience)
        return lax.cond(
            anywhere(wanted),
            lambda: _factorised(chain, b, wanted, iterated, transposed),
            lambda: iterated,
        )

    return attempt


def _either(flag: Array, this: Callable, that: Callable, b: Array, count: int) -> tuple:
    return lax.cond(flag, lambda: this(b, count), lambda: that(b, count))


def _factorised(
    chain: Chain, b: Array, wanted: Array, iterated: Attempt, transposed: bool
) -> Attempt:
    x, low, error, patience = factorisation.solve(
        chain.merged(), b, wanted, *iterated.effort, transposed
    )
    done, effort = ~jnp.isnan(error), iterated.effort._replace(patience=patience)
    return Attempt(jnp.where(done, x, iterated.x), low, done | iterated.finished, error, effort)
