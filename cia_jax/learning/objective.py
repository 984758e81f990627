"""What a fit minimises, with its derivatives, as functions of a NumPy array.

The parameters are held as `[B, n]`, for the blocks of a `Sample`. One compiled program gives the
loss, its gradient, and second derivatives along any number of directions.
"""

import dataclasses
import functools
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
DIRECTIONS = 8


class Derivatives(NamedTuple):
    """How things change along m directions in each block."""

    scores: np.ndarray
    """`[N, m]`: of the terms."""
    data: np.ndarray
    """`[B, n, m]`: of `data_gradient`, which is its Hessian times the directions."""
    prior: np.ndarray
    """`[B, n, m]`: of the penalty's gradient."""

    @classmethod
    def joined(cls, parts: list["Derivatives"]) -> "Derivatives":
        """Along the directions of all the parts."""
        return cls(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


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
    slopes: Derivatives | None = None
    """Along each parameter, if they came with the gradient."""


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
    cheap_hessian: bool = False
    """Whether the Hessian adds so little to the cost of a gradient that each comes with it."""
    many_gradients: bool = False
    """Whether they are worth compiling a program of their own, which runs twice as fast."""
    spare: Callable[[Array], Array] | None = None
    """Slower terms, compiled only if `terms` declines some vector by giving +inf."""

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
        if not self.cheap_hessian:
            return self._point(x, *self._first_order(x, self.sample.count))
        identity = np.tile(np.eye(x.shape[1]), (len(x), 1, 1))
        results, slopes = self._second_order(x, self.sample.count, identity)
        return self._point(x, *results)._replace(slopes=slopes)

    def gradient_for(self, x: np.ndarray, count: np.ndarray) -> np.ndarray:
        """`[B, n]`: the data's gradient if the counts were these, which may be negative."""
        return self._first_order(x, count)[1].reshape(x.shape)

    def along(self, x: np.ndarray, directions: np.ndarray) -> Derivatives:
        """The derivatives along `directions [B, n, m]`. Blocks move at the same time."""
        groups = np.split(directions, range(DIRECTIONS, directions.shape[2], DIRECTIONS), 2)
        return Derivatives.joined([self._second_order(x, self.sample.count, d)[1] for d in groups])

    def traceable(self) -> Callable[[Array], Array]:
        """The total loss, as a callable pytree."""
        return jax.tree_util.Partial(
            _loss, self.spare or self.terms, self.penalty, self.sample.count
        )

    def evaluated(self, run: Callable[[Callable], Any]) -> Any:
        """`run(terms)`, or `run(spare)` if they decline. Its first array holds their values."""
        results = run(self.terms)
        declined = self.spare and (fetched(jax.tree.leaves(results)[0]) == np.inf).any()
        return run(self.spare) if self.spare and declined else results

    def _first_order(self, x: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
        if self.cheap_hessian or not self.many_gradients:
            return self._second_order(x, count, np.zeros((*x.shape, 0)))[0]
        given = [*map(self.rounded, (count, x.ravel()))]
        return _on_host(self.evaluated(lambda terms: _gradients(terms, self.penalty, *given)))

    def _second_order(
        self, x: np.ndarray, count: np.ndarray, directions: np.ndarray
    ) -> tuple[list[np.ndarray], Derivatives]:
        # With room for only one seed, XLA would lift its work out of the loop and always do it.
        seeds, used = np.zeros((min(max(x.shape[1], 2), DIRECTIONS), x.size)), directions.shape[2]
        seeds[:used] = directions.reshape(x.size, used).T
        given = self.penalty, *map(self.rounded, (count, x.ravel(), seeds)), used
        results, slopes = self.evaluated(lambda terms: _gradients_along(terms, *given))
        scores, *products = (y[:used].T for y in _on_host(slopes))
        scores = np.where(count[:, None] > 0, scores, 0)
        return _on_host(results), Derivatives(
            scores, *(y.reshape(directions.shape) for y in products)
        )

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


def _on_host(results: Any) -> list[np.ndarray]:
    return [fetched(x).astype(float) for x in jax.tree.leaves(results)]


def _loss(terms: Callable, penalty: Callable | None, count: Array, vector: Array) -> Array:
    total = -(count * jnp.where(count > 0, everywhere(terms(vector)), 0)).sum()
    return total if penalty is None else total + penalty(vector).sum()


@jax.jit
def _gradients(terms: Callable, penalty: Callable | None, count: Array, vector: Array) -> tuple:
    """The terms, the gradients of the data and of the penalty, and apart from those the penalty."""

    def pulled_back(function: Callable, weight: Any) -> tuple[Array, Array]:
        value, pull = jax.vjp(lambda vector: everywhere(function(vector)), vector)
        return value, pull(jnp.broadcast_to(weight, value.shape).astype(value.dtype))[0]

    cost, cost_slope = pulled_back(penalty or (lambda x: jnp.zeros(1, x.dtype)), 1)
    return (*pulled_back(terms, -count), cost_slope), cost


@jax.jit
def _gradients_along(
    terms: Callable, penalty: Callable | None, count: Array, vector: Array, seeds: Array, used: int
) -> tuple:
    """`_gradients`, and the derivatives of its first three results along each seed in use."""
    gradients = functools.partial(_gradients, terms, penalty, count)
    results, along, cost = jax.linearize(gradients, vector, has_aux=True)

    # One direction at a time: side by side they need more memory, and run no faster.
    def fill(i: Array, tables: tuple) -> tuple:
        return jax.tree.map(lambda table, row: table.at[i].set(row), tables, along(seeds[i]))

    blank = jax.tree.map(lambda x: jnp.zeros((len(seeds), *x.shape), x.dtype), results)
    return (results, cost), jax.lax.fori_loop(0, used, fill, blank)
