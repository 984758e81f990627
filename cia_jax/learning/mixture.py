"""Finite mixtures: each episode is of one of K unobserved types, each with its own weights."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..numerics.devices import fetched
from .choice_estimand import ChoiceEstimand
from .coordinates import Coordinates, Types
from .curvature import measured
from .estimand import traced_penalty
from .fit import Fit
from .likelihood import episode_totals
from .linear_reward import LinearReward
from .newton import newton
from .objective import Objective, Point
from .padding import padded, padded_length
from .parameters import Parameters
from .sample import Sample
from .search import search
from .settings import Settings
from .uncertainty import Uncertainty
from .verdict import Ending

# The starts only have to find the highest hill, and the best of them then climbs it.
_START_ITERATIONS = 300
# A type is empty with fewer episodes than this, and two coincide if merging them loses fewer nats.
_NEGLIGIBLE = 0.01


@dataclasses.dataclass(frozen=True)
class Mixture:
    """K copies of a pooled model. Its vector holds each type's own, and then K − 1 log-odds."""

    pooled: ChoiceEstimand
    reward: LinearReward
    n_types: int
    penalty: Any
    """The user's, of the weights `[K, F]`."""

    def fit(
        self, starts: Iterator[np.ndarray], guess: np.ndarray | None, count: int, settings: Settings
    ) -> Fit:
        """Fits one type, then all from `count` starts around it, and finishes the best.

        `starts` are for the one type. `guess [K, F]`, if given, is the first start for all.
        """
        if self.pooled.counts.demos.episode is None:
            raise ValueError("types belong to episodes, so the choices need an episode column")
        count, budget = count if self.n_types > 1 else 1, settings.max_iterations
        with settings.history() as history:

            def report(point: Point) -> None:
                history(point.log_likelihood.max())

            one = search(self.pooled.objective, self.pooled.feasible(starts), report, budget)
            rivals = self._estimand(count)
            point = rivals.feasible(self._starts(one, guess, count))
            point = newton(
                rivals.objective,
                measured(rivals.objective, point),
                point.x,
                budget or _START_ITERATIONS,
                report,
            ).found.point
            estimand = self._estimand(1)
            best = estimand.objective.at(point.x[[np.argmin(point.loss)]])
            ending = search(estimand.objective, best, report, budget)
        return self._result(estimand, ending, history.log_likelihoods)

    @property
    def _n_weights(self) -> int:
        return self.n_types * len(self.reward.matrix)

    def _estimand(self, n_starts: int) -> ChoiceEstimand:
        """The likelihood of the episodes, from so many starts side by side."""
        pooled, counts, types = self.pooled.objective, self.pooled.counts, self.n_types
        labels, rank = np.unique(counts.demos.episode, return_inverse=True)
        n_rows, n_episodes = padded_length(len(rank)), padded_length(len(labels))
        rows = [padded(x, n_rows, 0) for x in (counts.choice, counts.demos.counted, rank)]
        seen = 1.0 * (np.bincount(rank, counts.demos.counted, n_episodes) > 0)
        shape = n_starts, self._n_weights + types - 1
        joint, rows = _Joint(n_starts, types, n_episodes), jax.device_put(rows)

        def marginal(terms: Any) -> Any:
            return terms and Partial(_marginal, Partial(joint, terms, *rows))

        def weights(x: Array) -> Array:
            return self.reward.weights(x[: self._n_weights].reshape(types, -1))

        objective = dataclasses.replace(
            pooled,
            terms=marginal(pooled.terms),
            spare=marginal(pooled.spare),
            cheap_hessian=False,
            many_gradients=pooled.many_gradients or n_starts > 1,
            penalty=traced_penalty(self.penalty, weights, shape, pooled.dtype),
            sample=Sample(
                np.tile(seen, n_starts), np.arange(n_starts).repeat(n_episodes), n_starts
            ),
        )
        return dataclasses.replace(self.pooled, objective=objective, by_choice=False)

    def _starts(self, one: Ending, guess: np.ndarray | None, count: int) -> Iterator[np.ndarray]:
        """Types that differ as the episodes' own estimates do, and then by less and less.

        They surround the pooled estimate. Otherwise one would explain every episode better than
        the others from the outset, and they would stay empty.
        """
        objective, centre = self.pooled.objective, one.found.point.x
        root = Uncertainty(objective, one, Coordinates()).root("sandwich")[0]
        draws = np.random.default_rng(0).standard_normal((count, self.n_types, len(root)))
        draws *= np.geomspace(0.3, 1, count)[:, None, None] * np.sqrt(objective.sample.n_clusters)
        offsets = (draws - draws.mean(1, keepdims=True)) @ root.T
        if guess is not None:
            offsets[0] = guess - centre
        for share in (*0.5 ** np.arange(12), 0):
            weights = (centre + share * offsets).reshape(count, -1)
            yield np.pad(weights, ((0, 0), (0, self.n_types - 1)))

    def _result(self, estimand: ChoiceEstimand, ending: Ending, history: list[float]) -> Fit:
        objective, point, types = estimand.objective, ending.found.point, self.n_types
        shares = Types(self.reward.matrix, np.arange(types)).values(point.x)[0, -types:]
        order = np.argsort(-shares, kind="stable")
        names = [f"{name} of type {k}" for k in range(types) for name in estimand.parameters.names]
        zeros = np.zeros((types, len(self.reward.matrix)), objective.dtype)
        parameters = dataclasses.replace(
            Parameters.of(zeros, None, "weight")[0],
            names=(*names, *(f"share of type {k}" for k in range(types))),
        )
        estimand = dataclasses.replace(
            estimand,
            parameters=parameters,
            coordinates=Types(self.reward.matrix, order),
            reported=lambda values: self.reward.plan(values[: zeros.size].reshape(zeros.shape)),
        )
        fit = Fit(estimand, ending, history, *self._doubts(objective, point, shares, order))
        n_episodes = len(np.unique(estimand.counts.demos.episode))
        vector = objective.rounded(point.x[0])
        membership = fetched(objective.evaluated(lambda terms: _membership(terms, vector))[1])
        fit.shares = jax.device_put(objective.rounded(shares[order]))
        fit.membership = jax.device_put(membership[order, :n_episodes].T)
        return fit

    def _doubts(
        self, objective: Objective, point: Point, shares: np.ndarray, order: np.ndarray
    ) -> tuple[list[str], list[str]]:
        """Failures for types that are empty or coincide, and notes for those that nearly do."""
        n_episodes, advice = objective.sample.total[0], ": fit fewer types"
        empty = shares[order] * n_episodes < _NEGLIGIBLE
        failures, notes = [f"type {k} is empty{advice}" for k in np.flatnonzero(empty)], []
        # What the Bayesian information criterion charges for one more type.
        price = (len(self.reward.matrix) + 1) * math.log(n_episodes) / 2
        present = np.flatnonzero(~empty)
        for place, second in enumerate(present[1:], 1):
            pairs = {first: order[[first, second]] for first in present[:place]}
            lost, first = min(
                (self._lost(objective, point, pair, shares), k) for k, pair in pairs.items()
            )
            if lost < _NEGLIGIBLE + point.noise[0]:
                failures.append(f"types {first} and {second} coincide{advice}")
            elif lost < price:
                notes.append(
                    f"types {first} and {second} nearly coincide: merging them loses {lost:.2g}"
                    f" nats, and the BIC charges {price:.2g} for a type"
                )
        return failures, notes

    def _lost(
        self, objective: Objective, point: Point, pair: np.ndarray, shares: np.ndarray
    ) -> float:
        """The log-likelihood lost if one type stands for both: their mean, or else the larger."""
        gaps = []
        for mix in shares[pair], [1, 0]:
            x = point.x.copy()
            own = x[0, : self._n_weights].reshape(self.n_types, -1)
            own[pair] = np.average(own[pair], 0, mix)
            gaps.append(point.loss[0] - objective.at(x).loss[0])
        return -max(gaps)


@dataclasses.dataclass(frozen=True)
class _Joint:
    """`[B, K, N]`: the log-probability of each type and episode together, from each start."""

    n_starts: int
    n_types: int
    n_episodes: int

    def __call__(
        self, pooled: Callable, choice: Array, weight: Array, rank: Array, vector: Array
    ) -> Array:
        x = vector.reshape(self.n_starts, -1)
        own, log_odds = jnp.split(x, [x.shape[1] - self.n_types + 1], 1)
        terms = jax.vmap(pooled)(own.reshape(self.n_starts * self.n_types, -1))
        episodes = episode_totals(terms[:, choice], weight, rank, self.n_episodes)
        log_shares = jax.nn.log_softmax(jnp.pad(log_odds, ((0, 0), (1, 0))))
        return log_shares[..., None] + episodes.reshape(self.n_starts, self.n_types, -1)


def _marginal(joint: Callable, vector: Array) -> Array:
    return jax.nn.logsumexp(joint(vector), 1).ravel()


@jax.jit
def _membership(terms: Partial, vector: Array) -> tuple[Array, Array]:
    (joint,) = terms.args
    return terms(vector), jax.nn.softmax(joint(vector)[0], 0)
