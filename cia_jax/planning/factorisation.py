"""Solving a chain's linear system by sparse LU on the host, if that is worth its cost."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..numerics import sparse_lu
from ..numerics.compensated import split_float64
from ..numerics.host import on_host
from ..numerics.unstable import custom_vmap
from .chain import Chain

# A plan needs about this many factorisations, or twice its depth in products.
_FACTORISATIONS = 4


class _System(NamedTuple):
    """A chain with its outcomes listed, `[slots]` or `[slots, L]`, and the effort so far."""

    state: Any
    next_state: Any
    weight: Any
    exit_probability: Any
    spent: Any
    patience: Any


def solve(
    chain: Chain, b: Array, wanted: Array, spent: Array, patience: Array, transposed: bool
) -> tuple[Array, Array, Array, Array]:
    """The high and low parts of `x`, their relative error, and the patience, now known.

    The error is NaN in lanes that are not `wanted`, and in all while products are the better bet.
    """
    storage = chain.dynamics.storage
    possible = (storage.flatten(chain.dynamics.onward) > 0).any(-1)
    weight = storage.flatten(chain.weights()).T
    pair, next_state = storage.slots()
    state = pair % storage.n_states
    # What cannot happen leads nowhere, so that padding does not widen a band.
    next_state = jnp.where(possible, next_state, state)
    system = _System(state, next_state, weight, chain.exit_probability.T, spent, patience)
    x, low, error, patience = _solver(transposed)(system, b.T[None], wanted[None])
    return x[0].T, low[0].T, error[0], patience


def _solver(transposed: bool) -> Any:
    """Takes `b` as `[columns, L, S]`, so that `vmap` over it shares each factorisation."""

    @custom_vmap
    def run(system: _System, b: Array, wanted: Array) -> tuple:
        like = b, b, b[..., 0], system.patience
        return on_host(functools.partial(_solve, transposed), like, system, b, wanted)

    @run.def_vmap
    def mapped(size: int, is_mapped: list, *operands: Any) -> tuple:
        def whole(x: Array, has_axis: bool) -> Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        if any(is_mapped[0]):
            each = jax.tree.map(whole, operands, tuple(is_mapped))
            return lax.map(lambda xs: run(*xs), each), (True,) * 4
        sides = map(whole, operands[1:], is_mapped[1:])
        *results, patience = run(operands[0], *(x.reshape(-1, *x.shape[2:]) for x in sides))
        results = [x.reshape(size, -1, *x.shape[1:]) for x in results]
        return (*results, patience), (True, True, True, False)

    return run


def _solve(transposed: bool, system: _System, b: np.ndarray, wanted: np.ndarray) -> tuple:
    size, patience = b.shape[-1], float(system.patience)
    state, head = system.state, system.next_state
    x, error = np.zeros(b.shape), np.full(b.shape[:2], np.nan)
    band = sparse_lu.band_of(state, head)
    for lane in np.flatnonzero(wanted.any(0)):
        entries = state, head, system.weight[lane], system.exit_probability[lane]
        if band is not None:
            solve, patience = sparse_lu.banded(*entries, band), 0.0
        else:
            matrix = sparse_lu.Matrix.of_chain(*entries)
            if (rank := matrix.rank()) is None:
                patience = _patience(system) if np.isnan(patience) else patience
                if system.spent < patience:
                    continue
            solve = matrix.factorised(rank)
        x[:, lane] = solve(b[:, lane].T, transposed).T
        # Rounding is magnified by the expected number of steps.
        steps = solve(np.ones(size))
        error[:, lane] = sparse_lu.EPS * steps.max() if (steps > 0).all() else np.inf
    return *split_float64(x, b.dtype), error, patience


def _patience(system: _System) -> float:
    """The products that cost as much as the factorisations, or 0 if more will be needed."""
    n_lanes, size = system.exit_probability.shape
    cost, depth = sparse_lu.cost_and_depth(system.state, system.next_state, size)
    # In nanoseconds. Up to five lanes cost as little as one.
    product = 5000 + 0.3 * len(system.state) * max(1, n_lanes / 5)
    patience = _FACTORISATIONS * n_lanes * cost / product
    return 0.0 if 2 * min(depth, 10 / system.exit_probability.min()) >= patience else patience
