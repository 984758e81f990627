"""Products and solves with every goal's chain, on the host. See `many_goals`. Arrays are `[S, L]`.

Goal l's chain is `P(s, s') = M(s, s') z(s', l) / z(s, l)`, so one sparse matrix serves them all,
and the work follows the number of edges however many actions the widest state has.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .outcome_graph import Tables
from .shared_factors import Equation

# Rows are multiplied this many numbers at a time, so that they stay in the cache.
_BLOCK = 2**15


class Chains(NamedTuple):
    """A solved problem of many goals, as a host function receives it."""

    tables: Tables
    offset: Any
    """`[L, S]`, as is `relative`."""
    relative: Any
    z: Any
    """From `z_of`. It means nothing unless the solution was `shared`."""
    shared: Any


def z_of(offset: Any, relative: Any, solved: Any, temperature: Any) -> np.ndarray:
    """A multiple of z, which is 0 where no episode ends. As bytes, so that it stays float64."""
    z = np.add(offset, relative, dtype=float)
    z -= np.where(solved, np.fmax(z.max(1), np.finfo(float).min), np.inf)[:, None]
    z /= temperature[0]
    return np.ascontiguousarray(np.exp(z, out=z).T).view(np.uint8)


def _over(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.divide(x, z, out=np.zeros(z.shape), where=z > 0)


def sum_along(transposed: bool, chains: Chains, b: np.ndarray) -> np.ndarray:
    """`(I − P)⁻¹ b` or its transpose, for a solution that was shared."""
    equation, z = Equation(chains.tables), chains.z.view(float)
    own = equation.goal, equation.lane
    if transposed:
        # All that sets out arrives at a lane's own goal, and is taken out of the chain there.
        source = _over(b, z)
        arriving = np.where(z[:, equation.lane] > 0, b[:, equation.lane], 0).sum(0, dtype=float)
        source[own] -= _over(arriving, z[own])
        x = equation.solve(source, transposed)
        x *= z
        x[own] = arriving
    else:
        x = equation.solve(b * z)
        x /= z
        x[:, equation.lane] += b[own] - x[own]
    np.copyto(x, b, where=z == 0)
    return x


def contract(ended: bool, chains: Chains, mass: Any, factor: Any, x: Any) -> np.ndarray:
    """The gradient of `Σ mass(s) factor(e) P(e) x(s')` in whichever of the three is None.

    The sum is over all lanes, and the outcomes e from s to s' that end the episode, or that do not.
    """
    from scipy.sparse import csr_array

    equation, z = Equation(chains.tables), chains.z.view(float)
    chosen = np.flatnonzero(equation.ends == ended)
    slot, tail, head = equation.slot[chosen], equation.tail[chosen], equation.head[chosen]
    result = np.zeros(len(chains.tables.pair) if factor is None else z.shape)
    if ended or not chains.shared.all():
        for edge, lane, flow in _entries(equation, chains, chosen):
            places = (tail[edge], lane), slot[edge], (head[edge], lane)
            for operand, place in zip((mass, factor, x), places, strict=True):
                flow *= 1 if operand is None else operand[place]
            np.add.at(result, places[0 if mass is None else 1 if factor is None else 2], flow)
    elif factor is None:
        mass, x, size = _over(mass, z), x * z, max(1, _BLOCK // z.shape[1])
        for block in (slice(i, i + size) for i in range(0, len(slot), size)):
            result[slot[block]] = np.vecdot(mass[tail[block]], x[head[block]])
        result[slot] *= equation.weight[chosen]
    else:
        matrix = csr_array((equation.weight[chosen] * factor[slot], (tail, head)), (len(z),) * 2)
        result = matrix.T @ _over(mass, z) if x is None else matrix @ (x * z)
        (np.multiply if x is None else np.divide)(result, z, out=result, where=x is None or z > 0)
    return result


def _entries(equation: Equation, chains: Chains, chosen: np.ndarray) -> Iterator[tuple]:
    """Lists the entries of P on the chosen edges: a place among those, a lane and a probability."""
    tail, head, ends, last = (
        equation.tail,
        equation.head,
        equation.ends,
        chains.tables.terminal_value,
    )
    last = np.broadcast_to(last, chains.offset.shape)

    def value(lane: Any, state: Any = slice(None)) -> np.ndarray:
        return np.add(chains.offset[lane, state], chains.relative[lane, state], dtype=float)

    if chains.shared.all():
        # These edges end the episode, which few states allow for any one goal.
        lane, edge = np.divmod(np.flatnonzero((last > -np.inf)[:, head[chosen]]), len(chosen))
        here, at = value(lane, tail[chosen[edge]]), chosen[edge]
        gap = np.where(here > -np.inf, equation.reward[at] + last[lane, head[at]] - here, -np.inf)
        yield edge, lane, equation.prior[at] * np.exp(np.minimum(gap / equation.temperature, 700))
        return
    for goal in range(len(last)):
        q = equation.reward + np.where(ends, last[goal, head], value(goal)[head])
        q += equation.temperature * np.log(equation.prior)
        peak = np.full(equation.size, np.finfo(float).min)
        np.maximum.at(peak, tail, q)
        weight = np.exp((q - peak[tail]) / equation.temperature)
        yield slice(None), goal, _over(weight, np.bincount(tail, weight)[tail])[chosen]
