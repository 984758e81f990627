"""The result of a fit, and its uncertainty."""

import functools
import statistics
from typing import Any

import numpy as np

from ..planning.plan import Plan
from .geometry import Geometry, diagonalised
from .objective import Objective, Point
from .summary import Summary, sparsest, written
from .verdict import Ending, Verdict

_KINDS = ("hessian", "bhhh", "sandwich")
_MOST_NOTES = 8


class Fit:
    """A maximum-likelihood estimate.

    Attributes:
        params: the estimate, shaped like the start.
        log_likelihood: at the estimate, without any penalty.
        converged: whether it is a finite optimum. `message` says why not.
        names: one for each number in `params`.
        history: the log-likelihood at the start and after each iteration.
    """

    def __init__(self, objective: Objective, ending: Ending, history: list[float]) -> None:
        self._objective, self._ending = objective, ending
        parameters = objective.parameters
        self._estimate = parameters.values(ending.point.x.ravel())
        self.params: Any = parameters.on_device(self._estimate)
        self.log_likelihood = float(ending.point.log_likelihood.sum())
        self.converged = all(verdict is Verdict.CONVERGED for verdict in ending.verdicts)
        self.names = parameters.names
        self.history = np.array(history)
        self.message = "converged" if self.converged else "; ".join(self._failures())

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan at the estimate."""
        return self._objective.plan(self._ending.point.x)

    def standard_errors(self, kind: str = "hessian") -> Any:
        """Shaped like `params`, and infinite where the data do not pin a parameter down.

        "hessian" inverts the observed information, and "bhhh" the outer product of each choice's
        score. "sandwich" allows for a wrong model and for dependence within an episode.
        """
        return self._objective.parameters.on_device(self._errors(kind) * self._stretch)

    def summary(self, kind: str = "hessian", level: float = 0.95) -> Summary:
        """Named estimates, standard errors of the given kind, intervals, and what to beware of."""
        if not 0 < level < 1:
            raise ValueError(f"level is {level}, but must be between 0 and 1")
        errors, centre = self._errors(kind), self._ending.point.x.ravel()
        reach = statistics.NormalDist().inv_cdf((1 + level) / 2) * errors
        with np.errstate(over="ignore"):
            lower, upper = map(self._objective.parameters.values, (centre - reach, centre + reach))
        notes = [f"not converged: {failure}" for failure in self._failures()] + self._flat_notes()
        if self._objective.penalised:
            notes.append("the standard errors take the penalty as prior information")
        return Summary(
            names=self.names,
            estimate=self._estimate,
            standard_error=errors * self._stretch,
            lower=lower,
            upper=upper,
            level=level,
            kind=kind,
            log_likelihood=self.log_likelihood,
            n_choices=float(self._objective.counts.times.sum()),
            notes=tuple(notes),
        )

    def __repr__(self) -> str:
        size = f"{len(self.names)} parameter{'s' * (len(self.names) > 1)}"
        return f"Fit({size}, log-likelihood {self.log_likelihood:.6f}, {self.message})"

    @property
    def _stretch(self) -> np.ndarray | float:
        return self._estimate if self._objective.parameters.positive else 1.0

    @functools.cached_property
    def _point(self) -> Point:
        point = self._ending.point
        return self._objective.curvature(point.x) if point.hessian is None else point

    @functools.cached_property
    def _geometry(self) -> Geometry:
        return Geometry.at(self._objective, self._point)

    def _errors(self, kind: str) -> np.ndarray:
        """The standard errors of the vector that was optimised."""
        if kind not in _KINDS:
            raise ValueError(f"kind is {kind!r}, but must be one of {', '.join(_KINDS)}")
        shape = self._geometry
        axes, curvature = shape.axes, shape.curvature
        if kind == "bhhh":
            axes, curvature = diagonalised(self._outer_product(clustered=False), axes)
        sound = curvature > np.maximum(1e-13 * curvature.max(1, keepdims=True), 1e-50)
        covariance = (axes * (sound / np.where(sound, curvature, 1))[:, None]) @ axes.mT
        if kind == "sandwich":
            covariance = covariance @ self._outer_product(clustered=True) @ covariance
        errors = np.sqrt(np.maximum(np.diagonal(covariance, 0, 1, 2), 0))

        unbounded = np.array([verdict is Verdict.UNBOUNDED for verdict in self._ending.verdicts])
        loose = (self._escape != 0) & unbounded[:, None]
        sizes = np.abs(axes * shape.scale[..., None])
        loose |= ((sizes > 5e-3 * sizes.max(1, keepdims=True)) & ~sound[:, None]).any(2)
        if not self._objective.penalised:
            loose |= np.linalg.norm(shape.flat, axis=2) > 5e-3
        return np.where(loose, np.inf, errors).ravel()

    def _outer_product(self, clustered: bool) -> np.ndarray:
        objective, scores = self._objective, self._point.scores
        assert scores is not None
        counts, episode = objective.counts, objective.counts.demos.episode
        if not clustered or episode is None:
            return objective.gram(scores, counts.times)
        block = objective.block[counts.cell // counts.times.shape[1]]
        owner = np.unique(episode, return_inverse=True)[1] * objective.n_blocks + block
        clusters, cluster = np.unique(owner, return_inverse=True)
        columns = scores.reshape(-1, scores.shape[-1]).T
        sums = np.stack([np.bincount(cluster, counts.weight * s[counts.cell]) for s in columns], -1)
        return objective.gram(sums[:, None], np.ones((len(sums), 1)), clusters % objective.n_blocks)

    @functools.cached_property
    def _escape(self) -> np.ndarray:
        """The search's direction of escape, without its negligible terms."""
        escape, measured = self._ending.escape, self._ending.point.hessian is not None
        sizes = np.abs(escape) * (self._geometry.scale if measured else 1)
        return np.where(sizes > 0.02 * sizes.max(1, keepdims=True), escape, 0)

    def _failures(self) -> list[str]:
        failures, names = [], np.reshape(self.names, self._ending.point.x.shape)
        for block, verdict in enumerate(self._ending.verdicts):
            if verdict is Verdict.UNBOUNDED:
                direction = written(self._escape[block], names[block], signed=True)
                failures.append(f"{verdict.value} {direction}")
            elif verdict is not Verdict.CONVERGED:
                failures.append(verdict.value + (f" ({names[block, 0]})" if len(names) > 1 else ""))
        return _first_few(failures)

    def _flat_notes(self) -> list[str]:
        notes, shape = [], self._geometry
        names = np.reshape(self.names, shape.scale.shape)
        for block in np.flatnonzero(shape.flat.any((1, 2))):
            flat, scale = shape.flat[block].T, shape.scale[block]
            flat = flat[flat.any(1)]
            for row in sparsest(flat):
                direction = written(row / scale, names[block])
                notes.append(f"not identified: the likelihood is flat along {direction}")
            involved = np.linalg.norm(flat, axis=0) > 5e-3
            fixed = np.linalg.svd(flat[:, involved])[2][len(flat) :]
            if 0 < len(fixed) <= 3:
                sums = [
                    written(row * scale[involved], names[block, involved])
                    for row in sparsest(fixed)
                ]
                notes.append(f"near the estimate, of these only {' and '.join(sums)} is identified")
        return _first_few(notes)


def _first_few(notes: list[str]) -> list[str]:
    rest = len(notes) - _MOST_NOTES
    return notes if rest <= 0 else [*notes[:_MOST_NOTES], f"and {rest} more like these"]
