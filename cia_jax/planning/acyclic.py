"""Plans with no horizon in a model with no cycle: one pass over the states, from last to first."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .. import bellman
from ..numerics.compensated import two_sum
from ..numerics.pieces import where
from ..numerics.softmax import finite_part
from .centring import centred
from .chain import Chain
from .problem import Problem
from .residual import Residual
from .solution import Solution, Status
from .terms import terms_of, zero_values


def solve(problem: Problem) -> Solution:
    """Backs up each state once, after all that it can lead to."""
    terms = terms_of(problem)
    storage: Any = problem.storage

    def back_up(values: tuple[Array, Array], chunk: tuple) -> tuple[tuple[Array, Array], None]:
        (high, low), (rows, first_row) = values, chunk
        part = storage.chunk(terms, rows, first_row)
        # The best action's value is a rough answer. Centred on it, the backup keeps every digit.
        high = _written(high, rows, finite_part(bellman.greedy_backup(part, high + low)))
        return (high, _written(low, rows, bellman.backup(centred(part, high), low))), None

    chunks = storage.schedule.chunks, storage.schedule.first_rows
    high, low = two_sum(*lax.scan(back_up, (zero_values(terms), zero_values(terms)), chunks)[0])
    fits = jnp.isfinite(high.sum(0) * 0 + finite_part(low).sum(0))
    status = jnp.where(fits, Status.CONVERGED, Status.OUT_OF_PRECISION)
    status = jnp.where(problem.valid, status, Status.BAD_INPUT).astype(jnp.int32)
    now, ok = Residual.of(terms, high, low), status == Status.CONVERGED
    return Solution(
        offset=jnp.where(ok, high, 0).T,
        relative=jnp.where(ok, low, 0).T,
        status=status,
        level=zero_values(terms)[:1].T,
        iterations=jnp.ones_like(status),
        error_bound=len(storage.schedule.chunks) * now.bound.max(0),
        tie=jnp.where(ok, now.tie, 0).T,
    )


def substitution(chain: Chain) -> Callable[[Array, bool], Array]:
    """A function `(b, transposed) -> x` that solves `(I − P) x = b` in one pass."""
    storage: Any = chain.dynamics.storage
    chunks = storage.schedule.chunks, storage.schedule.first_rows

    def pull(x: Array, chunk: tuple) -> tuple[Array, None]:
        part = storage.chunk(chain, *chunk)
        return _written(x, chunk[0], part.dynamics.storage.at_rows(x) + part.pull(x)), None

    def push(mass: Array, chunk: tuple) -> tuple[Array, None]:
        part, here = storage.chunk(chain, *chunk), _read(mass, chunk[0])
        flow = where(part.flow == 0, 0, part.flow * here)
        return part.dynamics.storage.send(part.dynamics.onward, flow, mass), None

    def solve(b: Array, transposed: bool = False) -> Array:
        return lax.scan(push if transposed else pull, b, chunks, reverse=transposed)[0]

    return solve


def _read(table: Array, rows: Array) -> Array:
    return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _written(table: Array, rows: Array, x: Array) -> Array:
    return table.at[rows].set(x, mode="drop", wrap_negative_indices=False)
