"""Many goals in one undiscounted model, from one factorisation on the host.

The exact backup, and the soft one under deterministic dynamics, is linear in `z = exp(V/β)`:
`z = M z + b`. Goals differ in b, or in the one state at which their trips end. Each goal's chain is
`P(s, s') = M(s, s') z(s') / z(s)`, so the same factors serve its returns, visits and derivatives.
The host works in float64, where z seldom underflows. If it does, the general solver takes over.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..numerics import sparse_lu
from ..numerics.compensated import split_float64
from ..numerics.host import on_host
from ..numerics.primitives import anywhere, flip
from . import undiscounted
from .backup import Backup
from .lanes import in_groups
from .outcome_graph import Tables
from .policy_iteration import RUNNING
from .problem import Problem
from .solution import Solution, Status

# Every positive weight and z must be above this, so that no product of two can vanish.
_SMALLEST = 1e-150
# The general solver spends about this many nanoseconds on each outcome of each lane.
_GENERAL_NANOSECONDS = 500
_TOLERANCE = 1e-10


def applies(problem: Problem) -> bool:
    """Whether the lanes are one linear problem but for their goals, as far as shapes can tell."""
    given, layout, method = problem.arrays, problem.storage.layout, problem.method
    if layout is None or method.linear != "sparse" or problem.storage.schedule is not None:
        return False
    shared = given.probability, given.terminated, given.reward, given.outcome_reward
    return (
        method.undiscounted
        and given.risk is None
        and (method.backup == "exact" or all(len(block) == 1 for block in layout.next_state))
        and all(x is None or len(x) == 1 for x in (*shared, given.action_prior))
        and any(x is not None and len(x) > 1 for x in (given.terminal, given.terminal_value))
    )


def tables_of(problem: Problem) -> Tables:
    """The problem with the terminal values kept out of the rewards, which all lanes then share."""
    given = lax.stop_gradient(problem.arrays)
    bare = dataclasses.replace(
        problem,
        arrays=dataclasses.replace(given, terminal_value=None),
        method=dataclasses.replace(problem.method, backup="exact"),
    )
    tables = Tables.of(Backup.of(bare))
    last = given.terminal_value
    return tables if last is None else tables._replace(terminal_value=last)


def solve(problem: Problem) -> Solution:
    """By one factorisation if that can be vouched for in every lane, and in general if not."""
    given, exact = problem.arrays, problem.method.backup == "exact"
    values = jnp.zeros((len(given.temperature), problem.storage.n_states), given.temperature.dtype)
    count = jnp.zeros(len(values), jnp.int32)
    offset, relative, status, error = on_host(
        functools.partial(_solve, exact), (values, values, count, values[:, 0]), tables_of(problem)
    )
    status = jnp.where(given.valid, status, jnp.int32(Status.BAD_INPUT))
    shared = Solution(
        offset=offset,
        relative=relative,
        status=status,
        level=values[:, :1],
        iterations=count + 1,
        error_bound=error,
        tie=values,
        resting=values != 0,
        patience=jnp.full(len(values), jnp.nan, jnp.float32),
        shared=count == 0,
    )
    return lax.cond(
        anywhere(status == RUNNING),
        lambda: dataclasses.replace(in_groups(undiscounted.solve, problem), shared=count != 0),
        lambda: shared,
    )


def sum_along_chains(problem: Problem, solution: Solution, b: Array, transposed: bool) -> Array:
    """`(I − P)⁻¹ b` or its transpose, for `b` `[S, L]`, given a solution that was shared."""
    tables = tables_of(problem)
    values = solution.offset, solution.relative, solution.status == Status.CONVERGED
    return flip(on_host(functools.partial(_sum, transposed), b.T, tables, *values, flip(b)))


class _Equation(NamedTuple):
    """M, on the states that are not terminal for every goal. Lanes come first in other arrays."""

    matrix: Any
    endings: Any
    """The weights of the terminated outcomes, as a matrix like M."""
    temperature: float
    own: tuple[np.ndarray, np.ndarray]
    """The lanes and states that are terminal there, but not in all lanes."""
    in_range: bool

    @classmethod
    def of(cls, tables: Tables) -> Self:
        from scipy.sparse import csr_array

        size, temperature = tables.terminal.shape[1], float(tables.temperature[0, 0])
        always, pair = tables.terminal.all(0), tables.pair
        log = tables.reward[0, pair].astype(float) + (
            0 if tables.payoff is None else tables.payoff[0]
        )
        edges = np.flatnonzero((tables.probability[0] > 0) & (log > -np.inf) & ~always[pair % size])
        tail, head = pair[edges] % size, tables.next_state[edges]
        weight = tables.probability[0, edges] * np.exp(log[edges] / np.float64(temperature))
        weight *= 1 if tables.weight is None else tables.weight[0, pair[edges]]
        weight /= 1 if tables.count is None else tables.count[0, tail]
        ends = (
            np.zeros(len(edges), bool) if tables.terminated is None else tables.terminated[0, edges]
        )
        matrix, endings = (
            csr_array((weight[i], (tail[i], head[i])), (size, size)) for i in (~ends, ends)
        )
        in_range = bool(((weight > _SMALLEST) & (weight < 1 / _SMALLEST)).all())
        return cls(matrix, endings, temperature, np.nonzero(tables.terminal & ~always), in_range)

    def factorised(self) -> Callable:
        """A function `(b, transposed) -> x` for `I − M`, on arrays `[L, S]`."""
        entries = self.matrix.tocoo()
        moves = entries.row != entries.col
        parts = entries.row[moves], entries.col[moves], entries.data[moves]
        solve = sparse_lu.Matrix(*parts, 1 - self.matrix.diagonal()).factorised()
        return lambda b, transposed=False: solve(b.T, transposed).T

    def product(self, z: np.ndarray) -> np.ndarray:
        """`M z` in each lane, whose own terminal states lead nowhere."""
        result = (self.matrix @ z.T).T
        result[self.own] = 0
        return result


def _solve(exact: bool, tables: Tables) -> tuple[np.ndarray, ...]:
    n_lanes, size = len(tables.temperature), tables.terminal.shape[1]
    nothing = np.zeros(1), np.zeros(1)
    undecided = *nothing, np.full(n_lanes, RUNNING), np.zeros(1)
    certain = exact or np.isin(tables.probability, (0, 1)).all()
    if not certain or tables.leak.any() or np.ptp(tables.temperature) or not tables.temperature[0]:
        return undecided
    equation = _Equation.of(tables)
    cost = sparse_lu.cost_and_depth(*equation.matrix.nonzero(), size)[0]
    if not equation.in_range or cost > _GENERAL_NANOSECONDS * n_lanes * len(tables.pair):
        return undecided

    solve, ones = equation.factorised(), np.ones((1, size))
    # The sum over all paths is positive and finite exactly when every loop loses.
    paths = solve(ones)
    if not ((paths > 0) & (paths @ equation.matrix.T < paths * (1 - 1e-14))).all():
        grows = _growing(equation, -paths, len(tables.terminal))
        return *nothing, np.where(grows, Status.NO_FINITE_SOLUTION, RUNNING), np.full(1, np.inf)

    # Only terminal states and the targets of terminated outcomes pay their terminal value.
    pays = tables.terminal | (equation.endings.sum(0) > 0)
    last = np.broadcast_to(np.where(pays, tables.terminal_value, -np.inf), (n_lanes, size))
    peak = last.max(1, keepdims=True, initial=-np.finfo(last.dtype).max).astype(float)
    prize = np.exp((last - peak) / equation.temperature)
    b = prize @ equation.endings.T * ~tables.terminal + prize * tables.terminal
    z, (lane, goal) = solve(b), equation.own
    # A trip that ends on arrival is one that may pass through, less its laps around the goal.
    z[lane] *= (b[lane, goal] / z[lane, goal])[:, None]

    safe = np.where(z > 0, z, 1)
    residual = np.abs(equation.product(z) + b - z) / safe
    steps = (solve(z) / safe).max(1)
    error = np.maximum(residual.max(1), sparse_lu.EPS) * steps
    sound = np.where(z == 0, residual == 0, z > _SMALLEST) & (
        (prize > _SMALLEST) | (last == -np.inf)
    )
    sound[lane] &= np.count_nonzero(b[lane], axis=1)[:, None] == 1
    status = np.where(sound.all(1) & (error < _TOLERANCE), Status.CONVERGED, RUNNING)
    value = np.where(
        tables.terminal, tables.terminal_value, peak + equation.temperature * np.log(z)
    )
    return *split_float64(value, tables.temperature.dtype), status, equation.temperature * error


def _growing(equation: _Equation, guess: np.ndarray, n_lanes: int) -> np.ndarray:
    """The lanes with some `u ≥ 0` that M raises wherever it is positive, so that z is infinite."""
    u = np.maximum(guess, 0) if np.isfinite(guess).all() else np.ones_like(guess)
    for _ in range(32):  # Towards the leading eigenvector, which has the widest margin.
        u = (u + u @ equation.matrix.T) / u.max()
    u = u.repeat(n_lanes, 0)
    for _ in range(64):
        falls = (u > 0) & (equation.product(u) < u * (1 + 1e-14))
        if not falls.any():
            break
        u[falls] = 0
    return (u > 0).any(1) & ~falls.any(1)


def _sum(
    transposed: bool, tables: Tables, offset: Any, relative: Any, ok: np.ndarray, b: np.ndarray
) -> np.ndarray:
    equation = _Equation.of(tables)
    value = offset.astype(float) + relative
    z = np.exp((value - value.max(1, keepdims=True)) / equation.temperature)
    live, (lane, goal) = (z > 0) & ok[:, None], equation.own
    z[~live] = 1
    solve, source = equation.factorised(), np.where(live, b, 0).astype(float)
    if transposed:
        arriving = source[lane].sum(1)
        source[lane, goal] -= arriving
        x = solve(source / z, transposed=True) * z
        x[lane, goal] = arriving
    else:
        x = solve(source * z) / z
        x[lane] += (b[lane, goal] - x[lane, goal])[:, None]
    return np.where(live, x, b)
