"""How a fit is to search, and the one routine that every fit runs."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ..model import checks
from .descent import Optimizer
from .estimand import Estimand
from .fit import Fit
from .history import History, Show
from .search import search


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of that name of `fit_likelihood`."""

    optimizer: Any
    max_iterations: int | None
    progress: Show

    def __post_init__(self) -> None:
        if self.max_iterations is not None:
            checks.count("max_iterations", self.max_iterations, 1)

    def history(self) -> closing[History]:
        """A record of the iterations, shown as they go."""
        return closing(History(self.progress))

    def fit(self, estimand: Estimand, starts: Iterator[np.ndarray]) -> Fit:
        """Searches from the first of the starts that is feasible."""
        shaped = estimand.parameters.shaped
        optimizer = None if self.optimizer is None else Optimizer(self.optimizer, shaped)
        with self.history() as history:
            ending = search(
                estimand.objective,
                estimand.feasible(starts),
                lambda point: history(point.log_likelihood.sum()),
                self.max_iterations,
                optimizer,
            )
        return Fit(estimand, ending, history.log_likelihoods)
