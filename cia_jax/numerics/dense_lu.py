"""Factorising `I − P` on the device, for a small substochastic P in each lane."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def factorised(moves: Array, leak: Array) -> Callable[[Array, bool], Array]:
    """A function `(b, transposed) -> x` for vectors `[S, L]`.

    `moves` `[L, S, S]` is P without its diagonal, and `leak` `[S, L]` is what each whole row lacks
    from 1. The diagonal is the sum of the ways out of a state, raised by a rounding so that a chain
    that never ends gives huge numbers and no NaN.
    """
    size, limits = len(leak), jnp.finfo(leak.dtype)
    out = jnp.maximum((leak.T + moves.sum(-1)) * (1 + limits.eps), limits.tiny**0.5)
    # The transpose is dominant by columns, and the taper keeps it so after rounding. No row is
    # then exchanged, so a huge entry of b reaches only the states that lead to it.
    taper = 0.999 ** jnp.arange(size, dtype=leak.dtype)
    matrix = jnp.where(jnp.eye(size, dtype=bool), out[..., None], -moves) * taper
    factors = lax.linalg.lu(matrix.mT)[0]

    def solve(b: Array, transposed: bool = False) -> Array:
        x = (b.T * taper if transposed else b.T)[..., None]
        for lower in (transposed, not transposed):
            options = {"lower": lower, "unit_diagonal": lower, "transpose_a": not transposed}
            x = lax.linalg.triangular_solve(factors, x, left_side=True, **options)
        return (x[..., 0] if transposed else x[..., 0] * taper).T

    return solve
