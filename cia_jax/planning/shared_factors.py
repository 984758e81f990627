"""Solving `z = M z + b` for many goals on the host. See `many_goals`. Arrays are `[S, L]`."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..numerics import sparse_lu
from ..numerics.compensated import split_float64
from .outcome_graph import Tables
from .solution import RUNNING, Status

# Every positive weight and z must be above this, so that no product of two can vanish.
_SMALLEST = 1e-150
# The general solver spends about this many nanoseconds on each outcome of each lane.
_GENERAL_NANOSECONDS = 500
_TOLERANCE = 1e-10


@dataclasses.dataclass
class Equation:
    """M, on the states that are not terminal for every goal, with a list of its edges."""

    tables: Tables

    def __post_init__(self) -> None:
        from scipy.sparse import csr_array

        given, pair = self.tables, self.tables.pair
        self.size, self.temperature = given.terminal.shape[1], np.float64(given.temperature[0, 0])
        always = given.terminal.all(0)
        # The lanes and states that are terminal there, but not in all lanes.
        self.lane, self.goal = np.nonzero(given.terminal & ~always)
        reward = given.reward[0, pair].astype(float)
        reward += 0 if given.payoff is None else given.payoff[0]
        self.slot = edges = np.flatnonzero(
            (given.probability[0] > 0) & (reward > -np.inf) & ~always[pair % self.size]
        )
        self.tail, self.head = tail, head = pair[edges] % self.size, given.next_state[edges]
        self.reward, self.prior = (
            reward[edges],
            given.probability[0, edges] * given.prior([0])[0, pair[edges]],
        )
        self.weight = weight = self.prior * np.exp(self.reward / self.temperature)
        self.ends = ends = (
            np.zeros(len(edges), bool) if given.terminated is None else given.terminated[0, edges]
        )
        self.matrix, self.endings = (
            csr_array((weight[i], (tail[i], head[i])), (self.size,) * 2) for i in (~ends, ends)
        )
        self.in_range = ((weight > _SMALLEST) & (weight < 1 / _SMALLEST)).all()

    @cached_property
    def solve(self) -> Callable:
        """A function `(b, transposed) -> x` for `I − M`."""
        return sparse_lu.for_many_columns(self.matrix)

    def product(self, z: np.ndarray) -> np.ndarray:
        """`M z` in each lane, whose own terminal state leads nowhere."""
        result = self.matrix @ z
        result[self.goal, self.lane] = 0
        return result


def solve(exact: bool, tables: Tables) -> tuple[Any, ...]:
    """The values in two parts, each lane's status, and its error. `RUNNING` declines a lane."""
    n_lanes, terminal = len(tables.temperature), tables.terminal.T
    certain = exact or np.isin(tables.probability, (0, 1)).all()
    if not certain or tables.exit_probability.any() or not tables.temperature[0]:
        return 0, 0, RUNNING, np.inf
    equation = Equation(tables)
    tail, head = equation.matrix.nonzero()
    cost = sparse_lu.cost_and_depth(tail, head, equation.size)[0]
    if not equation.in_range or cost > _GENERAL_NANOSECONDS * n_lanes * len(tables.pair):
        return 0, 0, RUNNING, np.inf

    # The sum over all paths is positive and finite exactly when every loop loses.
    paths = equation.solve(np.ones((equation.size, 1)))
    if not ((paths > 0) & (equation.matrix @ paths < paths * (1 - 1e-14))).all():
        grows = _growing(equation, -paths, terminal.shape[1])
        return 0, 0, np.where(grows, Status.NO_FINITE_SOLUTION, RUNNING), np.inf

    # Only terminal states and the targets of terminated outcomes pay their terminal value.
    pays = terminal | (equation.endings.sum(0) > 0)[:, None]
    last = np.where(pays, tables.terminal_value.T, np.full(n_lanes, -np.inf))
    state, lane = np.nonzero(last > -np.inf)
    peak, prize = np.maximum(last.max(0), np.finfo(float).min), np.zeros(last.shape)
    prize[state, lane] = np.exp((last[state, lane] - peak[lane]) / equation.temperature)
    b = np.where(terminal, prize, equation.endings @ prize)
    z, own = equation.solve(b.copy()), (equation.goal, equation.lane)
    # A trip that ends on arrival is one that may pass through, less its laps around the goal.
    z[:, equation.lane] *= b[own] / z[own]

    safe = np.where(z > 0, z, 1)
    residual = np.abs(equation.product(z) + b - z) / safe
    error = np.maximum(residual.max(0), sparse_lu.EPS) * (equation.solve(z.copy()) / safe).max(0)
    sound = np.where(z == 0, residual == 0, z > _SMALLEST).all(0) & (error < _TOLERANCE)
    sound[lane[prize[state, lane] < _SMALLEST]] = False
    # With its own goal, a lane must have no other way to end.
    others = (
        np.count_nonzero(b[:, equation.lane], axis=0) + np.bincount(equation.lane)[equation.lane]
    )
    sound[equation.lane[others != 2]] = False
    value = np.where(terminal, last, peak + equation.temperature * np.log(z))
    status = np.where(sound, Status.CONVERGED, RUNNING)
    dtype, largest = tables.temperature.dtype, np.where(z > 0, abs(value), 0).max(0)
    error = equation.temperature * error + np.finfo(dtype).eps * largest
    return *split_float64(value, dtype), status, error


def _growing(equation: Equation, guess: np.ndarray, n_lanes: int) -> np.ndarray:
    """The lanes with some `u ≥ 0` that M raises wherever it is positive, so that z is infinite."""
    u = np.maximum(guess, 0) if np.isfinite(guess).all() else np.ones_like(guess)
    for _ in range(32):  # Towards the leading eigenvector, which has the widest margin.
        u = (u + equation.matrix @ u) / u.max()
    u = u.repeat(n_lanes, 1)
    for _ in range(64):
        falls = (u > 0) & (equation.product(u) < u * (1 + 1e-14))
        if not falls.any():
            break
        u[falls] = 0
    return (u > 0).any(0) & ~falls.any(0)
