"""What a fit minimises, with its derivatives, as functions of a NumPy array.

The parameters are held as `[B, n]`, for the blocks of a `Sample`. One compiled program gives the
loss, its gradient, and second derivatives along any number of directions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.devices import everywhere, fetched
from .sample import Sample

# A fit has converged once it is within 1% of a standard error of the optimum.
_NEAR = 1e-4
# The directions that one call of the program can take.
_DIRECTIONS = 8


class Point(NamedTuple):
    """The objective at `x`. A block with no finite solution has a loss of +inf."""

    x: np.ndarray
    loss: np.ndarray
    """`[B]`: the penalty minus the log-likelihood."""
    noise: np.ndarray
    """`[B]`: the rounding in `loss`."""
    log_likelihood: np.ndarray
    gradient: np.ndarray
    """`[B, n]`: of the loss."""
    data_gradient: np.ndarray
    """`[B, n]`: of the loss without the penalty."""
    terms: np.ndarray
    """`[N]`: 0 for those that do not count."""


class Derivatives(NamedTuple):
    """How things change along m directions in each block."""

    scores: np.ndarray
    """`[N, m]`: of the terms."""
    data: np.ndarray
    """`[B, n, m]`: of `data_gradient`, which is its Hessian times the directions."""
    prior: np.ndarray
    """`[B, n, m]`: of the penalty's gradient."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """A penalised likelihood. Its functions take one vector for all blocks, and are pytrees."""

    terms: Callable[[Array], Array]
    """Gives `[N]` log-probabilities."""
    penalty: Callable[[Array], Array] | None
    """Gives `[B]`."""
    sample: Sample
    dtype: np.dtype
    """Of the vector."""
    precision: np.dtype
    """The narrowest float type that the terms pass through."""

    @property
    def eps(self) -> float:
        """The relative size of a rounding."""
        return float(np.finfo(self.precision).eps)

    @property
    def near(self) -> np.ndarray:
        """`[B]`: the squared distance in standard errors that counts as being at the optimum."""
        return np.maximum(_NEAR * self.sample.nats, self.sample.total * (30 * self.eps) ** 2)

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """`x` in the vector's own precision."""
        with np.errstate(over="ignore"):
            return x.astype(self.dtype)

    def at(self, x: np.ndarray) -> Point:
        """The loss and its gradient."""
        return self._point(x, *self._run(x, self.sample.count, np.zeros((0, x.size)))[0])

    def gradient_for(self, x: np.ndarray, count: np.ndarray) -> np.ndarray:
        """`[B, n]`: the data's gradient if the counts were these, which may be negative."""
        return self._run(x, count, np.zeros((0, x.size)))[0][1].reshape(x.shape)

    def along(self, x: np.ndarray, directions: np.ndarray) -> tuple[Point, Derivatives]:
        """Also the derivatives along `directions [B, n, m]`. Blocks move at the same time."""
        count, seeds = self.sample.count, directions.reshape(x.size, -1).T
        runs = [
            self._run(x, count, seeds[first : first + _DIRECTIONS])
            for first in range(0, len(seeds), _DIRECTIONS)
        ]
        scores, data, prior = (np.concatenate([run[1][i] for run in runs]).T for i in range(3))
        scores = np.where(count[:, None] > 0, scores, 0)
        slopes = Derivatives(scores, *(y.reshape(directions.shape) for y in (data, prior)))
        return self._point(x, *runs[0][0]), slopes

    def traceable(self) -> Callable[[Array], Array]:
        """The total loss, as a callable pytree."""
        return jax.tree_util.Partial(_loss, self.terms, self.penalty, self.sample.count)

    def _run(self, x: np.ndarray, count: np.ndarray, seeds: np.ndarray) -> tuple[list, list]:
        # With room for only one seed, XLA would lift its work out of the loop and always do it.
        spare = np.zeros((np.clip(x.shape[1], 2, _DIRECTIONS) - len(seeds), x.size))
        given = map(self.rounded, (count, x.ravel(), np.concatenate([seeds, spare])))
        results, slopes = _evaluate(self.terms, self.penalty, *given, len(seeds))
        wanted = [fetched(y)[: len(seeds)].astype(float) for y in slopes] if len(seeds) else []
        return [fetched(y).astype(float) for y in results], wanted

    def _point(self, x: np.ndarray, terms: Any, slope: Any, cost_slope: Any, cost: Any) -> Point:
        # Summed here, in float64, so that float32 can still compare two nearby points.
        count, by_block = self.sample.count, self.sample.by_block
        terms, slope = np.where(count > 0, terms, 0), slope.reshape(x.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            log_likelihood = by_block(count * terms)
            loss, gradient = cost - log_likelihood, slope + cost_slope.reshape(x.shape)
            size = np.sqrt(by_block((count * (1 + np.abs(terms))) ** 2)) + np.abs(cost)
        loss = np.where(np.isfinite(loss) & np.isfinite(gradient).all(1), loss, np.inf)
        x = self.rounded(x).astype(float)
        return Point(x, loss, 16 * self.eps * size, log_likelihood, gradient, slope, terms)


def _loss(terms: Callable, penalty: Callable | None, count: Array, vector: Array) -> Array:
    total = -(count * jnp.where(count > 0, everywhere(terms(vector)), 0)).sum()
    return total if penalty is None else total + penalty(vector).sum()


@jax.jit
def _evaluate(
    terms: Callable, penalty: Callable | None, count: Array, vector: Array, seeds: Array, used: int
) -> tuple:
    """The terms, both gradients and the penalty, and the first three along each seed in use."""

    def pulled_back(function: Callable, weight: Any, vector: Array) -> tuple[Array, Array]:
        value, pull = jax.vjp(lambda vector: everywhere(function(vector)), vector)
        return value, pull(jnp.broadcast_to(weight, value.shape).astype(value.dtype))[0]

    def first_order(vector: Array) -> tuple:
        cost, cost_slope = pulled_back(penalty or (lambda x: jnp.zeros(1, x.dtype)), 1, vector)
        return (*pulled_back(terms, -count, vector), cost_slope), cost

    results, along, cost = jax.linearize(first_order, vector, has_aux=True)

    # One direction at a time: side by side they need more memory, and run no faster.
    def fill(i: Array, tables: tuple) -> tuple:
        return jax.tree.map(lambda table, row: table.at[i].set(row), tables, along(seeds[i]))

    blank = jax.tree.map(lambda x: jnp.zeros((len(seeds), *x.shape), x.dtype), results)
    return (*results, cost), jax.lax.fori_loop(0, used, fill, blank)
