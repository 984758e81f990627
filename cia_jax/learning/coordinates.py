"""From the vector that an optimiser moves to the numbers that a fit reports."""

import dataclasses

import numpy as np


class Coordinates:
    """The plain case, in which they are the same. A vector is `[B, n]`, and reports `[B, r]`."""

    def values(self, x: np.ndarray) -> np.ndarray:
        """The reported numbers."""
        return x

    def pushed(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """`[B, r, m]`: how they change along directions `[B, n, m]`."""
        return directions

    def reach(self, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """`[B, r]`: the most that each changes in a step of length 1, in units of `scale`."""
        return 1 / scale

    def moved(self, values: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """The end of an interval that starts out this far from the values, and stays in range."""
        return values + distance


class Logarithms(Coordinates):
    """The vector holds the logs of positive numbers."""

    def values(self, x: np.ndarray) -> np.ndarray:
        return np.exp(x)

    def pushed(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return np.exp(x)[..., None] * directions

    def reach(self, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.exp(x) / scale

    def moved(self, values: np.ndarray, distance: np.ndarray) -> np.ndarray:
        return values * np.exp(distance / values)


@dataclasses.dataclass(frozen=True)
class Combinations(Coordinates):
    """The reported numbers are `matrix @ x`."""

    matrix: np.ndarray

    def values(self, x: np.ndarray) -> np.ndarray:
        return x @ self.matrix.T

    def pushed(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self.matrix @ directions

    def reach(self, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.pushed(x, np.eye(x.shape[1]) / scale[:, None]), axis=2)


@dataclasses.dataclass(frozen=True)
class Types(Combinations):
    """Each type's weights and then its share, from their coordinates and K − 1 log-odds."""

    order: np.ndarray
    """`[K]`: the types as they are listed."""

    def values(self, x: np.ndarray) -> np.ndarray:
        weights, log_odds = self._split(x[..., None])
        odds = np.exp(log_odds - log_odds.max(1, keepdims=True))
        return np.concatenate([weights, odds / odds.sum(1, keepdims=True)], 1)[..., 0]

    def pushed(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        weights, log_odds = self._split(directions)
        shares = self.values(x)[:, -len(self.order) :, None]
        changes = shares * (log_odds - (shares * log_odds).sum(1, keepdims=True))
        return np.concatenate([weights, changes], 1)

    def moved(self, values: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """A share's interval is symmetric in its log-odds."""
        ends, shares = values + distance, slice(-len(self.order), None)
        share, rest = values[shares], 1 - values[shares]
        by_odds = 1 / (1 + rest / share * np.exp(-distance[shares] / (share * rest)))
        ends[shares] = np.where(np.isnan(by_odds), ends[shares].clip(0, 1), by_odds)
        return ends

    def _split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Weights `[B, K·F, m]` and log-odds `[B, K, m]`, in order, from `[B, n, m]`."""
        (n_blocks, _, m), size = x.shape, len(self.order) * len(self.matrix)
        weights = self.matrix @ x[:, :size].reshape(n_blocks, len(self.order), -1, m)
        log_odds = np.pad(x[:, size:], ((0, 0), (1, 0), (0, 0)))
        return weights[:, self.order].reshape(n_blocks, size, m), log_odds[:, self.order]
