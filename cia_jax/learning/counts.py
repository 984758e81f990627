"""Demonstrations reduced to counts, after which no work depends on the number of rows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..forward.sampling import Episodes
from ..model import checks
from ..planning.plan import require_plan
from .demonstrations import Demonstrations


class ImpossibleChoiceError(ValueError):
    """Carries the `row` and the `reason`, for a caller that knows the row by another name."""

    row: int
    reason: str


class Counts(NamedTuple):
    """How often each action was taken in each of R distinct situations."""

    where: dict[str, np.ndarray]
    """Each `[R]`: the situation's task, step and state, as far as the plan has such axes."""
    times: np.ndarray
    """`[R, A]`."""
    cell: np.ndarray
    """`[N]`: each row's place in the flattened `times`."""
    demos: Demonstrations

    @property
    def weight(self) -> np.ndarray:
        """`[N]`."""
        return np.ones(len(self.cell)) if self.demos.weight is None else self.demos.weight

    def require_possible(self, impossible: np.ndarray, why: str) -> None:
        """Raises `ValueError` at the first row whose choice is flagged in `[R, A]`."""
        if (impossible & (self.times > 0)).any():
            row = int(np.argmax(impossible.ravel()[self.cell] & (self.weight > 0)))
            action, state = self.demos.action[row], self.demos.state[row]
            error = ImpossibleChoiceError(
                f"row {row} takes action {action} in state {state}, {why}"
            )
            error.row, error.reason = row, why
            raise error


def counts_for(plan: Any, demos: Demonstrations | Episodes) -> Counts:
    """Checks the demonstrations against the shape of a plan, and counts them."""
    require_plan(plan)
    demos = as_demonstrations(demos)
    sizes = {}
    if demos.task is not None and (plan.batch_shape or demos.task.any()):
        if len(plan.batch_shape) != 1:
            raise ValueError(
                "task indexes the plan's one batch axis, but the plan's batch shape is"
                f" {plan.batch_shape}"
            )
        sizes["task"] = plan.batch_shape[0]
    if plan.horizon is not None:
        if demos.step is None and plan.horizon > 1:
            raise ValueError(f"a plan with horizon {plan.horizon} needs the step of each choice")
        sizes["step"] = plan.horizon
    sizes["state"] = plan.mdp.n_states
    return _count(demos, tuple(sizes.items()), plan.mdp.n_actions)


def as_demonstrations(demos: Any) -> Demonstrations:
    """Accepts the result of `rollout` too."""
    if isinstance(demos, Episodes):
        return Demonstrations.from_rollout(demos)
    if not isinstance(demos, Demonstrations):
        raise ValueError(f"demos must be Demonstrations, not {type(demos).__name__}")
    return demos


@functools.lru_cache(maxsize=2)
def _count(demos: Demonstrations, axes: tuple[tuple[str, int], ...], n_actions: int) -> Counts:
    def column(name: str, size: int) -> np.ndarray:
        x = getattr(demos, name)
        return np.zeros(len(demos), int) if x is None else checks.indices(name, x, size, ["row"])

    names, shape = zip(*axes, strict=True)
    flat = np.ravel_multi_index([column(*axis) for axis in axes], shape)
    if math.prod(shape) <= len(flat):
        present = np.bincount(flat) > 0
        seen, situation = np.flatnonzero(present), (np.cumsum(present) - 1)[flat]
    else:
        seen, situation = np.unique(flat, return_inverse=True)
    cell = situation * n_actions + column("action", n_actions)
    times = np.bincount(cell, demos.weight, len(seen) * n_actions).astype(float)
    where = dict(zip(names, np.array(np.unravel_index(seen, shape), np.int32), strict=True))
    return Counts(where, times.reshape(-1, n_actions), cell, demos)
