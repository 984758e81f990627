"""What is to be estimated: a likelihood, its parameters, and where a search may start."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.programs import Program
from ..planning.plan import Plan
from ..planning.solution import ConvergenceError, Status
from .coordinates import Coordinates
from .objective import Objective, Point
from .parameters import Parameters


@dataclasses.dataclass(frozen=True)
class Estimand:
    """Any likelihood. `ChoiceEstimand` adds what is particular to one made from a plan."""

    objective: Objective
    parameters: Parameters
    coordinates: Coordinates

    @property
    def observations(self) -> tuple[float, str]:
        """How many observations there are, and what they are called."""
        return float(self.objective.sample.count.sum()), "units"

    def plan(self, x: np.ndarray) -> Plan | None:
        """The plan at `x`, if there is one."""
        return None

    def feasible(self, starts: Iterator[np.ndarray]) -> Point:
        """In each block, the first of the starts at which the loss and its gradient are finite."""
        point = first = self.objective.at(next(starts))
        while not np.isfinite(point.loss).all():
            self.require_possible(point)
            if (candidate := next(starts, None)) is None:
                why, status = self.why_infeasible(first)
                raise ConvergenceError(f"no feasible start was found near init. {why}", status)
            point = self.objective.at(
                np.where(np.isfinite(point.loss)[:, None], point.x, candidate)
            )
        return point

    def require_possible(self, point: Point) -> None:
        """Raises `ValueError` if this infeasible point shows that every other would be too."""

    def why_infeasible(self, point: Point) -> tuple[str, Status]:
        """What is wrong at the start."""
        why = "the likelihood's derivatives, or the penalty, are not finite"
        if (bad := ~np.isfinite(point.terms)).any():
            why = f"the log-likelihood of unit {bad.argmax()} is {point.terms[bad][0]}"
        return f"At init, {why}", Status.NO_FINITE_SOLUTION


def nearby(start: np.ndarray, *safer: np.ndarray) -> Iterator[np.ndarray]:
    """The start, and then others. `safer` are directions in which values are likely to fall.

    Costs and inverse temperatures make values finite when large, so these go ever further.
    """
    yield start
    signs = np.random.default_rng(0)
    for size in (0.5, 2.0, 8.0, 32.0, 128.0):
        yield from (start + 2 * size * direction for direction in safer)
        if start.any():
            yield start * (1 + 2 * size)
        yield start - size
        yield start + size
    for size in (2.0, 8.0) * 6:
        yield start + size * signs.choice([-1, 1], start.shape)


def traced(function: Callable[[Array], Any], size: int, dtype: np.dtype) -> tuple[Program, Any]:
    """A function of the vector as a program, and the shapes of its result."""
    # By default an accelerator would round a user's `features @ weights` to three digits.
    with jax.default_matmul_precision("highest"):
        return Program.trace(function, jax.ShapeDtypeStruct((size,), dtype))


def traced_penalty(
    penalty: Any, params_of: Callable[[Array], Any], shape: tuple[int, int], dtype: np.dtype
) -> Program | None:
    """The user's penalty for each block of a vector `[B, n]`. `params_of` reads one block."""
    if penalty is None:
        return None
    if not callable(penalty):
        raise ValueError("penalty must be a function, such as lambda w: 0.1 * (w**2).sum()")

    def one(x: Array) -> Array:
        cost = jnp.asarray(penalty(params_of(x)))
        if cost.shape:
            raise ValueError(f"penalty must return one number, not shape {cost.shape}")
        return cost.astype(dtype)

    return traced(lambda x: jax.vmap(one)(x.reshape(shape)), shape[0] * shape[1], dtype)[0]


def narrowest(*dtypes: Any) -> np.dtype:
    """The float type with the fewest digits."""
    return np.dtype(min(dtypes, key=lambda dtype: np.dtype(dtype).itemsize))
