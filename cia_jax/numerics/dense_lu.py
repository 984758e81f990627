"""Factorising `I − P` on the device, for a small substochastic P in each lane."""

import jax.numpy as jnp
from jax import Array, lax


def factorised(moves: Array, leaving: Array) -> Array:
    """The LU factors, from P `[L, S, S]` and each state's chance of leaving it, `[S, L]`.

    That chance is the diagonal, since `1 − P(s, s)` would cancel. It is raised by a rounding, so
    that a chain that never ends gives huge numbers and no NaN.
    """
    limits = jnp.finfo(leaving.dtype)
    diagonal = jnp.maximum(leaving.T * (1 + limits.eps), limits.tiny**0.5)[..., None]
    matrix = jnp.where(jnp.eye(len(leaving), dtype=bool), diagonal, -moves) * _taper(leaving).T
    return lax.linalg.lu(matrix.mT)[0]


def solve(factors: Array, b: Array, transposed: bool) -> Array:
    """`(I − P)⁻¹ b` or its transpose, for `b` `[S, L]`."""
    x = (b * _taper(b) if transposed else b).T[..., None]
    for lower in (transposed, not transposed):
        options = {"lower": lower, "unit_diagonal": lower, "transpose_a": not transposed}
        x = lax.linalg.triangular_solve(factors, x, left_side=True, **options)
    return x[..., 0].T if transposed else x[..., 0].T * _taper(b)


def _taper(like: Array) -> Array:
    """Weights `[S, 1]` that keep the transpose dominant by columns, even after rounding.

    No row is then exchanged, so a huge entry of b reaches only the states that lead to it.
    """
    return 1 - jnp.arange(len(like), dtype=like.dtype)[:, None] / (2 * len(like))
