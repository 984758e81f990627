"""What a fit knows of its data: how often each term of the likelihood counts, and with which."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np


class Clustered(NamedTuple):
    """Arrays `[R]` for rows that are independent only if their labels differ."""

    term: np.ndarray
    weight: np.ndarray
    label: np.ndarray


@dataclasses.dataclass(frozen=True)
class Sample:
    """The log-likelihood is `count @ terms`, over N terms.

    A fit may be B independent problems side by side, called blocks: a temperature for each subject,
    or the starts of a mixture. Each term belongs to one.
    """

    count: np.ndarray
    block: np.ndarray
    n_blocks: int = 1
    rows: Clustered | None = None
    """None if every counted term is independent."""

    @classmethod
    def of(cls, count: np.ndarray, rows: Clustered | None = None) -> Self:
        """With one block."""
        return cls(count, np.zeros(len(count), int), 1, rows)

    def by_block(self, x: np.ndarray) -> np.ndarray:
        """`[B, ...]`: the sum of `x [N, ...]` in each block."""
        return _sums(x, self.block, self.n_blocks)

    def mean(self, x: np.ndarray) -> np.ndarray:
        """`[B, m]`: the mean of `x [N, m]` over the counted terms of each block."""
        return self.by_block(self.count[:, None] * x) / self.total[:, None]

    @functools.cached_property
    def total(self) -> np.ndarray:
        """`[B]`: the sum of the counts, or 1 in a block that has none."""
        total = self.by_block(self.count)
        return np.where(total > 0, total, 1)

    @functools.cached_property
    def nats(self) -> np.ndarray:
        """`[B]`: what one observation adds to the loss. It is 1 unless the counts are fractions."""
        return np.minimum(1, self.total / np.maximum(self.by_block(self.count > 0), 1))

    def outer_product(self, scores: np.ndarray) -> np.ndarray:
        """`[B, m, m]`: `Σ count · s sᵀ`, over each term's scores `[N, m]`."""
        return _gram(scores, self.count, self.block, self.n_blocks)

    def clustered_outer_product(self, scores: np.ndarray) -> np.ndarray:
        """The same, over each cluster's total score."""
        if self.rows is None:
            return self.outer_product(scores)
        (term, weight, _), (cluster, block) = self.rows, self._clusters
        sums = np.stack([np.bincount(cluster, weight * s[term]) for s in scores.T], -1)
        return _gram(sums, self._copies, block, self.n_blocks)

    @property
    def n_clusters(self) -> np.ndarray:
        """`[B]`: the number of independent observations."""
        return _sums(self._copies, self._clusters[1], self.n_blocks)

    def resampled(self, rng: np.random.Generator) -> Self:
        """With as many clusters in each block, drawn from its own with replacement."""
        cluster, block = self._clusters
        drawn = np.zeros(len(block))
        for members in np.split(np.argsort(block), np.cumsum(np.bincount(block))[:-1]):
            if total := (copies := self._copies[members]).sum():
                draws = max(1, round(total))
                drawn[members] = rng.multinomial(draws, copies / total) * (total / draws)
        if self.rows is not None:
            drawn = np.bincount(self.rows.term, self.rows.weight * drawn[cluster], len(self.count))
        return dataclasses.replace(self, count=drawn, rows=None)

    @functools.cached_property
    def _clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cluster, and each cluster's block."""
        if self.rows is None:
            return np.arange(len(self.count)), self.block
        rank = np.unique(self.rows.label, return_inverse=True)[1]
        both = rank * self.n_blocks + self.block[self.rows.term]
        clusters, cluster = np.unique(both, return_inverse=True)
        return cluster, clusters % self.n_blocks

    @functools.cached_property
    def _copies(self) -> np.ndarray:
        """How often each cluster was observed."""
        if self.rows is None:
            return self.count
        return 1.0 * (np.bincount(self._clusters[0], self.rows.weight) > 0)


def _sums(x: np.ndarray, block: np.ndarray, n_blocks: int) -> np.ndarray:
    if n_blocks == 1:
        return (np.ones(len(x)) @ x)[None]
    columns = [np.bincount(block, column, n_blocks) for column in x.reshape(len(x), -1).T]
    return np.stack(columns, -1).reshape(n_blocks, *x.shape[1:])


def _gram(vectors: np.ndarray, weight: np.ndarray, block: np.ndarray, n_blocks: int) -> np.ndarray:
    weighted = vectors * weight[:, None]
    if vectors.shape[1] == 1:
        return _sums(weighted * vectors, block, n_blocks)[..., None]
    own = [slice(None)] if n_blocks == 1 else [block == i for i in range(n_blocks)]
    return np.stack([weighted[rows].T @ vectors[rows] for rows in own])
