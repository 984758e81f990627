"""Solving `(I − P) x = b` for a substochastic matrix P, in every lane at once.

Vectors are `[S, L]`. `leak` is what each row of P lacks from 1, computed without cancellation: at
discount 0.9999 it holds all the information that `1 − Σ P` would round away in float32.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .primitives import anywhere

Operator = Callable[[Array], Array]

# Up to this many states, elimination is quicker than iteration, and no model can slow it down.
DIRECT_STATES = 128


def fundamental_matrix(matrix: Array, leak: Array) -> Array:
    """`(I − P)⁻¹` for `P` of shape `[S, S, L]`, by eliminating one state at a time.

    Each pivot is the sum of the ways out of its state (Grassmann, Taksar and Heyman's idea).
    Nothing is subtracted, so every entry is accurate however badly conditioned the system is.
    """
    columns = jnp.arange(len(matrix))[:, None]
    smallest = jnp.finfo(matrix.dtype).eps ** 3

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Columns before k hold the inverse so far; the others hold transitions that remain.
        table, leak = state
        here, inflow = columns == k, table[:, k]
        pivot = jnp.maximum(leak[k] + jnp.where(columns > k, table[k], 0).sum(0), smallest)
        row = jnp.where(here, 1, table[k]) / pivot
        table = jnp.where(here, 0, table) + inflow[:, None] * row
        return jnp.where(here[:, None], row, table), leak + inflow * (leak[k] / pivot)

    return lax.fori_loop(0, len(matrix), eliminate, (matrix, leak))[0]


def norm(x: Array, transposed: bool = False) -> Array:
    """The norm in which P never stretches a vector: the maximum, or the sum for its transpose."""
    return jnp.abs(x).sum(0) if transposed else jnp.abs(x).max(0)


def iterate(
    operator: Operator,
    b: Array,
    *,
    tolerance: Array | float,
    budget: Array | int,
    transposed: bool = False,
) -> Array:
    """Solves `operator(x) = b` until the residual is `tolerance` of b or `budget` steps are spent.

    Plain sweeps always converge but can be slow; BiCGStab is usually quick but can break down.
    They take turns of doubling length, and BiCGStab's answer is kept only where it is better.
    """
    size = norm(b, transposed)
    unit = jnp.where(size > 0, size, 1)
    b = b / unit
    eps = jnp.finfo(b.dtype).eps

    def unfinished(z: Array, residual: Array) -> Array:
        return norm(residual, transposed) > jnp.maximum(tolerance, 2 * eps * norm(z, transposed))

    def turn(state: _Turn) -> _Turn:
        length = jnp.minimum(state.length, budget - state.spent)
        z, residual = _sweeps(operator, state.z, state.residual, length, unfinished)
        goal = jnp.maximum(tolerance, eps * norm(z, transposed))
        trial = z + _bicgstab(operator, residual, length // 2, goal, transposed)
        trial_residual = b - operator(trial)
        better = norm(trial_residual, transposed) < norm(residual, transposed)
        z = jnp.where(better, trial, z)
        residual = jnp.where(better, trial_residual, b - operator(z))
        left = norm(residual, transposed)
        stuck = left > 0.9 * norm(state.residual, transposed)
        # No progress means rounding has won, or, after more steps than states, a singular system.
        stuck &= (left < 64 * eps * norm(z, transposed)) | (length > 4 * len(b) + 4096)
        running = state.running & unfinished(z, residual) & ~stuck
        return _Turn(z, residual, running, state.spent + 2 * length, 2 * state.length)

    zero = jnp.zeros_like(b)
    start = _Turn(zero, b, unfinished(zero, b), jnp.int32(0), jnp.int32(8))
    z = lax.while_loop(lambda s: anywhere(s.running) & (s.spent < budget), turn, start).z
    return unit * z


class _Turn(NamedTuple):
    z: Array
    residual: Array
    running: Array
    spent: Array
    length: Array


def _sweeps(
    operator: Operator, z: Array, residual: Array, length: Array, unfinished: Callable
) -> tuple[Array, Array]:
    def sweep(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        z, residual = state
        return z + residual, residual - operator(residual)

    def block(state: tuple) -> tuple:
        return state[0] + 8, *lax.fori_loop(0, 8, sweep, state[1:])

    def going(state: tuple) -> Array:
        return (state[0] < length) & anywhere(unfinished(*state[1:]))

    return lax.while_loop(going, block, (jnp.int32(0), z, residual))[1:]


class _Krylov(NamedTuple):
    iteration: Array
    x: Array
    residual: Array
    direction: Array
    rho: Array
    best: Array
    least: Array


def _bicgstab(operator: Operator, b: Array, length: Array, goal: Array, transposed: bool) -> Array:
    # The usual shadow vector, b itself, breaks down at once on a cycle. A scrambled one does not.
    shadow = jnp.sin(jnp.arange(1, len(b) + 1, dtype=b.dtype)[:, None] ** 1.5)
    size = norm(b, transposed)
    unit = jnp.where(size > 0, size, 1)

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(bottom == 0, 0, top / bottom)

    def advance(s: _Krylov) -> _Krylov:
        along = operator(s.direction)
        alpha = ratio(s.rho, (shadow * along).sum(0))
        half = s.residual - alpha * along
        across = operator(half)
        omega = ratio((across * half).sum(0), (across * across).sum(0))
        x, residual = s.x + alpha * s.direction + omega * half, half - omega * across
        rho = (shadow * residual).sum(0)
        direction = residual + ratio(rho * alpha, s.rho * omega) * (s.direction - omega * along)
        left = unit * norm(residual, transposed)
        best = jnp.where(left < s.least, x, s.best)
        return _Krylov(s.iteration + 1, x, residual, direction, rho, best, jnp.fmin(left, s.least))

    def going(s: _Krylov) -> Array:
        return (s.iteration < length) & anywhere((s.least > goal) & (jnp.abs(s.rho) > 0))

    b, zero = b / unit, jnp.zeros_like(b)
    start = _Krylov(jnp.int32(0), zero, b, b, (shadow * b).sum(0), zero, size)
    return unit * lax.while_loop(going, advance, start).best
