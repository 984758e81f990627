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

    def value(self, lane: Any, state: Any) -> np.ndarray:
        """V, in float64."""
        return np.add(self.offset[lane, state], self.relative[lane, state], dtype=float)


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
        entries = _endings if chains.shared.all() else _lane_by_lane
        for edge, lane, flow in entries(equation, chains, chosen):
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


def _endings(equation: Equation, chains: Chains, chosen: np.ndarray) -> Iterator[tuple]:
    """The entries of P on edges that end the episode, which few do for any one goal.

    Each is a place among the chosen edges, a lane and a probability.
    """
    last = np.broadcast_to(chains.tables.terminal_value, chains.offset.shape)
    possible = (last > -np.inf)[:, equation.head[chosen]]
    lane, edge = np.divmod(np.flatnonzero(possible), len(chosen))
    at = chosen[edge]
    here = chains.value(lane, equation.tail[at])
    gap = equation.reward[at] + last[lane, equation.head[at]] - here
    # The cap is for a goal's own terminal state, whose edges the caller leaves out.
    log = np.where(here > -np.inf, np.minimum(gap / equation.temperature, 700), -np.inf)
    yield edge, lane, equation.prior[at] * np.exp(log)


def _lane_by_lane(equation: Equation, chains: Chains, chosen: np.ndarray) -> Iterator[tuple]:
    """The same for any edges, from values whose z may be beyond float64."""
    tail, head = equation.tail, equation.head
    earned = equation.reward + equation.temperature * np.log(equation.prior)
    for lane, last in enumerate(np.broadcast_to(chains.tables.terminal_value, chains.offset.shape)):
        q = earned + np.where(equation.ends, last[head], chains.value(lane, head))
        peak = np.full(equation.size, np.finfo(float).min)
        np.maximum.at(peak, tail, q)
        weight = np.exp((q - peak[tail]) / equation.temperature)
        yield slice(None), lane, _over(weight, np.bincount(tail, weight)[tail])[chosen]
